//! What a connector has published, and the stored form of that: one JSON object, with a version.
//!
//! These types are the format. A change that an older release would misread needs a new `VERSION`,
//! and every earlier version must still be read. Version 2 only adds fields, which a start fills in.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::event::{Column, Lsn, Position, TableName, TableShape};
use crate::fault::{Code, Fault};

/// Covers every commit strictly below `lsn`, and the transaction that commits at `lsn` up to
/// `cursor`. "Strictly", because a commit's LSN often equals the end of the one before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub version: u32,
    pub generation: u16,
    /// Counts the edits that are not plain progress, so the later of two checkpoints is known even
    /// where an edit lowers `lsn`.
    pub revision: u32,
    pub stage: Stage,
    pub lsn: Lsn,
    pub cursor: Option<Cursor>,
    /// The last transaction that had events. Meeting it again proves that the WAL is the same.
    pub last_transaction: Option<Transaction>,
    pub source: SlotIdentity,
    pub publication: Publication,
    pub tables: Vec<TrackedTable>,
    pub backfill: Backfill,
    /// Each topic's partition count when it was first written to. Keys are hashed over this count,
    /// so that adding partitions does not move them.
    pub partitions: BTreeMap<String, i32>,
    /// How many writes of dead letters it rests on. `None`: the connector has never been set to keep any.
    pub letter_writes: Option<u64>,
    /// The second publication, which ordinary tables have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_publication: Option<LatePublication>,
    /// Those that are not finished, in the order in which they are taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<TableSnapshot>,
    /// The connector's name. Two names can give the same slot and the same checkpoint topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connector: Option<String>,
    /// Kafka's id of each topic in `partitions`, where the brokers have given it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topic_ids: BTreeMap<String, String>,
    /// The `xmin` of each publication's catalog row, by the publication's OID. It shows a change that was undone.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub publication_versions: BTreeMap<u32, u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passed_over: Option<PassedOver>,
}

/// The tables that are no sources, and whose rows the stream has brought. A table that is not among them
/// and becomes a source still has all of its rows ahead in the stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassedOver {
    /// Nothing is known of the tables up to this OID, which are older than this record.
    pub known_above_oid: u32,
    pub oids: BTreeSet<u32>,
}

impl PassedOver {
    pub fn has_never_met(&self, table_oid: u32) -> bool {
        table_oid > self.known_above_oid && !self.oids.contains(&table_oid)
    }
}

/// What a checkpoint keeps of a topic from its first use.
#[derive(Debug)]
pub struct TopicPin {
    pub topic: String,
    pub partitions: i32,
    pub id: Option<String>,
}

/// Something that the stream has shown, and that later runs must know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// See [`TrackedTable::columns`].
    Column {
        table_oid: u32,
        setting: &'static str,
        since: Lsn,
    },
    PassedOver {
        table_oid: u32,
    },
}

/// How the WAL messages of a source are checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signing {
    /// Messages need a signature from this commit on.
    pub from: Lsn,
    /// A hash of the database's first key, which stays the same when the key is replaced.
    pub key_id: String,
}

/// Postgres fails on a change that is older than a publication it is asked for. So one that is made
/// after the slot is named only from `from` on, where no older change is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatePublication {
    pub oid: u32,
    pub from: Lsn,
}

/// How far an ordinary table has been read, in the order of its key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSnapshot {
    pub oid: u32,
    pub table: TableName,
    pub key: Vec<String>,
    /// Their types and collations, which decide the order.
    pub key_types: String,
    /// The key of the last row that was dealt with. Empty: none was.
    pub after: Vec<String>,
    /// The highest key when it began. The stream brings what lies above. Empty: there is no bound.
    pub until: Vec<String>,
    pub rows: u64,
    /// By the table's statistics.
    pub expected_rows: u64,
}

impl TableSnapshot {
    /// An estimate, and never zero.
    pub fn remaining(&self) -> u64 {
        self.expected_rows.saturating_sub(self.rows).max(1)
    }
}

/// A checkpoint is written before its slot is made, so that a slot never exists without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// A first start is under way. Without its slot, it starts over.
    Provisional,
    /// `recover` is under way. Without its slot, `recover` must be run again.
    Recovering,
    Final,
    /// Debezium has the slot again, and goes on from here.
    HandedBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor {
    pub change_lsn: Lsn,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub commit_lsn: Lsn,
    pub xid: u32,
    /// Microseconds since 1970.
    pub commit_time_us: i64,
}

/// Whose history the LSNs belong to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotIdentity {
    pub system_id: String,
    pub timeline: u32,
    pub database_oid: u32,
    /// For messages only: a database may be renamed.
    pub database: String,
    pub slot: String,
}

impl SlotIdentity {
    pub fn is_same_database(&self, other: &SlotIdentity) -> bool {
        self.system_id == other.system_id
            && self.database_oid == other.database_oid
            && self.slot == other.slot
    }
}

/// A publication that is dropped and made again has the same name and another OID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub name: String,
    pub oid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrackedTable {
    pub name: TableName,
    pub oid: u32,
    /// The OID of the catalog row that puts it, its parent or its schema into the publication. That
    /// changes if it leaves and comes back. Zero where the publication is for all tables.
    pub membership: u32,
    /// Its rows are events from this commit on. Earlier ones were backfilled, or left by choice.
    pub from: Lsn,
    /// The connector file no longer names it, so its rows have been passed over since.
    pub left: bool,
    /// Rows from transactions with a lower id may never have been published, so clean-up spares them.
    pub unpublished_below: Option<u64>,
    /// `outfall sources remove` has allowed a file without this source.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_leave: bool,
    /// It was written to before Postgres began to send its rows, and a start cannot find all of those.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_rows: bool,
    /// The optional settings, such as `metadata`, that have found a column. Each has a commit from which on
    /// rows have that column, so a later row without it shows that the column was renamed or dropped.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns: BTreeMap<String, Lsn>,
    /// For WAL messages. `None`: those of every role have been published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signing: Option<Signing>,
}

impl TrackedTable {
    /// The OID under which the WAL messages of one prefix are tracked as if they were a table.
    pub const MESSAGES: u32 = 0;

    pub fn new(name: TableName, oid: u32, membership: u32) -> TrackedTable {
        TrackedTable {
            name,
            oid,
            membership,
            from: Lsn::ZERO,
            left: false,
            unpublished_below: None,
            may_leave: false,
            has_lost_rows: false,
            columns: BTreeMap::new(),
            signing: None,
        }
    }

    /// By OID, which survives a rename, or else by name.
    pub fn find(tables: &[TrackedTable], oid: u32, name: &TableName) -> Option<usize> {
        let is_table = oid != Self::MESSAGES;
        let by_oid = tables.iter().position(|table| is_table && table.oid == oid);
        by_oid.or_else(|| {
            tables.iter().position(|table| table.name == *name && is_table == (table.oid != Self::MESSAGES))
        })
    }

    /// Which of `tables` this is.
    pub fn find_in(&self, tables: &[TrackedTable]) -> Option<usize> {
        Self::find(tables, self.oid, &self.name)
    }
}

/// Rows in the work table, waiting to be published before the stream. Their numbers never repeat.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backfill {
    /// The number of the last row that was published.
    pub done: u64,
    /// Empty when nothing waits.
    pub parts: Vec<BackfillPart>,
}

impl Backfill {
    pub fn last_number(&self) -> u64 {
        self.parts.last().map_or(self.done, |part| part.last_number)
    }

    pub fn remaining(&self) -> u64 {
        self.last_number().saturating_sub(self.done)
    }
}

/// The rows of one table in one snapshot. They are numbered on from the part before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillPart {
    pub table_oid: u32,
    pub table: TableName,
    pub columns: Vec<Column>,
    /// An ordinary table's own key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key: Vec<String>,
    pub snapshot_lsn: Lsn,
    pub snapshot_time_ms: i64,
    pub last_number: u64,
}

impl BackfillPart {
    pub fn shape(&self) -> TableShape {
        TableShape { oid: self.table_oid, table: self.table.clone(), columns: self.columns.clone() }
    }
}

impl Checkpoint {
    pub const VERSION: u32 = 2;

    /// A connector's very first checkpoint, for a slot that starts at `lsn`.
    pub fn first(
        lsn: Lsn,
        source: SlotIdentity,
        publication: Publication,
        tables: Vec<TrackedTable>,
    ) -> Checkpoint {
        Checkpoint {
            version: Self::VERSION,
            generation: 1,
            revision: 0,
            stage: Stage::Provisional,
            lsn,
            cursor: None,
            last_transaction: None,
            source,
            publication,
            tables,
            backfill: Backfill::default(),
            partitions: BTreeMap::new(),
            letter_writes: None,
            table_publication: None,
            snapshots: Vec::new(),
            connector: None,
            topic_ids: BTreeMap::new(),
            publication_versions: BTreeMap::new(),
            passed_over: None,
        }
    }

    /// Splits the entry of a rotated source: `outbox` was renamed to `outbox_old`, and a new `outbox` was created.
    /// Otherwise that one entry would match the old table by its OID and the new table by its name.
    pub fn follow_rotations(&mut self, tables: &[TrackedTable]) {
        for successor in tables {
            let Some(at) = successor.find_in(&self.tables) else { continue };
            let known = &mut self.tables[at];
            let renamed = tables.iter().find(|table| table.oid == known.oid && table.oid != successor.oid);
            if let Some(renamed) = renamed {
                let mut entry = TrackedTable { oid: successor.oid, ..known.clone() };
                // Its schema was published before it was created, so it has no gap.
                if successor.oid > successor.membership {
                    entry.membership = successor.membership;
                }
                known.name = renamed.name.clone();
                self.tables.push(entry);
                self.revision += 1;
            }
        }
    }

    pub fn pin(&mut self, TopicPin { topic, partitions, id }: TopicPin) {
        self.topic_ids.extend(id.map(|id| (topic.clone(), id)));
        self.partitions.insert(topic, partitions);
    }

    pub fn note(&mut self, note: &Observation) {
        match *note {
            Observation::Column { table_oid, setting, since } => {
                if let Some(table) = self.tables.iter_mut().find(|table| table.oid == table_oid) {
                    table.columns.entry(setting.into()).or_insert(since);
                }
            }
            Observation::PassedOver { table_oid } => {
                if let Some(passed) = self.passed_over.as_mut().filter(|it| table_oid > it.known_above_oid) {
                    passed.oids.insert(table_oid);
                }
            }
        }
    }

    /// The old rows that are still to be published. Those of snapshots are estimated.
    pub fn old_rows_left(&self) -> u64 {
        self.backfill.remaining() + self.snapshots.iter().map(TableSnapshot::remaining).sum::<u64>()
    }

    /// The first commit of which it covers nothing.
    pub fn next_commit(&self) -> Lsn {
        Lsn(self.lsn.0 + u64::from(self.cursor.is_some()))
    }

    /// Whether the streamed event at `position` has been published.
    pub fn covers(&self, position: Position) -> bool {
        let cursor = Cursor { change_lsn: position.change_lsn, index: position.index };
        position.commit_lsn < self.lsn || (position.commit_lsn == self.lsn && Some(cursor) <= self.cursor)
    }

    /// The highest position that it covers.
    pub fn boundary(&self) -> Position {
        let (change_lsn, index) = match self.cursor {
            _ if self.backfill.remaining() > 0 => (Lsn::ZERO, self.backfill.done),
            Some(cursor) => (cursor.change_lsn, cursor.index),
            None => (Lsn::ZERO, u64::MAX),
        };
        Position { generation: self.generation, commit_lsn: self.lsn, change_lsn, index }
    }

    /// Of two checkpoints of one connector, the later has the higher rank.
    pub fn rank(&self) -> impl Ord + std::fmt::Debug + use<> {
        (self.generation, self.revision, self.lsn, self.cursor, self.backfill.done)
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a checkpoint has only string keys")
    }

    pub fn decode(bytes: &[u8]) -> Result<Checkpoint, Fault> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // serde's own message can quote the stored text, which may be anybody's.
        let unreadable = |_| {
            Fault::new(
                Code::UnreadableCheckpoint,
                "the stored checkpoint is not one that Outfall wrote",
                "Give each connector a `kafka.checkpoint_topic` that nothing else writes to.",
            )
        };
        match serde_json::from_slice::<Versioned>(bytes).map_err(unreadable)?.version {
            1..=Self::VERSION => Ok(Checkpoint {
                version: Self::VERSION,
                ..serde_json::from_slice(bytes).map_err(unreadable)?
            }),
            version => Err(Fault::new(
                Code::UnreadableCheckpoint,
                format!(
                    "the stored checkpoint has format version {version}, and this release reads up to version {}",
                    Self::VERSION
                ),
                "Run the release of Outfall that wrote it, or a later one.",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../../tests/formats/checkpoint-v1.json");

    const VERSION_2: &str = include_str!("../../../tests/formats/checkpoint-v2.json");

    #[test]
    fn every_version_reads_and_writes_back_whole() {
        for sample in [VERSION_1, VERSION_2] {
            let checkpoint = Checkpoint::decode(sample.as_bytes()).unwrap();
            assert_eq!(checkpoint.lsn, Lsn(0x16B_3748));
            let mut expected: serde_json::Value = serde_json::from_str(sample).unwrap();
            expected["version"] = Checkpoint::VERSION.into();
            assert_eq!(serde_json::from_slice::<serde_json::Value>(&checkpoint.encode()).unwrap(), expected);
        }
    }

    #[test]
    fn a_later_version_and_foreign_data_are_refused() {
        let later = Checkpoint::decode(br#"{"version": 3}"#).unwrap_err();
        assert!(later.cause.contains("version 3"), "{later}");
        let foreign = Checkpoint::decode(br#"{"version": "card 4111"}"#).unwrap_err();
        assert_eq!(foreign.code, Code::UnreadableCheckpoint);
        assert!(!foreign.to_string().contains("4111"));
    }

    #[test]
    fn a_commit_at_the_checkpoint_is_covered_only_up_to_the_cursor() {
        let mut checkpoint = crate::testing::checkpoint(100);
        let at = |commit, change, index| Position {
            generation: 1,
            commit_lsn: Lsn(commit),
            change_lsn: Lsn(change),
            index,
        };
        assert!(checkpoint.covers(at(99, 90, 5)));
        assert!(!checkpoint.covers(at(100, 1, 0)));
        checkpoint.cursor = Some(Cursor { change_lsn: Lsn(50), index: 2 });
        assert!(checkpoint.covers(at(100, 50, 2)));
        assert!(!checkpoint.covers(at(100, 50, 3)));
        assert!(!checkpoint.covers(at(101, 10, 0)));
    }
}
