//! What a checkpoint remembers about the tables that `except` leaves out. A name alone would not keep a table out,
//! because a migration can rename the table, or detach it from its parent.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::tables::TrackedTable;
use crate::event::{Lsn, TableName};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exclusions {
    /// The patterns in `except` of the file that the connector last started with.
    pub patterns: Vec<String>,
    /// The patterns that were taken out of `except`. Each still applies to the commits below its LSN.
    pub lifted_patterns: BTreeMap<String, Lsn>,
    /// By OID.
    pub tables: BTreeMap<u32, ExcludedTable>,
    /// The tables that the connector has had to run without, by the names that their sections give them. When one of them
    /// joins, its rows are due. A table that an edit of the file adds may have old rows that are not.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub awaited: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExcludedTable {
    /// The table's latest name.
    pub name: TableName,
    /// The name that `except` matches, if that is not `name`. It is a former name, or the name of a parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excluded_as: Option<TableName>,
    /// The name under which the table was published before a migration renamed it. It may come back under that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub published_as: Option<TableName>,
    /// The columns of a partitioned table, by which its former partitions are recognized.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// When the exclusion was found to be lifted, or the table to be dropped. The commits below stay withheld.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Lsn>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dropped: bool,
}

impl ExcludedTable {
    /// The name that `except` matches.
    pub fn matched_name(&self) -> &TableName {
        self.excluded_as.as_ref().unwrap_or(&self.name)
    }

    /// Whether a table with these columns could have been a partition of this one. Either table may have gained or lost
    /// columns since.
    pub fn resembles(&self, columns: &[String]) -> bool {
        let is_within = |some: &[String], all: &[String]| some.iter().all(|column| all.contains(column));
        !self.columns.is_empty() && (is_within(columns, &self.columns) || is_within(&self.columns, columns))
    }
}

impl Exclusions {
    pub fn is_empty(&self) -> bool {
        *self == Exclusions::default()
    }

    /// Forgets what only the commits below `lsn` needed. A table whose exclusion was lifted is kept until it is among
    /// `sources`, so that it does not join as if it were new.
    pub fn forget_before(&mut self, lsn: Lsn, sources: &[TrackedTable]) {
        self.lifted_patterns.retain(|_, until| *until > lsn);
        self.tables.retain(|oid, table| {
            let is_passed = table.ended_at.is_some_and(|at| at <= lsn);
            !(is_passed && (table.is_dropped || sources.iter().any(|source| source.oid == *oid)))
        });
    }
}
