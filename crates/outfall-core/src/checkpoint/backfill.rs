//! How far a connector has published the rows that its tables already had when they were added.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::resync::{Deletes, Resync};
use crate::description::StaleRows;
use crate::event::{Column, Lsn, TableName, TableShape};
use crate::text::{counted, with_commas};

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
    /// The names of the key columns. Empty if the snapshot is not planned yet, or if a column of the key is protected.
    /// Either way, the next run begins with the first row.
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
    /// Every row is read as it was at this LSN or later.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub began: Lsn,
    /// `None` for a table's first snapshot, and for one that `outfall recover` has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resync: Option<Resync>,
    /// The snapshot publishes a table's old rows, so `backfill_where` applies to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_backfill_where: bool,
}

fn is_zero(lsn: &Lsn) -> bool {
    *lsn == Lsn::ZERO
}

impl fmt::Display for TableSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", if self.resync.is_some() { "resync" } else { "snapshot" }, self.table)
    }
}

impl TableSnapshot {
    /// A snapshot that is not planned yet.
    pub fn new(oid: u32, table: TableName, resync: Option<Resync>) -> TableSnapshot {
        TableSnapshot {
            oid,
            table,
            key: Vec::new(),
            key_types: String::new(),
            after: Vec::new(),
            until: Vec::new(),
            rows: 0,
            expected_rows: 0,
            began: Lsn::ZERO,
            resync,
            has_backfill_where: false,
        }
    }

    pub fn is_planned(&self) -> bool {
        !self.key.is_empty()
    }

    /// Returns the same snapshot without any of its rows' progress.
    pub fn unplanned(&self) -> TableSnapshot {
        TableSnapshot { rows: 0, ..self.without_keys() }
    }

    /// Returns the snapshot with only the counts of its progress, and no value of any row.
    pub fn without_keys(&self) -> TableSnapshot {
        let unplanned = TableSnapshot::new(self.oid, self.table.clone(), self.resync.clone());
        TableSnapshot {
            rows: self.rows,
            expected_rows: self.expected_rows,
            has_backfill_where: self.has_backfill_where,
            ..unplanned
        }
    }

    /// The rows to publish, besides those that a condition selects.
    pub fn scope(&self) -> &StaleRows {
        self.resync.as_ref().map_or(&StaleRows::All, |resync| &resync.rows)
    }

    pub fn is_deleting(&self) -> bool {
        self.resync.as_ref().is_some_and(|resync| resync.deletes == Deletes::Now)
    }

    pub fn deleted_keys(&self) -> u64 {
        self.resync.as_ref().map_or(0, |resync| resync.deleted_keys)
    }

    /// Describes the progress for an operator, as in "20 rows read, about 80 to go".
    pub fn describe_progress(&self) -> String {
        let read = counted(self.rows, "row");
        if self.is_deleting() {
            format!(
                "{read} read, {} deleted, comparing the topic with the table",
                counted(self.deleted_keys(), "key")
            )
        } else {
            format!("{read} read, about {} to go", with_commas(self.remaining()))
        }
    }

    /// Estimates the rows that are left. The result is never zero, because the snapshot is unfinished.
    pub fn remaining(&self) -> u64 {
        self.expected_rows.saturating_sub(self.rows).max(1)
    }
}
