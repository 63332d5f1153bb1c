//! How far a connector has published the rows that its tables already had when they were added.

use serde::{Deserialize, Serialize};

use crate::event::{Column, Lsn, TableName, TableShape};

/// The old rows that were copied to the work table, and that must be published before the stream. Each row
/// has a number, and numbers are never reused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backfill {
    /// The number of the last row that was published.
    pub done: u64,
    /// Empty when no rows are waiting.
    pub parts: Vec<BackfillPart>,
}

impl Backfill {
    /// The number of the last row that was copied to the work table.
    pub fn last_number(&self) -> u64 {
        self.parts.last().map_or(self.done, |part| part.last_number)
    }

    /// The number of rows that are still to be published.
    pub fn remaining(&self) -> u64 {
        self.last_number().saturating_sub(self.done)
    }
}

/// The rows that were copied from one table in one Postgres snapshot. Their numbers continue from the
/// previous part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillPart {
    pub table_oid: u32,
    pub table: TableName,
    pub columns: Vec<Column>,
    /// The table's own key columns, if it is an ordinary table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key: Vec<String>,
    /// Set if the rows were masked and filtered before they were stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masking: Option<AppliedMasking>,
    pub snapshot_lsn: Lsn,
    pub snapshot_time_ms: i64,
    pub last_number: u64,
}

/// The masks and the row filter that were applied to the rows of a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedMasking {
    /// The columns whose cells hold the result of a mask.
    pub masked_columns: Vec<String>,
    /// See [`crate::capture::TableConfig::content_digest`].
    pub content_digest: String,
}

impl BackfillPart {
    pub fn shape(&self) -> TableShape {
        TableShape { oid: self.table_oid, table: self.table.clone(), columns: self.columns.clone() }
    }
}

/// How far the snapshot of an ordinary table has got. The table is read in the order of its key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSnapshot {
    pub oid: u32,
    pub table: TableName,
    /// The names of the key columns.
    pub key: Vec<String>,
    /// The types and collations of the key columns, which determine the order.
    pub key_types: String,
    /// The key of the last row that was processed. Empty if no row has been processed yet.
    pub after: Vec<String>,
    /// The highest key when the snapshot began. The stream delivers the rows above it. Empty if there is no
    /// upper bound.
    pub until: Vec<String>,
    /// The number of rows so far.
    pub rows: u64,
    /// The table's size, estimated from its statistics.
    pub expected_rows: u64,
}

impl TableSnapshot {
    /// Estimates the rows that are left. The result is never zero, because the snapshot is unfinished.
    pub fn remaining(&self) -> u64 {
        self.expected_rows.saturating_sub(self.rows).max(1)
    }
}
