//! A row that is kept in Postgres instead of being published now: a dead letter, or a row to replay.

use serde::{Deserialize, Serialize};

use super::row::{Column, TableName, Value};

/// A table as it was when a row was read. It is stored as JSON beside the row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableShape {
    pub oid: u32,
    pub table: TableName,
    pub columns: Vec<Column>,
}

/// Whose order an event belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entity {
    /// `None`: it has no legal topic, so it might belong to any.
    pub topic: Option<String>,
    /// `None`: it is in nobody's order.
    pub key: Option<Vec<u8>>,
}

/// Stored as JSON beside each row of a replay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    pub id: String,
    pub topic: Option<String>,
    pub routing_key: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct DeadLetter {
    /// A position as text. It names the letter, and orders it.
    pub position: String,
    pub shape: std::sync::Arc<TableShape>,
    pub id: Option<Vec<u8>>,
    pub entity: Entity,
    pub cells: Vec<Option<Vec<u8>>>,
    pub timestamp_ms: i64,
    /// `None`: it is sound, and only held behind an earlier event.
    pub cause: Option<String>,
}

impl DeadLetter {
    pub fn values(&self) -> Vec<Value<'_>> {
        self.cells.iter().map(|cell| cell.as_deref().map_or(Value::Null, Value::Text)).collect()
    }

    pub fn bytes(&self) -> usize {
        self.cells.iter().flatten().map(Vec::len).sum()
    }
}
