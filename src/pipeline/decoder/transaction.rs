//! The state of the Postgres transaction that the decoder is reading.

use outfall_core::capture::side_topic::EventCounts;
use outfall_core::checkpoint::Transaction;
use outfall_core::event::{Batch, Lsn, Mark, Position};

use super::duplicates::Duplicates;
use super::moves::Moves;

pub struct OpenTransaction {
    pub transaction: Transaction,
    /// Whether the transaction's `Begin` mark has been added to a batch.
    pub is_begin_marked: bool,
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
    pub tally: Tally,
}

impl OpenTransaction {
    /// `begin_lsn` is the LSN that came with the transaction's `Begin`.
    pub fn new(transaction: Transaction, begin_lsn: Lsn) -> OpenTransaction {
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
            tally: Tally { begin_lsn, ..Tally::default() },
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

/// What `[transactions]` needs to know about the transaction.
#[derive(Default)]
pub struct Tally {
    pub has_begun: bool,
    pub counts: EventCounts,
    /// The LSN that came with the transaction's `Begin`.
    pub begin_lsn: Lsn,
    /// The source of the first change. The records `BEGIN` and `END` count as its events.
    pub source: usize,
}
