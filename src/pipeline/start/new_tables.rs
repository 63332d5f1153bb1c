//! Decides how to get the events of a table that has begun to match a pattern.
//!
//! A table that was created after the connector has no old rows: each of its rows is an event. The stream has
//! those that were written once the publication had the table, and the table has those that were not deleted.

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::fault::Fault;

use crate::config::Source;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::table_history;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Its section says what becomes of the rows that it holds.
    WithOldRows,
    /// The stream has every row.
    Streamed,
    /// The table has every row.
    Copied,
    /// Its rows were published while it was a partition.
    Detached,
    /// Neither is known to have every row, so a person must choose.
    Gap,
}

/// `tracked` is as the catalog has it before Outfall adds the table to the publication.
pub async fn decide(
    session: &Session,
    feed: Source<'_>,
    (table, tracked): (&Table, &TrackedTable),
    is_published: bool,
    checkpoint: &Checkpoint,
) -> Result<Arrival, Fault> {
    if feed.target().selector.is_none() {
        return Ok(Arrival::WithOldRows);
    }
    let is_new = table.oid > checkpoint.publication.oid;
    if feed.outbox().is_none() {
        return Ok(if is_new && !is_published { Arrival::Copied } else { Arrival::WithOldRows });
    }
    if let Some(detached) = table_history::detached(session, table).await? {
        let has_own_rows = !is_published && table_history::has_rows_since(session, table, detached).await?;
        return Ok(if has_own_rows { Arrival::Gap } else { Arrival::Detached });
    }
    let is_unread = checkpoint.passed_over.as_ref().is_some_and(|passed| passed.was_never_skipped(table.oid));
    match (is_new, is_published) {
        (true, false) => Ok(Arrival::Copied),
        (true, true) if is_unread => decide_published(session, table, tracked.membership).await,
        _ => Ok(Arrival::WithOldRows),
    }
}

/// For a new outbox that a migration or its schema has put into the publication.
async fn decide_published(session: &Session, table: &Table, membership: u32) -> Result<Arrival, Fault> {
    if table.oid > membership {
        return Ok(Arrival::Streamed);
    }
    let (published, wear) = (
        table_history::published(session, membership).await?,
        table_history::activity(session, table).await?,
    );
    let was_published_at_once = published == table_history::created(session, table).await?;
    let has_earlier_rows =
        wear.was_written && table_history::has_rows_until(session, table, published).await?;
    Ok(match (has_earlier_rows, wear.has_deletions) {
        (false, _) if was_published_at_once => Arrival::Streamed,
        (false, false) => Arrival::Streamed,
        (true, false) => Arrival::Copied,
        (_, true) => Arrival::Gap,
    })
}

/// For an outbox that is [`Arrival::Copied`], once its rows can no longer change unseen.
pub async fn has_lost_rows(session: &Session, table: &Table) -> Result<bool, Fault> {
    let wear = table_history::activity(session, table).await?;
    if wear.was_written && !wear.has_deletions {
        tracing::warn!(
            "{} was written to before the publication had it. Its rows are published, and Postgres shows no deletion, \
             but a row that was deleted in the last ten seconds would be lost.",
            table.name
        );
    }
    Ok(wear.has_deletions)
}
