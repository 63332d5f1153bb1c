//! A connector's first start, which creates its slot or adopts an existing one.
//!
//! Each row must be either backfilled or streamed, and never both. A new slot gives that boundary, because its
//! snapshot sees exactly the commits below its position.
//!
//! The slot is temporary at first. It disappears with its connection, so a start that fails or crashes leaves no
//! slot behind. It is copied to a permanent slot only after a checkpoint has been saved. So a slot that Outfall
//! created always has a checkpoint, and a missing checkpoint means that it was lost.

use std::sync::atomic::Ordering;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, SlotIdentity};
use outfall_core::delivery::{self, StartPlan};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::history;
use super::old_rows::{self, NewTable};
use super::renamed_file::check_not_renamed;
use crate::backfill::copy;
use crate::backfill::work_table::{self, SnapshotSession};
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::pipeline::checkpoint_store::CheckpointStore;
use crate::pipeline::context::RunContext;
use crate::pipeline::crash::crash_point;
use crate::pipeline::describe;
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Session};

/// Creates the publications, the first checkpoint and the slot, and prepares the backfill.
///
/// It returns early, without a fault, if another worker or a repair gets there first. The caller must read the slot
/// again in any case.
pub async fn create_slot(
    context: &RunContext,
    session: &Session,
    mut catalog: Catalog,
    mut store: CheckpointStore,
) -> Result<(), Failure> {
    let connector = &*context.connector;
    let settings = &connector.postgres;
    let (mut replication, identity) = Replication::connect(session).await?;

    // The check assumes that there is no slot, so its result is void if another worker has just created one.
    let checked = catalog.check_before_fencing(session, connector, &identity, None).await;
    if slot::read(session, settings).await?.is_some() {
        return Ok(());
    }
    checked?;
    catalog.check_columns(None)?;
    check_not_renamed(connector, session, &catalog).await?;
    let descriptions = describe::describe_sources(session, connector, &catalog, None).await?;
    let choices: Vec<_> =
        connector.sources().map(|source| source.old_rows().resolve(true)).enumerate().collect();
    let publishes_directly = old_rows::prepare(connector, session, &catalog, &choices, true).await?;
    // The temporary slot and its permanent copy exist together for a moment.
    catalog.server.require_free_slots(2)?;
    let publication = catalog.ensure_publications(session, settings).await?;
    crash_point("after-publication");

    // Only one worker can have the temporary slot, so it is the lock until the permanent slot exists.
    replication.expire_when_idle().await?;
    let Some(snapshot) = replication.create_temporary_slot(settings, session).await? else { return Ok(()) };
    crash_point("after-temporary-slot");
    if slot::read(session, settings).await?.is_some() || slot::is_under_repair(session, settings).await? {
        return Ok(());
    }
    let view = SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?;
    replication.with_heartbeats(store.create(session)).await?;
    let stored = replication.with_heartbeats(store.take_over(session, None)).await?;
    let stored = stored.map(|stored| stored.as_ref().clone());
    let facts = catalog.start_facts(session, connector, &identity, None, stored).await?;
    let StartPlan::Fresh { revision } = delivery::resume(&facts)? else { return Ok(()) };

    let slot_identity = catalog.server.slot_identity(settings, &identity);
    let mut checkpoint =
        Checkpoint { revision, ..catalog.first_checkpoint(snapshot.lsn, slot_identity, publication) };
    describe::record(descriptions, &mut checkpoint);
    checkpoint.exclusions = connector.selection.exclusions.clone();
    history::continue_dead_letters(connector, session, &mut checkpoint).await?;
    let handle_old_rows = async {
        let mut copied = Vec::new();
        for (&(source, old_rows), table) in choices.iter().zip(&catalog.outbox_tables) {
            checkpoint.tables[source].unpublished_below =
                copy::skip_old_rows(session, &view, old_rows, table).await?;
            copied.extend((old_rows == OldRows::Publish).then_some((source, table)));
        }
        let tables = NewTable::among(&catalog, &choices);
        let tables = old_rows::plan_snapshots(connector, &view, &tables, &mut checkpoint).await?;
        for table in copied.into_iter().chain(tables.iter().map(|new| (new.source, new.table))) {
            let direct = publishes_directly.then_some((context, &mut store));
            copy::start_backfill(connector, &view, table, direct, &mut checkpoint).await?;
        }
        Ok::<_, Failure>(view.commit().await?)
    };
    replication.with_heartbeats(handle_old_rows).await?;
    crash_point("after-backfill-copy");

    replication.with_heartbeats(store.save(checkpoint)).await?;
    crash_point("after-provisional-checkpoint");
    replication.persist_slot(settings).await?;
    crash_point("after-slot-copy");
    context.has_started.store(true, Ordering::Relaxed);
    tracing::info!("created the replication slot {} at {}", quoted(&settings.slot), snapshot.lsn);
    Ok(())
}

/// Saves a first checkpoint for a slot that another program created. `slot_lsn` is the slot's confirmed position,
/// from which the connector will publish. The caller must hold the slot.
pub async fn adopt_slot(
    context: &RunContext,
    session: &Session,
    mut catalog: Catalog,
    mut store: CheckpointStore,
    slot_identity: SlotIdentity,
    slot_lsn: Lsn,
) -> Result<(), Failure> {
    let connector = &*context.connector;
    let slot = &connector.postgres.slot;
    if work_table::count(session, slot, 0).await? > 0 {
        let cause = "the connector's checkpoint is gone, and its backfill had not ended";
        return Err(Fault::gap(Code::NoCheckpoint, cause).into());
    }
    let mut checkpoint =
        catalog.checkpoint_in_adopted_slot(session, connector, slot_identity, slot_lsn).await?;
    history::continue_from(connector, session, None, Some(slot_lsn), &mut checkpoint).await?;
    store.create(session).await?;
    store.save(checkpoint).await?;
    tracing::warn!(
        "took the replication slot {} over at {slot_lsn}. Events that its previous reader published after that position \
         are published again, and an unfinished snapshot is not continued. `outfall migrate cutover` avoids both.",
        quoted(slot)
    );
    Ok(())
}
