//! Records each horizon in `outfall.horizons`, with a time by which the rows below it had been published. These times
//! are in Postgres, so a restart does not reset the wait before a row is deleted.

use std::time::Duration;

use outfall_core::fault::Fault;

use super::sql::OutboxCleanup;
use crate::postgres::literal;

/// Records that the rows below `horizon` have been published by now.
pub async fn record(outbox: &OutboxCleanup<'_>, horizon: u64) -> Result<(), Fault> {
    let OutboxCleanup { slot, generation, table, .. } = outbox;
    let sql = format!(
        "INSERT INTO outfall.horizons VALUES ({}, {}, {generation}, {horizon}, now()) ON CONFLICT DO NOTHING",
        literal(slot),
        table.oid
    );
    outbox.session.query(&outbox.doing(), &sql).await?;
    Ok(())
}

/// Returns the highest horizon that was recorded at least `retention` ago.
pub async fn highest_due(outbox: &OutboxCleanup<'_>, retention: Duration) -> Result<Option<u64>, Fault> {
    let sql = format!(
        "SELECT max(horizon) FROM outfall.horizons WHERE {} AND generation = {} AND now() - published_at >= make_interval(secs => {})",
        outbox.this_outbox(),
        outbox.generation,
        retention.as_secs()
    );
    outbox.session.query_one(&outbox.doing(), &sql).await?.optional(0)
}

/// Deletes the records up to `horizon`, and those of earlier generations. Call it once those rows are deleted.
pub async fn forget_through(outbox: &OutboxCleanup<'_>, horizon: u64) -> Result<(), Fault> {
    let sql = format!(
        "DELETE FROM outfall.horizons WHERE {} AND (generation < {1} OR (generation = {1} AND horizon <= {horizon}))",
        outbox.this_outbox(),
        outbox.generation
    );
    outbox.session.query(&outbox.doing(), &sql).await?;
    Ok(())
}
