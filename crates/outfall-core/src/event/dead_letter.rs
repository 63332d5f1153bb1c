//! Rows that are stored in Postgres to be published later: dead letters, and the rows of a replay.

use serde::{Deserialize, Serialize};

use super::names::TableName;
use super::row::{Column, Value};

/// A table's name and columns at the time when a row was read. It is stored as JSON beside the row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableShape {
    pub oid: u32,
    pub table: TableName,
    pub columns: Vec<Column>,
}

/// One key on one topic. The events of an entity are published in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entity {
    /// `None` if the row has no legal topic name. Once fixed, such a row could belong to any topic.
    pub topic: Option<String>,
    /// `None` if the row has no key, and so needs no ordering with other events.
    pub key: Option<Vec<u8>>,
}

/// The replay that a row belongs to. It is stored as JSON beside each of the replay's rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    pub id: String,
    /// The topic to publish to, instead of the row's own.
    pub topic: Option<String>,
    /// The routing key to send, instead of the row's own.
    pub routing_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LetterKind {
    /// An outbox row or a WAL message. The dead letter has all of its columns.
    Event,
    /// A row of an ordinary table. The dead letter has only the columns of its key, because a retry reads the row again.
    Row,
}

/// A row that was not published, with everything that is needed to publish it later.
#[derive(Clone, PartialEq, Eq)]
pub struct DeadLetter {
    pub kind: LetterKind,
    /// The event's position as text. It identifies the dead letter, and orders it among the others.
    pub position: String,
    pub shape: std::sync::Arc<TableShape>,
    /// The value of the row's id column. For an ordinary table, the values of the key, joined with commas.
    pub id: Option<Vec<u8>>,
    pub entity: Entity,
    /// The text of each column in `shape`. `None` is NULL.
    pub cells: Vec<Option<Vec<u8>>>,
    pub timestamp_ms: i64,
    /// Why the row cannot be published. `None` if the row is valid, and is only held behind an earlier event.
    pub cause: Option<String>,
}

impl DeadLetter {
    pub fn values(&self) -> Vec<Value<'_>> {
        self.cells.iter().map(|cell| cell.as_deref().map_or(Value::Null, Value::Text)).collect()
    }

    /// The total size of the row's values.
    pub fn size_bytes(&self) -> usize {
        self.cells.iter().flatten().map(Vec::len).sum()
    }
}
