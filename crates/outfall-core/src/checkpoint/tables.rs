//! What a checkpoint remembers about each source, so that a start can tell whether any of its rows were
//! missed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::backfill::TableSnapshot;
use crate::description::TableDescription;
use crate::event::{Lsn, TableName};

/// One source: an outbox, an ordinary table or a WAL message prefix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackedTable {
    pub name: TableName,
    pub oid: u32,
    /// The OID of the catalog row that puts the table, its parent or its schema into the publication. It
    /// changes if the table leaves the publication and comes back. It is zero if the publication is for all
    /// tables.
    pub membership: u32,
    /// The table's rows are events from this commit on. Earlier rows were backfilled, or the user chose to
    /// skip them.
    pub from: Lsn,
    /// The source was removed from the connector file, and its rows have been skipped since then.
    pub left: bool,
    /// Rows from transactions with a lower id may never have been published, so clean-up does not delete
    /// them.
    pub unpublished_below: Option<u64>,
    /// The fingerprint of the `where` with which an outbox was last published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// `outfall sources remove` has allowed a connector file without this source.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_leave: bool,
    /// The table was written to before Postgres began to send its rows, and a start cannot find all of those
    /// rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_rows: bool,
    /// The optional settings, such as `metadata`, whose column was found in the table. Each maps to a commit
    /// from which rows have that column. A later row without the column shows that it was renamed or dropped.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns: BTreeMap<String, Lsn>,
    /// How this source's WAL messages are verified. `None` for a table, and for a prefix whose messages have
    /// been published from every role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signing: Option<Signing>,
    /// Whether this is an ordinary table, which is known by its OID alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ordinary: bool,
    /// Set for an ordinary table that was copied when it joined, until the stream has passed that moment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied: Option<CopiedCommits>,
}

impl TrackedTable {
    /// The OID under which a WAL message prefix is tracked, as if it were a table.
    pub const MESSAGES_OID: u32 = 0;

    pub fn new(name: TableName, oid: u32, membership: u32) -> TrackedTable {
        TrackedTable {
            name,
            oid,
            membership,
            from: Lsn::ZERO,
            left: false,
            unpublished_below: None,
            filter: None,
            may_leave: false,
            has_lost_rows: false,
            columns: BTreeMap::new(),
            signing: None,
            is_ordinary: false,
            copied: None,
        }
    }

    /// Returns the index of a source in `tables`. The OID is tried first, because it survives a rename, and
    /// then the name. A table never matches a message prefix.
    pub fn find(tables: &[TrackedTable], oid: u32, name: &TableName) -> Option<usize> {
        let is_table = oid != Self::MESSAGES_OID;
        let by_oid = tables.iter().position(|table| is_table && table.oid == oid);
        by_oid.or_else(|| {
            tables
                .iter()
                .position(|table| table.name == *name && is_table == (table.oid != Self::MESSAGES_OID))
        })
    }

    /// Returns the index of this source in `tables`. See [`TrackedTable::find`]. An ordinary table that has taken
    /// another one's name is a new source.
    pub fn find_in(&self, tables: &[TrackedTable]) -> Option<usize> {
        if self.is_ordinary {
            return tables.iter().position(|table| table.oid == self.oid);
        }
        Self::find(tables, self.oid, &self.name)
    }
}

/// The commits that a copy of a table includes, and that the stream must therefore skip.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopiedCommits {
    /// The copy's Postgres snapshot, as `pg_current_snapshot()` prints it.
    pub snapshot: String,
    /// The end of the WAL just after that snapshot was taken. The copy includes no commit from here on.
    pub until: Lsn,
}

/// How the signatures of a source's WAL messages are checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signing {
    /// Messages need a signature from this commit on.
    pub from: Lsn,
    /// A hash of the database's first key, which stays the same when the key is replaced.
    pub key_id: String,
}

/// The tables whose rows the stream has delivered and the connector has skipped, because they are not
/// sources.
///
/// If any other table becomes a source, all of its rows are still ahead in the stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkippedTables {
    /// Tables up to this OID are older than this list, so their rows may or may not have been skipped.
    pub known_above_oid: u32,
    pub oids: BTreeSet<u32>,
}

impl SkippedTables {
    /// Whether it is certain that no row of the table has been skipped.
    pub fn was_never_skipped(&self, table_oid: u32) -> bool {
        table_oid > self.known_above_oid && !self.oids.contains(&table_oid)
    }
}

/// A fact that a run learned from the stream, and that must be saved in the checkpoint for later runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// The table has the column for an optional setting. See [`TrackedTable::columns`].
    Column { table_oid: u32, setting: &'static str, since: Lsn },
    /// An ordinary table has a new description. `None` means that it needs none any more.
    Description { table_oid: u32, description: Option<Arc<TableDescription>> },
    /// A table's snapshot has started, or starts over. `None` means that it has ended.
    Snapshot { table_oid: u32, snapshot: Option<Box<TableSnapshot>> },
    /// The stream delivered rows of a table that is not a source. See [`SkippedTables`].
    SkippedTable { table_oid: u32 },
}
