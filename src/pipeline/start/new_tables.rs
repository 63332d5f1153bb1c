//! Decides where to get the existing rows of a new source, above all of a table that has begun to match a pattern.
//!
//! A table that was created after the connector has no old rows: every row is an event. The stream has the rows
//! that were written after the table joined the publication. The table itself has the rows that were not deleted.
//! If neither is known to have all rows of an outbox, the connector stops. For an ordinary table, the present rows are
//! enough.

use std::collections::BTreeSet;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::fault::Fault;

use crate::config::{Connector, Source};
use crate::pipeline::catalog::Catalog;
use crate::pipeline::encoders::present_encoder;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{publication, table_history};

/// The plan for one source that the checkpoint lacks.
pub struct NewSource {
    /// The source's index in the connector.
    pub index: usize,
    /// Whether the stream already included the table before this start changed the publications.
    pub was_streamed: bool,
    /// Whether the table's topic may already have some of its rows.
    pub is_described: bool,
    pub existing_rows: ExistingRows,
    /// Whether the table's rows are backfilled.
    pub old_rows: OldRows,
}

/// What is known about the rows that were written to a table before it became a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExistingRows {
    /// They are ordinary old rows, and the table's section says whether to backfill them.
    Old,
    /// They are events, and the stream will deliver all of them.
    InStream,
    /// They are events, and the table still has all of them, so they are backfilled.
    InTable,
    /// They were published while the table was a partition of another.
    PublishedAsPartition,
    /// Neither the stream nor the table is known to have all of them, so an operator must decide.
    MaybeLost,
}

/// Decides what happens to the rows of the sources with the indexes `added`. For an outbox, it must run before the
/// publications are changed. For an ordinary table, it gives the same answer after Outfall has added it.
pub async fn plan(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: &Checkpoint,
    added: &[usize],
) -> Result<Vec<NewSource>, Fault> {
    let streams_table_publication = catalog.reached_table_publication_start(checkpoint).is_some();
    let tracked_sources = catalog.tracked_sources();
    let oids = Vec::from_iter(added.iter().map(|index| tracked_sources[*index].oid));
    let never_renamed = table_history::never_renamed(session, &oids).await?;
    let mut new_sources = Vec::new();
    for &index in added {
        let source = connector.source(index);
        let tracked = &tracked_sources[index];
        let was_streamed = tracked.membership != publication::NOT_LISTED
            && (streams_table_publication || !catalog.table_publication_sources().contains(&index));
        let existing_rows = match catalog.table(index) {
            Some(table) if tracked.is_ordinary => {
                let joiner = OrdinaryTable { connector, checkpoint, index, table, tracked, was_streamed };
                joiner.locate_rows(session, &never_renamed).await?
            }
            Some(table) => {
                locate_outbox_rows(session, source, table, tracked, was_streamed, checkpoint).await?
            }
            None => ExistingRows::Old,
        };
        let is_streamed_outbox = !tracked.is_ordinary && source.target().selector.is_some() && was_streamed;
        let old_rows = match (existing_rows, source.old_rows()) {
            (ExistingRows::InTable, _) => OldRows::Publish,
            (ExistingRows::InStream | ExistingRows::PublishedAsPartition | ExistingRows::MaybeLost, _) => {
                OldRows::Leave
            }
            (ExistingRows::Old, OldRows::Undecided) if is_streamed_outbox => OldRows::Leave,
            (ExistingRows::Old, configured) => configured.resolve(false),
        };
        let is_described = checkpoint.descriptions.contains_key(&tracked.oid);
        new_sources.push(NewSource { index, was_streamed, is_described, existing_rows, old_rows });
    }
    Ok(new_sources)
}

/// An ordinary table that is about to join.
struct OrdinaryTable<'a> {
    connector: &'a Connector,
    checkpoint: &'a Checkpoint,
    index: usize,
    table: &'a Table,
    tracked: &'a TrackedTable,
    was_streamed: bool,
}

impl OrdinaryTable<'_> {
    async fn locate_rows(
        &self,
        session: &Session,
        never_renamed: &BTreeSet<u32>,
    ) -> Result<ExistingRows, Fault> {
        let OrdinaryTable { connector, checkpoint, index, table, tracked, was_streamed } = *self;
        let source = connector.source(index);
        // The table has been a source before, or a run has published its changes since it appeared in the stream.
        let is_described = checkpoint.descriptions.contains_key(&table.oid);
        let is_successor = connector.selection.memory.names().any(|name| *name == table.name);
        let was_excluded = checkpoint.exclusions.tables.contains_key(&table.oid);
        let is_named = source.target().selector.is_none();
        let was_awaited = is_named && checkpoint.exclusions.awaited.contains(&source.target().to_string());
        let is_brought_by_file = was_excluded || (is_named && !was_awaited);
        if is_brought_by_file && !is_successor && !is_described {
            return Ok(ExistingRows::Old);
        }

        // OIDs are assigned in rising order, so the publication's entry for the schema, or for all tables, is older.
        let was_published_at_creation = was_streamed && table.oid > tracked.membership;
        let was_never_skipped =
            checkpoint.skipped_tables.as_ref().is_some_and(|skipped| skipped.was_never_skipped(table.oid));
        let was_always_selected = !was_excluded && (is_described || never_renamed.contains(&table.oid));
        if was_published_at_creation && was_never_skipped && was_always_selected {
            return Ok(ExistingRows::InStream);
        }
        let encoder = present_encoder(connector, index, &table.definition, None, &Default::default())?;
        if is_described && encoder.key_columns().next().is_none() {
            // Without a key, a row that was both streamed and copied would count twice.
            let can_tell = was_streamed && was_never_skipped && table.require_reading(session).is_ok();
            let is_complete = can_tell
                && locate_published_rows(session, table, tracked.membership).await? == ExistingRows::InStream;
            return Ok(if is_complete { ExistingRows::InStream } else { ExistingRows::MaybeLost });
        }
        // A matching table that is younger than the connector has no old rows, so `backfill` does not apply to it.
        let is_new = table.oid > checkpoint.publication.oid && !is_brought_by_file;
        // With `backfill = false`, the topic of a successor is only marked as stale.
        let continues_topic =
            (is_successor || is_described || was_awaited) && source.old_rows() != OldRows::Leave;
        Ok(if is_new || continues_topic { ExistingRows::InTable } else { ExistingRows::Old })
    }
}

/// `tracked` and `is_published` must describe the outbox as it is before Outfall adds it to the publication.
async fn locate_outbox_rows(
    session: &Session,
    source: Source<'_>,
    table: &Table,
    tracked: &TrackedTable,
    is_published: bool,
    checkpoint: &Checkpoint,
) -> Result<ExistingRows, Fault> {
    if source.target().selector.is_none() {
        return Ok(ExistingRows::Old);
    }
    // OIDs are assigned in rising order, so this table was created after the connector's publication.
    let is_new = table.oid > checkpoint.publication.oid;
    if let Some(detached) = table_history::detached(session, table).await? {
        let has_own_rows = !is_published && table_history::has_rows_since(session, table, detached).await?;
        return Ok(if has_own_rows { ExistingRows::MaybeLost } else { ExistingRows::PublishedAsPartition });
    }
    let was_never_skipped =
        checkpoint.skipped_tables.as_ref().is_some_and(|skipped| skipped.was_never_skipped(table.oid));
    match (is_new, is_published) {
        (true, false) => Ok(ExistingRows::InTable),
        (true, true) if was_never_skipped => locate_published_rows(session, table, tracked.membership).await,
        _ => Ok(ExistingRows::Old),
    }
}

/// Handles a new table that is already in the publication, because a migration added it or because the
/// publication covers its schema. See [`TrackedTable::membership`].
async fn locate_published_rows(
    session: &Session,
    table: &Table,
    membership: u32,
) -> Result<ExistingRows, Fault> {
    // The publication's entry is older than the table, so it has covered the table from the beginning.
    if table.oid > membership {
        return Ok(ExistingRows::InStream);
    }
    let published = table_history::published(session, membership).await?;
    let activity = table_history::activity(session, table).await?;
    let was_published_at_creation = published == table_history::created(session, table).await?;
    let has_earlier_rows =
        activity.was_written && table_history::has_rows_until(session, table, published).await?;
    Ok(match (has_earlier_rows, activity.has_deletions) {
        (false, _) if was_published_at_creation => ExistingRows::InStream,
        (false, false) => ExistingRows::InStream,
        (true, false) => ExistingRows::InTable,
        (_, true) => ExistingRows::MaybeLost,
    })
}

/// Whether rows were deleted from an outbox whose rows are [`ExistingRows::InTable`]. Call this after the backfill's
/// snapshot is taken, because a row that is deleted later is in the snapshot or in the stream.
pub async fn has_lost_rows(session: &Session, table: &Table) -> Result<bool, Fault> {
    let activity = table_history::activity(session, table).await?;
    if activity.was_written && !activity.has_deletions {
        tracing::warn!(
            "{} was written to before the publication had it. Its rows are published, and Postgres shows no deletion, \
             but a row that was deleted in the last ten seconds would be lost.",
            table.name
        );
    }
    Ok(activity.has_deletions)
}
