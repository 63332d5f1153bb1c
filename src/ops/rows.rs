//! An outbox's rows as events, under no contract.

use outfall_core::capture::OutboxEncoder;
use outfall_core::event::{Batch, Event, Position, Value};
use outfall_core::fault::Fault;

use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::pipeline;
use crate::postgres::catalog::table::Table;

pub struct Visit<'a> {
    pub binding: &'a OutboxEncoder,
    pub cells: &'a [Value<'a>],
    /// `None`: it makes none.
    pub event: Option<Event<'a>>,
}

/// `each` must not use the view.
pub async fn visit(
    connector: &Connector,
    view: &SnapshotSession,
    (outbox, table): (usize, &Table),
    condition: String,
    mut each: impl AsyncFnMut(Visit<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    table.require_reading(&view.session)?;
    let binding = pipeline::outbox_encoder(connector, outbox, &table.shape(), None).map_err(|bad| {
        bad.fault(&table.name, None, Position::default(), "Correct the [[outbox]] section.")
    })?;
    let (binding, mut batch) = (binding.with_contracts(None), Batch::default());
    let mut rows =
        view.rows(&Selection::unordered(table, condition), 0, Connector::MAX_DEAD_LETTER_ROW_BYTES).await?;
    while let Some(row) = rows.next().await? {
        let cells = row.cells()?;
        batch.clear();
        let is_sound = cells.bytes <= Connector::MAX_DEAD_LETTER_ROW_BYTES
            && binding.write(&cells.values, Position::default(), 1, None, &mut batch).is_ok();
        each(Visit {
            binding: &binding,
            cells: &cells.values,
            event: batch.last_event().filter(|_| is_sound),
        })
        .await?;
    }
    Ok(())
}
