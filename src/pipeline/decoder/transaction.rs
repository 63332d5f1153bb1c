//! The state of the Postgres transaction that the decoder is reading, and of the current change within it.

use outfall_core::checkpoint::{Checkpoint, Transaction};
use outfall_core::delivery::Overlap;
use outfall_core::event::{Batch, Lsn, Mark, Position};

use super::duplicates::Duplicates;
use super::moves::Moves;
use crate::config::Connector;

pub struct OpenTransaction {
    pub transaction: Transaction,
    /// Whether the transaction's `Begin` mark has been added to a batch.
    is_begin_marked: bool,
    /// The same, for its `Silent` mark.
    is_silent_marked: bool,
    /// Whether the transaction holds a ping, which asks for its commit to be saved and confirmed at once.
    pub is_pinged: bool,
    /// The LSN of the latest change.
    change_lsn: Lsn,
    /// The next free index at `change_lsn`. Several changes can share an LSN, as the rows of a `COPY` do.
    next_index: u64,
    /// What the transaction last passed to `outfall.set_baggage`.
    pub baggage: Vec<u8>,
    pub moves: Moves,
    pub duplicates: Duplicates,
}

impl OpenTransaction {
    pub fn new(transaction: Transaction) -> OpenTransaction {
        OpenTransaction {
            transaction,
            is_begin_marked: false,
            is_silent_marked: false,
            is_pinged: false,
            change_lsn: Lsn::ZERO,
            next_index: 0,
            baggage: Vec::new(),
            moves: Moves::default(),
            duplicates: Duplicates::default(),
        }
    }

    /// Reserves `count` consecutive positions for the change at `change_lsn`, and returns the first.
    pub fn take_positions(&mut self, generation: u16, change_lsn: Lsn, count: u64) -> Position {
        let index = if change_lsn == self.change_lsn { self.next_index } else { 0 };
        self.change_lsn = change_lsn;
        self.next_index = index + count;
        Position { generation, commit_lsn: self.transaction.commit_lsn, change_lsn, index }
    }

    /// Adds the transaction's `Begin` mark to `batch`, unless that has been done. Call this before each event.
    pub fn mark_begin(&mut self, batch: &mut Batch) {
        if !self.is_begin_marked {
            self.is_begin_marked = true;
            batch.push_mark(Mark::Begin(self.transaction));
        }
    }

    /// Adds the transaction's `Silent` mark to `batch`, unless that has been done. Call this for each change of an
    /// ordinary table, and each WAL message, that produces no record.
    pub fn mark_silent(&mut self, batch: &mut Batch) {
        if !self.is_silent_marked {
            self.is_silent_marked = true;
            batch.push_mark(Mark::Silent(self.transaction));
        }
    }

    /// The mark for the transaction's commit. A transaction without events only advances the LSN.
    pub fn closing_mark(&self, end_lsn: Lsn) -> Mark {
        if self.is_begin_marked {
            Mark::Commit { end_lsn }
        } else {
            Mark::Idle { lsn: end_lsn, urgent: self.is_pinged }
        }
    }

    pub fn commit_time_ms(&self) -> i64 {
        self.transaction.commit_time_us / 1000
    }
}

/// What the replication protocol sends along with each change. See [`crate::postgres::Message::Change`].
#[derive(Clone, Copy)]
pub struct Frame {
    pub lsn: Lsn,
    pub sent_at_us: i64,
    /// The message's full size, if it was too large and only part of it was kept.
    pub untruncated_bytes: Option<usize>,
}

/// Where one change stands in the stream, and what is needed to tell whether it was already published.
pub struct ChangeContext<'a> {
    pub connector: &'a Connector,
    /// The checkpoint that the run started from.
    pub checkpoint: &'a Checkpoint,
    pub overlap: &'a mut Overlap,
    pub open: &'a mut OpenTransaction,
    pub frame: Frame,
    /// The first of the positions that are reserved for the change.
    pub position: Position,
}
