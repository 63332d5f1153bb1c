//! The data about one change that is filled into a record.

use crate::event::{OldRow, Position, RecordKind, Value};

/// Where and when a change happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct ChangeOrigin<'a> {
    /// The first of the change's positions.
    pub position: Position,
    /// How many of the change's positions the checkpoint already covers. Their records are not written again.
    pub published_positions: u64,
    pub xid: u32,
    pub commit_time_us: i64,
    /// When Outfall read the change, in microseconds since 1970.
    pub read_at_us: i64,
    /// The W3C baggage that the application attached to the transaction. Empty if there is none.
    pub baggage: &'a [u8],
    /// Where the change's first event stands in its transaction, if the connector publishes transactions.
    pub order: Option<EventOrder>,
}

impl ChangeOrigin<'_> {
    /// The origin of the insert that follows the delete of a changed key.
    pub fn of_next_event(self) -> Self {
        let next = |order: EventOrder| EventOrder {
            in_transaction: order.in_transaction + 1,
            in_table: order.in_table + 1,
        };
        ChangeOrigin { order: self.order.map(next), ..self }
    }
}

/// An event's number within its transaction, counted from 1. A tombstone is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventOrder {
    pub in_transaction: u64,
    /// The same, among the events of its table.
    pub in_table: u64,
}

/// The values of the envelope's `op` field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Create,
    Update,
    Delete,
    Truncate,
    /// A row that a snapshot has read.
    Read,
}

impl Op {
    pub(super) fn record_kind(self, is_tombstone: bool) -> RecordKind {
        match self {
            _ if is_tombstone => RecordKind::Tombstone,
            Op::Create => RecordKind::Insert,
            Op::Update => RecordKind::Update,
            Op::Delete => RecordKind::Delete,
            Op::Truncate => RecordKind::Truncate,
            Op::Read => RecordKind::Read,
        }
    }

    pub fn code(self) -> &'static [u8] {
        match self {
            Op::Create => b"c",
            Op::Update => b"u",
            Op::Delete => b"d",
            Op::Truncate => b"t",
            Op::Read => b"r",
        }
    }
}

/// A row as it was before or after a change.
#[derive(Clone, Copy)]
pub struct RowImage<'a> {
    pub values: &'a [Value<'a>],
    /// Whether a NULL really is NULL. If not, the WAL has only the replica identity, and NULL for the rest.
    pub is_whole: bool,
}

impl<'a> RowImage<'a> {
    pub fn whole(values: &'a [Value<'a>]) -> RowImage<'a> {
        RowImage { values, is_whole: true }
    }

    pub fn old(row: &'a OldRow<'a>) -> RowImage<'a> {
        RowImage { values: &row.values, is_whole: row.is_whole }
    }
}

/// The change that one record describes.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub op: Op,
    pub before: Option<RowImage<'a>>,
    pub after: Option<RowImage<'a>>,
    pub origin: &'a ChangeOrigin<'a>,
}

impl<'a> Change<'a> {
    /// The new row, or the old row for a delete. `None` for a truncate.
    pub fn row(&self) -> Option<RowImage<'a>> {
        self.after.or(self.before)
    }
}
