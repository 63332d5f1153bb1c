//! Makes batches of the rows that predate the slot, and chooses their order.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, OutboxConfig, OutboxEncoder};
use outfall_core::checkpoint::{BackfillPart, Checkpoint};
use outfall_core::event::{Batch, ColumnHistory, Lsn, Position};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::work_table::{Rows, Selection};
use crate::config::{Connector, Source};
use crate::dead_letters::filter::DeadLetterFilter;
use crate::pipeline;
use crate::pipeline::queue::BATCH_BYTES;
use crate::postgres::catalog::table::Table;

/// As `backfill_order`, it takes the rows as they lie in the table.
pub const PHYSICAL: &str = "ctid";

/// The table's rows in the best order that there is, and a warning if that may not be their true order.
pub fn selection<'a>(
    outbox: &OutboxConfig,
    table: &'a Table,
    condition: String,
) -> (Selection<'a>, Option<String>) {
    let name = |typed| table.column(typed).map(|column| column.name.clone());
    if outbox.backfill_order.as_ref().is_some_and(|column| column.text == PHYSICAL) {
        return (
            Selection { table, sequence: None, order: vec!["tableoid".into(), PHYSICAL.into()], condition },
            None,
        );
    }
    let (sequence, chosen) = (
        outbox.sequence.as_ref().and_then(|column| name(&column.name)),
        outbox.backfill_order.as_ref().and_then(name),
    );
    let warning = (chosen.is_none() && (table.has_uuid_key || table.primary_key.is_empty())).then(|| {
        let rows = if sequence.is_some() { "that have no sequence number " } else { "" };
        let why = if table.has_uuid_key { "its primary key is a UUID, which as a rule is random" } else { "it has no primary key" };
        format!(
            "the old rows of {} {rows}may be published out of order, since {why}. Name a column that holds their order in `backfill_order`.",
            table.name
        )
    });
    let entity = outbox.topic.columns().iter().chain([&outbox.key]).filter_map(name).collect();
    let order = chosen.into_iter().chain(table.primary_key.iter().cloned()).collect();
    (Selection { table, sequence: sequence.map(|sequence| (sequence, entity)), order, condition }, warning)
}

enum RowEncoder {
    Outbox(Box<OutboxEncoder>),
    Table(Box<ChangeEncoder>),
}

pub struct Batches<'a> {
    rows: Rows<'a>,
    part: &'a BackfillPart,
    maker: RowEncoder,
    max_row_bytes: usize,
    position: Position,
    /// Raised once the rows before it have been handed over.
    fault: Option<Fault>,
    /// The number of the last row read.
    pub done: u64,
}

impl<'a> Batches<'a> {
    pub fn new(
        connector: &Connector,
        outbox: Option<usize>,
        lineage: Option<&ColumnHistory>,
        part: &'a BackfillPart,
        checkpoint: &Checkpoint,
        done: u64,
        rows: Rows<'a>,
    ) -> Result<Batches<'a>, Fault> {
        let position = Position {
            generation: checkpoint.generation,
            commit_lsn: checkpoint.lsn,
            change_lsn: Lsn::ZERO,
            index: done + 1,
        };
        let outbox = outbox.ok_or_else(|| {
            Fault::gap(
                Code::BackfillLost,
                format!("{} was taken out of the connector file before its backfill had ended", part.table),
            )
        })?;
        let shape = part.shape();
        let maker = match connector.source(outbox) {
            Source::Table(_) => RowEncoder::Table(
                pipeline::change_encoder(connector, outbox, &shape, &part.key, &checkpoint.source.database)?
                    .into(),
            ),
            _ => RowEncoder::Outbox(
                pipeline::outbox_encoder(connector, outbox, &shape, lineage)
                    .map_err(|bad| pipeline::unbound(&bad, &part.table, position))?
                    .into(),
            ),
        };
        Ok(Batches {
            rows,
            part,
            maker,
            max_row_bytes: connector.max_row_bytes(checkpoint),
            position,
            fault: None,
            done,
        })
    }

    pub async fn next(&mut self, sieve: &mut DeadLetterFilter) -> Result<Option<Batch>, Fault> {
        let mut batch = Batch::default();
        while self.fault.is_none()
            && batch.memory_bytes() <= BATCH_BYTES
            && sieve.letter_bytes() <= BATCH_BYTES
        {
            match self.read_row(sieve, &mut batch).await {
                Ok(true) => {}
                Ok(false) => break,
                Err(fault) => self.fault = Some(fault),
            }
        }
        if batch.is_empty() { self.fault.take().map_or(Ok(None), Err) } else { Ok(Some(batch)) }
    }

    async fn read_row(&mut self, sieve: &mut DeadLetterFilter, batch: &mut Batch) -> Result<bool, Fault> {
        let Some(row) = self.rows.next().await? else { return Ok(false) };
        let cells = row.cells()?;
        if cells.number != self.done + 1 {
            return Err(lost(self.part, self.done));
        }
        let position = Position { index: cells.number, ..self.position };
        let (time_ms, is_cut) = (self.part.snapshot_time_ms, cells.bytes > self.max_row_bytes);
        match &self.maker {
            RowEncoder::Outbox(binding) if is_cut => {
                return Err(pipeline::too_large(binding, &cells.values, position, cells.bytes));
            }
            RowEncoder::Outbox(binding) => sieve.admit(binding, &cells.values, position, time_ms, batch)?,
            RowEncoder::Table(_) if is_cut => {
                return Err(pipeline::too_large_a_change(&self.part.table, position, cells.bytes));
            }
            RowEncoder::Table(recorder) => {
                let origin = ChangeOrigin {
                    position,
                    commit_time_us: time_ms * 1000,
                    read_at_us: time_ms * 1000,
                    ..ChangeOrigin::default()
                };
                recorder.write_snapshot_row(&cells.values, &origin, batch)?
            }
        }
        self.done = cells.number;
        Ok(true)
    }
}

pub fn lost(part: &BackfillPart, done: u64) -> Fault {
    let cause = format!(
        "the working table {} lacks row {} of the backfill of {}",
        quoted("outfall.backfill"),
        done + 1,
        part.table
    );
    Fault::gap(Code::BackfillLost, cause)
}
