//! The simulated state of Postgres and Kafka. A row is represented by a unique number.

use crate::checkpoint::{Checkpoint, Transaction};
use crate::event::{Lsn, Position};

/// One inserted row.
#[derive(Clone)]
pub struct Insert {
    pub change_lsn: Lsn,
    pub index: u64,
    pub row: u64,
}

#[derive(Clone)]
pub struct CommittedTransaction {
    pub transaction: Transaction,
    pub end_lsn: Lsn,
    pub rows: Vec<Insert>,
}

#[derive(Clone, Default)]
pub struct Postgres {
    pub wal_end: u64,
    /// The rows of each transaction that is still open.
    pub open: Vec<Vec<Insert>>,
    pub committed: Vec<CommittedTransaction>,
    /// The slot's confirmed LSN. `None` if there is no slot.
    pub slot: Option<Lsn>,
    /// The LSN to which the slot falls back if Postgres crashes.
    pub slot_on_disk: Option<Lsn>,
}

#[derive(Default)]
pub struct Kafka {
    /// The epoch of the newest producer. Producers with an older epoch are fenced.
    pub epoch: u32,
    /// The rows that a `read_committed` consumer sees, with their positions.
    pub visible: Vec<(u64, Position)>,
    pub checkpoint: Option<Checkpoint>,
}

/// A message of the replication stream.
pub enum StreamMessage {
    Begin(Transaction),
    Row(Position, u64),
    Commit(Lsn),
    Keepalive { lsn: Lsn, urgent: bool },
}
