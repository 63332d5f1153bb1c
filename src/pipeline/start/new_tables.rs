//! Decides where to get the events of a table that has begun to match one of the connector's patterns.
//!
//! A table that was created after the connector has no old rows: every row is an event. The stream has the rows
//! that were written after the table joined the publication. The table itself has the rows that were not deleted.
//! If neither is known to have them all, the connector stops.

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::fault::Fault;

use crate::config::Source;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::table_history;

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

/// `tracked` and `is_published` must describe the table as it is before Outfall adds it to the publication.
pub async fn locate_rows(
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
    if source.outbox().is_none() {
        return Ok(if is_new && !is_published { ExistingRows::InTable } else { ExistingRows::Old });
    }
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

/// Handles a new outbox that is already in the publication, because a migration added it or because the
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
