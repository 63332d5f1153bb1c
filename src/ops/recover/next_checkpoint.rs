//! Builds the checkpoint from which a connector continues after a recovery.

use outfall_core::checkpoint::{Backfill, Checkpoint, LatePublication, Signing, TrackedTable};
use outfall_core::delivery;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::diagnosis::{Diagnosis, SlotStep};
use super::method::Method;
use crate::ops::repair_session::RepairSession;
use crate::pipeline::Catalog;
use crate::pipeline::start::history;
use crate::postgres::Session;
use crate::postgres::catalog::publication;

/// Returns the first checkpoint of the next generation, and creates what is missing of the publications.
/// If the slot is to be replaced, the caller must still set the checkpoint's position.
pub async fn next_generation(
    repair: &mut RepairSession,
    method: &Method,
    diagnosis: &Diagnosis,
) -> Result<Checkpoint, Fault> {
    let RepairSession { connector, session, catalog, facts, .. } = repair;
    let stored = facts.checkpoint.as_ref();
    let mut checkpoint =
        catalog.checkpoint_in_old_slot(session, &connector.postgres, Lsn::ZERO, facts.source.clone()).await?;
    let read_again_from = match diagnosis.slot_step {
        SlotStep::Keep => Some(Lsn::ZERO),
        SlotStep::ContinueFrom(lsn) => Some(lsn),
        SlotStep::Replace => None,
    };
    if diagnosis.slot_step == SlotStep::Replace {
        // The new slot is younger than the publication for ordinary tables, so it can use that from its start.
        checkpoint.table_publication =
            catalog.table_publication_oid().map(|oid| LatePublication { oid, from: Lsn::ZERO });
        if let Some(stored) = stored {
            carry_over(stored, &mut checkpoint);
        }
    } else if let Some(start) = &diagnosis.waiting_after
        && diagnosis.waiting_rows_are_unpublished
    {
        checkpoint = with_current_sources(start.clone(), catalog);
    } else {
        checkpoint.lsn = read_again_from.unwrap_or_default();
    }
    history::continue_from(connector, session, stored, read_again_from, &mut checkpoint).await?;
    let Some(stored) = stored else {
        checkpoint.tables.extend(removed_sources(session, catalog).await?);
        return Ok(checkpoint);
    };
    checkpoint.backfill = if diagnosis.has_lost_backfill || method.reads_tables() {
        Backfill { done: stored.backfill.last_number(), parts: Vec::new() }
    } else {
        stored.backfill.clone()
    };
    for topic in delivery::replaced_topics(stored, &facts.topic_ids) {
        checkpoint.topic_ids.insert(topic.clone(), facts.topic_ids[topic].clone());
    }
    Ok(checkpoint)
}

/// Returns the tables that are in a publication that Outfall created, but not in the connector file.
/// Without a checkpoint, nothing else shows which tables were once sources.
pub async fn removed_sources(session: &Session, catalog: &Catalog) -> Result<Vec<TrackedTable>, Fault> {
    let Some(state) = catalog.publication.as_ref().filter(|state| state.is_ours) else {
        return Ok(Vec::new());
    };
    let listed = Vec::from_iter(catalog.all_tables().map(|table| table.oid));
    let others = publication::other_tables(session, state.publication.oid, &listed).await?;
    let as_removed =
        |(oid, name)| TrackedTable { left: true, ..TrackedTable::new(name, oid, publication::NOT_LISTED) };
    Ok(others.into_iter().map(as_removed).collect())
}

/// Copies from `stored` into a new checkpoint what does not depend on the slot: unfinished table snapshots,
/// consent to remove a source, the signing of WAL messages, and the sources that were removed.
pub fn carry_over(stored: &Checkpoint, checkpoint: &mut Checkpoint) {
    if stored.source.is_same_database(&checkpoint.source) {
        checkpoint.snapshots = stored.snapshots.clone();
    }
    for table in &mut checkpoint.tables {
        if let Some(known) = stored.tables.iter().find(|known| known.name == table.name) {
            table.may_leave = known.may_leave && !known.left;
            table.signing = known.signing.clone().map(|signing| Signing { from: Lsn::ZERO, ..signing });
        }
    }
    // Without their entries, an older connector file would add the removed sources as if they were new.
    let mut removed = Vec::new();
    for known in stored.tables.iter().filter(|known| known.left || known.may_leave) {
        if checkpoint.tables.iter().all(|table| table.name != known.name) {
            removed.push(TrackedTable { left: true, ..known.clone() });
        }
    }
    checkpoint.tables.extend(removed);
}

/// Updates the checkpoint to accept the publications and the connector file's sources as they are now.
fn with_current_sources(mut checkpoint: Checkpoint, catalog: &Catalog) -> Checkpoint {
    if catalog.table_publication_start(&checkpoint).is_none() {
        checkpoint.table_publication = None;
    }
    checkpoint.publication_versions = catalog.publication_versions();
    for table in catalog.tracked_sources() {
        if let Some(index) = table.find_in(&checkpoint.tables) {
            let known = &mut checkpoint.tables[index];
            known.may_leave &= !known.left;
            known.membership = table.membership;
            known.left = false;
            known.has_lost_rows = false;
        }
    }
    checkpoint
}
