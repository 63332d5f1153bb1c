//! Reads an outbox's rows, and turns each into the event that it would be without a contract.

use outfall_core::capture::OutboxEncoder;
use outfall_core::event::{Batch, Event, Position, Value};
use outfall_core::fault::Fault;

use super::outbox_sql;
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::pipeline;
use crate::postgres::catalog::table::Table;

/// One row of an outbox.
pub struct OutboxRow<'a> {
    pub encoder: &'a OutboxEncoder,
    pub cells: &'a [Value<'a>],
    /// `None` if the row cannot become an event.
    pub event: Option<Event<'a>>,
}

/// Calls `each` with every row of `table` that meets the SQL `condition`, `where` and any `Filter`. `outbox` is the table's
/// index among the connector's outboxes. `snapshot` is busy with the rows meanwhile, so `each` must not use it.
pub async fn visit(
    connector: &Connector,
    snapshot: &SnapshotSession,
    (outbox, table): (usize, &Table),
    condition: String,
    mut each: impl AsyncFnMut(OutboxRow<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    table.require_reading(&snapshot.session)?;
    let encoder = pipeline::outbox_encoder(connector, outbox, &table.shape(), None)
        .map_err(|bad| bad.fault(&table.name, None, Position::default(), "Correct the [[outbox]] section."))?
        .with_contracts(None);
    let condition = outbox_sql::admitted_rows(table, &connector.outboxes[outbox], condition);
    let max_bytes = Connector::MAX_DEAD_LETTER_ROW_BYTES;
    let mut batch = Batch::default();
    let mut rows = snapshot.rows(&Selection::unordered(table, condition), 0, max_bytes).await?;
    while let Some(row) = rows.next().await? {
        let cells = row.cells()?;
        if cells.bytes <= max_bytes && encoder.admits(&cells.values) == Ok(false) {
            continue;
        }
        batch.clear();
        let is_event = cells.bytes <= max_bytes
            && encoder.write(&cells.values, Position::default(), 1, None, &mut batch)?.is_ok();
        let event = if is_event { batch.last_event() } else { None };
        each(OutboxRow { encoder: &encoder, cells: &cells.values, event }).await?;
    }
    Ok(())
}

/// Returns an SQL condition for the newest `limit` rows. An outbox need not have a timestamp, so those are the rows of the
/// youngest transactions.
pub fn is_recent(table: &Table, limit: u64) -> String {
    format!(
        "(tableoid, ctid) IN (SELECT tableoid, ctid FROM {} ORDER BY age(xmin), ctid DESC LIMIT {limit})",
        table.name.sql()
    )
}
