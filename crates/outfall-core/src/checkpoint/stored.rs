//! The checkpoint itself: which events it covers, how two checkpoints are ordered, and its JSON encoding.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::backfill::{Backfill, TableSnapshot};
use super::exclusions::Exclusions;
use super::identity::{LatePublication, Publication, SlotIdentity, Transaction};
use super::tables::{Observation, SkippedTables, TrackedTable};
use crate::description::TableDescription;
use crate::event::{Lsn, Position};
use crate::fault::{Code, Fault};

/// How far a connector has published, and what the next start must check before it continues from there.
///
/// A checkpoint covers every commit strictly below `lsn`. If it has a `cursor`, it also covers the
/// transaction that commits at `lsn`, up to and including that cursor. The bound is strict because a commit's
/// LSN often equals the end LSN of the previous commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub version: u32,
    /// See [`Position::generation`].
    pub generation: u16,
    /// Counts the edits other than normal progress. It shows which of two checkpoints is the later one, even
    /// if an edit has lowered `lsn`.
    pub revision: u32,
    pub stage: Stage,
    pub lsn: Lsn,
    pub cursor: Option<Cursor>,
    /// The last transaction that had events. If the stream delivers this transaction again, the WAL is the
    /// one that was published.
    pub last_transaction: Option<Transaction>,
    /// The last transaction in which a change of an ordinary table, or a WAL message, produced no record. Up to this
    /// transaction, such a change is no sign of a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_silent_transaction: Option<Transaction>,
    /// The database and the slot that `lsn` refers to. The connector's sources are in `tables`.
    pub source: SlotIdentity,
    pub publication: Publication,
    pub tables: Vec<TrackedTable>,
    pub backfill: Backfill,
    /// Each topic's partition count when the connector first wrote to it. Keys are hashed over this count, so
    /// adding partitions does not move them.
    pub partitions: BTreeMap<String, i32>,
    /// How many writes to the dead-letter tables this checkpoint depends on. A database with fewer writes has
    /// lost dead letters. `None` if the connector has never been configured to keep dead letters.
    #[serde(rename = "letter_writes")]
    pub dead_letter_writes: Option<u64>,
    /// The second publication, which is for ordinary tables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table_publication: Option<LatePublication>,
    /// The unfinished table snapshots, in the order in which they are taken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<TableSnapshot>,
    /// The connector's name. It is stored because two names can produce the same slot and checkpoint topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connector: Option<String>,
    /// Kafka's id for each topic in `partitions`, if the brokers have reported one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topic_ids: BTreeMap<String, String>,
    /// The `xmin` of each publication's catalog row, by the publication's OID. It reveals that a publication
    /// was altered, even if the change has been undone.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub publication_versions: BTreeMap<u32, u32>,
    /// The tables whose rows the connector has skipped, because they are not sources.
    #[serde(rename = "passed_over", default, skip_serializing_if = "Option::is_none")]
    pub skipped_tables: Option<SkippedTables>,
    /// The ordinary tables that the connector file leaves out.
    #[serde(default, skip_serializing_if = "Exclusions::is_empty")]
    pub exclusions: Exclusions,
    /// The description of each ordinary table, by OID.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub descriptions: BTreeMap<u32, Arc<TableDescription>>,
    /// The tables whose changes from some position on are not published, although `lsn` covers them. The key is the OID.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub blocked_tables: BTreeMap<u32, BlockedFrom>,
}

impl Checkpoint {
    pub const VERSION: u32 = 3;

    /// A connector's first checkpoint, for a slot that starts at `lsn`.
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
            last_silent_transaction: None,
            source,
            publication,
            tables,
            backfill: Backfill::default(),
            partitions: BTreeMap::new(),
            dead_letter_writes: None,
            table_publication: None,
            snapshots: Vec::new(),
            connector: None,
            topic_ids: BTreeMap::new(),
            publication_versions: BTreeMap::new(),
            skipped_tables: None,
            exclusions: Exclusions::default(),
            descriptions: BTreeMap::new(),
            blocked_tables: BTreeMap::new(),
        }
    }

    /// Splits the entry of a rotated source: `outbox` was renamed to `outbox_old`, and a new `outbox` was created.
    /// Otherwise that one entry would match the old table by its OID and the new table by its name.
    pub fn follow_rotations(&mut self, tables: &[TrackedTable]) {
        for table in tables.iter().filter(|table| !table.is_ordinary) {
            let Some(index) = table.find_in(&self.tables) else { continue };
            let tracked = &mut self.tables[index];
            let renamed = tables.iter().find(|other| other.oid == tracked.oid && other.oid != table.oid);
            if let Some(renamed) = renamed {
                let mut entry = TrackedTable { oid: table.oid, ..tracked.clone() };
                // The new table's schema was in the publication before the table existed, so no row was missed.
                if table.oid > table.membership {
                    entry.membership = table.membership;
                }
                tracked.name = renamed.name.clone();
                self.tables.push(entry);
                self.revision += 1;
            }
        }
    }

    /// Records a topic's partition count and id.
    pub fn pin_topic(&mut self, TopicPin { topic, partitions, id }: TopicPin) {
        if let Some(id) = id {
            self.topic_ids.insert(topic.clone(), id);
        }
        self.partitions.insert(topic, partitions);
    }

    /// Records a fact that a run learned from the stream.
    pub fn record_observation(&mut self, observation: &Observation) {
        match *observation {
            Observation::Column { table_oid, setting, since } => {
                if let Some(table) = self.tables.iter_mut().find(|table| table.oid == table_oid) {
                    table.columns.entry(setting.into()).or_insert(since);
                }
            }
            Observation::Description { table_oid, ref description } => {
                match description {
                    Some(description) => self.descriptions.insert(table_oid, description.clone()),
                    None => self.descriptions.remove(&table_oid),
                };
                self.revision += 1;
            }
            Observation::Snapshot { table_oid, ref snapshot } => {
                let count = self.snapshots.len();
                self.snapshots.retain(|other| other.oid != table_oid);
                self.revision += u32::from(snapshot.is_some() || self.snapshots.len() < count);
                self.snapshots.extend(snapshot.as_deref().cloned());
            }
            Observation::SkippedTable { table_oid } => {
                if let Some(skipped) = &mut self.skipped_tables
                    && table_oid > skipped.known_above_oid
                {
                    skipped.oids.insert(table_oid);
                }
            }
        }
    }

    /// The number of old rows that are still to be published. For table snapshots, this is an estimate.
    pub fn old_rows_left(&self) -> u64 {
        self.backfill.remaining() + self.snapshots.iter().map(TableSnapshot::remaining).sum::<u64>()
    }

    /// The lowest commit LSN of which the checkpoint covers no event.
    pub fn first_uncovered_commit(&self) -> Lsn {
        Lsn(self.lsn.0 + u64::from(self.cursor.is_some()))
    }

    /// Whether the streamed event at `position` has been published.
    pub fn covers(&self, position: Position) -> bool {
        let cursor = Cursor { change_lsn: position.change_lsn, index: position.index };
        position.commit_lsn < self.lsn || (position.commit_lsn == self.lsn && Some(cursor) <= self.cursor)
    }

    /// Whether a snapshot is unfinished, a commit at or below `lsn` has asked for a reread that is, or truncated partitions
    /// may still lead to a resync. A blocked table does not count.
    pub fn has_rows_to_read(&self, lsn: Lsn) -> bool {
        let can_be_read = |oid: &u32| !self.blocked_tables.contains_key(oid);
        let is_waiting = |(oid, table): (&u32, &Arc<TableDescription>)| {
            can_be_read(oid) && (table.awaits_reread(lsn) || table.partitions.awaits_truncate_until.is_some())
        };
        self.snapshots.iter().any(|snapshot| can_be_read(&snapshot.oid))
            || self.descriptions.iter().any(is_waiting)
    }

    /// The highest position that the checkpoint covers.
    pub fn last_covered_position(&self) -> Position {
        let (change_lsn, index) = match self.cursor {
            _ if self.backfill.remaining() > 0 => (Lsn::ZERO, self.backfill.done),
            Some(cursor) => (cursor.change_lsn, cursor.index),
            None => (Lsn::ZERO, u64::MAX),
        };
        Position { generation: self.generation, commit_lsn: self.lsn, change_lsn, index }
    }

    /// A sort key. Of two checkpoints of one connector, the later one has the higher rank.
    pub fn rank(&self) -> impl Ord + std::fmt::Debug + use<> {
        (self.generation, self.revision, self.lsn, self.cursor, self.backfill.done)
    }

    /// Encodes the whole checkpoint as one JSON object.
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a checkpoint has only string keys")
    }

    /// Decodes a whole checkpoint. Fails on a head whose other fields are stored under keys of their own.
    pub fn decode(bytes: &[u8]) -> Result<Checkpoint, Fault> {
        #[derive(Deserialize)]
        struct Chained {
            chain: Option<serde::de::IgnoredAny>,
        }
        let checkpoint = Self::decode_head(bytes)?;
        match serde_json::from_slice(bytes) {
            Ok(Chained { chain: None }) => Ok(checkpoint),
            _ => Err(not_a_checkpoint()),
        }
    }

    pub(super) fn decode_head(bytes: &[u8]) -> Result<Checkpoint, Fault> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // serde's error is dropped because it can quote the stored text, which may be another program's data.
        let unreadable = |_| not_a_checkpoint();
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

pub(super) fn not_a_checkpoint() -> Fault {
    Fault::new(
        Code::UnreadableCheckpoint,
        "the stored checkpoint is not one that Outfall wrote",
        "Give each connector a `kafka.checkpoint_topic` that nothing else writes to.",
    )
}

/// Whether a checkpoint is ready to be streamed from. A checkpoint is saved before its slot is created, so
/// that a slot never exists without one. The stage tells the next start what to do after a crash between
/// those steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// A first start is in progress. If the slot does not exist, the next start begins again.
    Provisional,
    /// `outfall recover` is in progress. If the slot does not exist, the command must be run again.
    Recovering,
    /// The slot has been created. If it does not exist, it was lost.
    Final,
    /// The slot was handed back to Debezium, which continues from this checkpoint.
    HandedBack,
}

/// The last published event of a transaction that may be only partly published. See [`Position`] for the
/// fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor {
    pub change_lsn: Lsn,
    pub index: u64,
}

/// The position of a blocked table's first unpublished record, without the generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlockedFrom {
    pub commit_lsn: Lsn,
    #[serde(flatten)]
    pub cursor: Cursor,
}

/// What a checkpoint records about a topic when the connector first writes to it.
#[derive(Debug)]
pub struct TopicPin {
    pub topic: String,
    pub partitions: i32,
    pub id: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../../../tests/formats/checkpoint-v1.json");

    const VERSION_2: &str = include_str!("../../../../tests/formats/checkpoint-v2.json");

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
        let later = Checkpoint::decode(br#"{"version": 4}"#).unwrap_err();
        assert!(later.cause.contains("version 4"), "{later}");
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
