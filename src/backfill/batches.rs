//! Chooses the order of an outbox's old rows, and turns numbered rows into batches of events.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, OutboxConfig, OutboxEncoder};
use outfall_core::checkpoint::{BackfillPart, Checkpoint};
use outfall_core::event::{Batch, ColumnHistory, Lsn, Mark, Position};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::table_copy;
use super::work_table::{Rows, Selection};
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::ops::outbox_sql;
use crate::pipeline;
use crate::pipeline::queue::BATCH_BYTES;
use crate::postgres::catalog::table::Table;

/// The value of `backfill_order` that selects the physical order of the rows in the table.
pub const PHYSICAL_ORDER: &str = "ctid";

/// Selects the outbox rows that meet `condition` and `where`, in the best order that is available. Also returns a warning
/// if that may not be the order in which they were written.
///
/// The sequence number comes first, then `backfill_order`, and then the primary key.
pub fn selection<'a>(
    outbox: &OutboxConfig,
    table: &'a Table,
    condition: String,
) -> (Selection<'a>, Option<String>) {
    let condition = outbox_sql::admitted_rows(table, outbox, condition);
    if outbox.backfill_order.as_ref().is_some_and(|column| column.text == PHYSICAL_ORDER) {
        // A `ctid` is unique only within one partition.
        let order = vec!["tableoid".into(), PHYSICAL_ORDER.into()];
        return (Selection { table, sequence: None, order, condition }, None);
    }
    let column_name = |identifier| table.column(identifier).map(|column| column.name.clone());
    let sequence_column = outbox.sequence.as_ref().and_then(|column| column_name(&column.name));
    let order_column = outbox.backfill_order.as_ref().and_then(column_name);
    let warning = match order_column {
        Some(_) => None,
        None => order_warning(table, sequence_column.is_some()),
    };
    let sequence = sequence_column.map(|column| (column, outbox.entity_paths()));
    let order = order_column.into_iter().chain(table.primary_key.iter().cloned()).collect();
    (Selection { table, sequence, order, condition }, warning)
}

/// Returns a warning if the table's primary key says nothing about the order of its rows.
fn order_warning(table: &Table, has_sequence: bool) -> Option<String> {
    let reason = if table.has_uuid_key {
        "its primary key is a UUID, which is usually random"
    } else if table.primary_key.is_empty() {
        "it has no primary key"
    } else {
        return None;
    };
    let which_rows = if has_sequence { "that have no sequence number " } else { "" };
    Some(format!(
        "the old rows of {} {which_rows}may be published out of order, since {reason}. \
         Name a column that holds their order in `backfill_order`.",
        table.name
    ))
}

enum RowEncoder {
    Outbox(Box<OutboxEncoder>),
    Table(Box<ChangeEncoder>),
}

/// Turns the numbered rows of one part of a backfill into batches.
pub struct Batches<'a> {
    rows: Rows<'a>,
    part: &'a BackfillPart,
    encoder: RowEncoder,
    max_row_bytes: usize,
    /// The position of the first row. The positions of the others differ only in `index`, which is the row's number.
    first_position: Position,
    /// A fault that is returned only after the batch with the rows before it.
    deferred_fault: Option<Fault>,
    /// The number of the last row that was read.
    pub done: u64,
}

impl<'a> Batches<'a> {
    /// `rows` must start with the number `done + 1`. `source` is the table's index among the connector's sources. It is
    /// `None` if the table has been removed from the connector file, which is a fault.
    pub fn new(
        connector: &Connector,
        source: Option<usize>,
        column_history: Option<&ColumnHistory>,
        part: &'a BackfillPart,
        checkpoint: &Checkpoint,
        done: u64,
        rows: Rows<'a>,
    ) -> Result<Batches<'a>, Fault> {
        let first_position = Position {
            generation: checkpoint.generation,
            commit_lsn: checkpoint.lsn,
            change_lsn: Lsn::ZERO,
            index: done + 1,
        };
        let Some(source) = source else {
            let cause =
                format!("{} was removed from the connector file before its backfill had ended", part.table);
            return Err(Fault::gap(Code::BackfillLost, cause));
        };
        let shape = part.shape();
        let encoder = if let Source::Table(section) = connector.source(source) {
            let encoder = table_copy::part_encoder(connector, (source, section), part, checkpoint)?;
            connector.give_schema_ids(&encoder)?;
            RowEncoder::Table(Box::new(encoder))
        } else {
            let encoder = pipeline::outbox_encoder(connector, source, &shape, column_history)
                .map_err(|bad| pipeline::no_encoder_fault(&bad, &part.table, first_position))?;
            RowEncoder::Outbox(Box::new(encoder))
        };
        Ok(Batches {
            rows,
            part,
            encoder,
            max_row_bytes: connector.max_row_bytes(checkpoint),
            first_position,
            deferred_fault: None,
            done,
        })
    }

    /// Replaces the encoder of an ordinary table, for rows that come straight from the table.
    pub fn use_encoder(&mut self, encoder: ChangeEncoder) {
        self.encoder = RowEncoder::Table(Box::new(encoder));
    }

    /// Returns the next batch, or `None` after the last row. If a row fails, the rows before it are returned first, and
    /// the next call returns the fault.
    pub async fn next(&mut self, filter: &mut DeadLetterFilter) -> Result<Option<Batch>, Fault> {
        let mut batch = Batch::default();
        while self.deferred_fault.is_none()
            && batch.memory_bytes() <= BATCH_BYTES
            && filter.unstored_bytes() <= BATCH_BYTES
        {
            match self.read_row(filter, &mut batch).await {
                Ok(true) => {}
                Ok(false) => break,
                Err(fault) => self.deferred_fault = Some(fault),
            }
        }
        if !batch.is_empty() {
            return Ok(Some(batch));
        }
        match self.deferred_fault.take() {
            Some(fault) => Err(fault),
            None => Ok(None),
        }
    }

    /// Adds the next row to `batch`. Returns false if there are no more rows.
    async fn read_row(&mut self, filter: &mut DeadLetterFilter, batch: &mut Batch) -> Result<bool, Fault> {
        let Some(row) = self.rows.next().await? else { return Ok(false) };
        let cells = row.cells()?;
        if cells.number != self.done + 1 {
            return Err(missing_row_fault(self.part, self.done));
        }
        let position = Position { index: cells.number, ..self.first_position };
        let time_ms = self.part.snapshot_time_ms;
        let is_too_large = cells.bytes > self.max_row_bytes;
        match &self.encoder {
            RowEncoder::Outbox(encoder) if is_too_large => {
                return Err(pipeline::row_too_large(encoder, &cells.values, position, cells.bytes));
            }
            RowEncoder::Outbox(encoder) => filter.admit(encoder, &cells.values, position, time_ms, batch)?,
            RowEncoder::Table(encoder) if is_too_large => {
                return Err(pipeline::change_too_large(encoder, &cells.values, position, cells.bytes));
            }
            RowEncoder::Table(encoder) => {
                let origin = ChangeOrigin {
                    position,
                    commit_time_us: time_ms * 1000,
                    read_at_us: time_ms * 1000,
                    ..ChangeOrigin::default()
                };
                let entries_before = batch.len();
                encoder.write_snapshot_row(&cells.values, &origin, batch)?;
                if batch.len() == entries_before {
                    batch.push_mark(Mark::Skipped(position));
                }
            }
        }
        self.done = cells.number;
        Ok(true)
    }
}

/// Returns the fault for a work table that lacks the row after the number `done`.
pub fn missing_row_fault(part: &BackfillPart, done: u64) -> Fault {
    let cause = format!(
        "the working table {} lacks row {} of the backfill of {}",
        quoted("outfall.backfill"),
        done + 1,
        part.table
    );
    Fault::gap(Code::BackfillLost, cause)
}
