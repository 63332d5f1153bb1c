//! Counts each transaction's events for `[transactions]`, and writes its `BEGIN` and `END` records.
//!
//! Both records have positions within their transaction, so they are published exactly once like its other events. The
//! events that the checkpoint covers are counted too, so a run that starts inside a transaction gives the same numbers.

use outfall_core::capture::side_topic::{Boundary, Stamp, TransactionEncoder};
use outfall_core::capture::{BadRow, EventOrder, Unwritten};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, Lsn, Position, TableName};
use outfall_core::fault::{Code, Fault};

use super::transaction::{OpenTransaction, Tally};
use crate::config::Connector;

pub struct Boundaries {
    is_counting: bool,
    /// `None` if the two records are not written. A command that only inspects the slot does without them.
    encoder: Option<Result<TransactionEncoder, BadRow>>,
}

impl Boundaries {
    pub fn new(connector: &Connector) -> Boundaries {
        Boundaries { is_counting: connector.transactions.is_some(), encoder: None }
    }

    pub fn publish(&mut self, connector: &Connector) {
        self.encoder = connector
            .transactions
            .as_ref()
            .map(|topic| TransactionEncoder::new(topic, connector.schema_ids()));
    }

    pub fn is_counting(&self) -> bool {
        self.is_counting
    }

    /// Counts the events of one change, and returns the order of the first.
    pub fn count(
        &self,
        (open, checkpoint): (&mut OpenTransaction, &Checkpoint),
        (source, table): (usize, &TableName),
        event_count: impl FnOnce() -> u64,
        batch: &mut Batch,
    ) -> Result<Option<EventOrder>, Fault> {
        if !self.is_counting {
            return Ok(None);
        }
        self.begin((open, checkpoint), source, batch)?;
        Ok(Some(open.tally.counts.add(table, event_count())))
    }

    /// Writes `BEGIN` before the transaction's first change. That need not have an event, because a skipped change moves the
    /// checkpoint too.
    pub fn begin(
        &self,
        (open, checkpoint): (&mut OpenTransaction, &Checkpoint),
        source: usize,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if !self.is_counting || std::mem::replace(&mut open.tally.has_begun, true) {
            return Ok(());
        }
        open.tally.source = source;
        // Positions must rise, so no `BEGIN` can follow the events of one of Outfall's own signals.
        if open.is_begin_marked {
            return Ok(());
        }
        let position = Position::of_begin(checkpoint.generation, open.transaction.commit_lsn);
        self.write((open, checkpoint), position, None, batch)
    }

    /// Writes `END`, if the transaction has had any change. `lsn` is the one that came with its `Commit`.
    pub fn end(
        &self,
        (open, checkpoint): (&mut OpenTransaction, &Checkpoint),
        lsn: Lsn,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        if !open.tally.has_begun {
            return Ok(());
        }
        let position = Position::of_end(checkpoint.generation, open.transaction.commit_lsn);
        self.write((open, checkpoint), position, Some(lsn), batch)
    }

    fn write(
        &self,
        (open, checkpoint): (&mut OpenTransaction, &Checkpoint),
        position: Position,
        end_lsn: Option<Lsn>,
        batch: &mut Batch,
    ) -> Result<(), Fault> {
        let Some(encoder) = self.encoder.as_ref().filter(|_| !checkpoint.covers(position)) else {
            return Ok(());
        };
        open.mark_begin(batch);
        let Tally { counts, begin_lsn, source, .. } = &open.tally;
        let boundary = if end_lsn.is_some() { Boundary::End(counts) } else { Boundary::Begin };
        let id = (open.transaction.xid, end_lsn.unwrap_or(*begin_lsn));
        let stamp = Stamp { source_index: *source, position, time_ms: open.commit_time_ms() };
        let refusal = |BadRow(why): &BadRow| {
            let fix =
                "Correct that section. A condition can keep a step of `transforms` away from its topic.";
            Fault::new(Code::BadEvent, format!("a record of [transactions] cannot be published: {why}"), fix)
        };
        encoder.as_ref().map_err(refusal)?.write(boundary, id, stamp, batch).map_err(|unwritten| {
            match unwritten {
                Unwritten::Bad(bad) => refusal(&bad),
                Unwritten::Waiting(fault) => fault,
            }
        })
    }
}
