//! An outbox's rows as events, under no contract.

use crate::capture::Binding;
use crate::event::{Batch, Event, Fault, Position, Value};
use crate::postgres::backfill::{Selection, View};
use crate::postgres::table::Table;
use crate::run::{self, Connector};

pub struct Visit<'a> {
    pub binding: &'a Binding,
    pub cells: &'a [Value<'a>],
    /// `None`: it makes none.
    pub event: Option<Event<'a>>,
}

/// `each` must not use the view.
pub async fn visit(
    connector: &Connector,
    view: &View,
    (outbox, table): (usize, &Table),
    condition: String,
    mut each: impl AsyncFnMut(Visit<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    table.require_reading(&view.session)?;
    let binding = run::bind(connector, outbox, &table.shape(), None).map_err(|bad| {
        bad.fault(&table.name, None, Position::default(), "Correct the [[outbox]] section.")
    })?;
    let (binding, mut batch) = (binding.under(&Default::default()), Batch::default());
    let mut rows =
        view.rows(&Selection::unordered(table, condition), 0, Connector::MAX_KEPT_ROW_BYTES).await?;
    while let Some(row) = rows.next().await? {
        let cells = row.cells()?;
        batch.clear();
        let is_sound = cells.bytes <= Connector::MAX_KEPT_ROW_BYTES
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
