//! The description of one ordinary table, which the checkpoint stores. It holds names. Its only values from rows
//! are the unprotected keys in [`TableDescription::rereads`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::definition::{TableDefinition, is_default};
use super::rereads::Rereads;
use crate::event::{Lsn, TableName};

/// The most readings that are kept during a backlog. Fewer readings only leave more changes in doubt.
const MAX_READINGS: usize = 8;
/// The reason of [`Staleness::of_unproven_keys`]. Checkpoints store this text.
const UNPROVEN_KEYS: &str = "its topic has keys that the table lacks";
/// The reason of [`Staleness::of_reencoded_keys`]. Checkpoints store this text.
const REENCODED_KEYS: &str = "its topic also has some rows under an earlier schema of their key";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDescription {
    /// The table's latest name.
    pub name: TableName,
    /// The names that the table has had, and those of the tables that it has been a partition of. What the connector
    /// file withholds from any of them, it withholds from this table too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_names: Vec<TableName>,
    /// Those of `other_names` that the table has only because it may have been a partition of a table with that name.
    /// A table that takes such a name has not replaced this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assumed_names: Vec<TableName>,
    /// The readings that changes still to be published may need, oldest first. Empty only if the table was dropped
    /// before Outfall ever read it.
    pub readings: Vec<Reading>,
    /// What the connector file made of the latest reading. `None` while the file has never selected the table.
    pub settings: Option<AppliedSettings>,
    /// The columns that are withheld or masked, by number. A dropped column stays here while the file names it.
    /// The number zero has the protected names that only an earlier table of the same name had.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub protected: BTreeMap<u16, Protection>,
    /// The highest column number in the table's first reading. If `columns` does not list a column up to this number, the
    /// user has left it out on purpose. A later column is withheld only until it has a listed name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_original_column: u16,
    /// The columns whose protection was lifted. Each stays withheld in the commits below its LSN.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub withheld_until: BTreeMap<u16, Lsn>,
    /// Fields of dropped columns, which older records still have. If a new column takes such a name, those records
    /// seem to hold a value for it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub retired_fields: BTreeSet<String>,
    /// Enum labels that the stream has shown and the latest reading lacks, each with its column's number.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unconfirmed_labels: BTreeSet<(u16, String)>,
    /// Whether changes older than the first reading may have been written under a connector file that is unknown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_unknown_past: bool,
    /// When Outfall found that the table no longer exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_at: Option<Lsn>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partitions: PartitionHistory,
    /// Why folding the topic no longer gives the table, until a resync has repaired that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale: Option<Staleness>,
    /// The single rows that must be read afresh.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rereads: Option<Rereads>,
    /// Whether a staleness of rows was dismissed, so that the topic may have rows only under outdated keys.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_dismissed_rows: bool,
}

/// A table's definition, and the end of the WAL when it was first read. Every commit from that LSN on was made with
/// this definition or a later one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub read_at: Lsn,
    pub definition: Arc<TableDefinition>,
}

/// The settings that decide what a table's topic holds. They reveal that the connector file was edited.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedSettings {
    pub topic: String,
    /// The numbers of the record key's columns.
    pub key: Vec<u16>,
    /// The entries of `columns`, if it is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allowed: Option<Vec<String>>,
    /// The patterns that withhold or mask a column.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<String>,
    /// Whether a transform keeps data out of some topics only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub withholds_by_topic: bool,
    /// See [`crate::capture::TableConfig::content_digest`].
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub content_digest: String,
    /// The formats and the `[types]` modes, which decide the bytes of each key and the form of each value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub encoding: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    /// The names under which the connector file has protected the column.
    pub names: BTreeSet<String>,
    /// Whether the column is published with a mask, and not withheld.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_masked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionHistory {
    /// The OIDs of the latest partitions to be detached or dropped. Such a table inherits this one's protections.
    pub former: Vec<u32>,
    /// Whether the topic has, or may have, rows of a removed partition on purpose. A resync then sends no deletes.
    pub has_kept_rows: bool,
    /// The transaction of the latest `TRUNCATE` of the whole table that the stream has delivered.
    pub streamed_truncate_xid: Option<u32>,
    /// Set if a reading found every partition truncated at once. If the stream reaches this LSN without that `TRUNCATE`,
    /// the partitions were truncated by name, which Postgres does not send.
    pub awaits_truncate_until: Option<Lsn>,
    /// The transaction that the reading found. An earlier `TRUNCATE` does not count, because rows may have followed it.
    pub awaited_truncate_xid: Option<u32>,
}

/// How a table's topic differs from the table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staleness {
    /// A resync repairs the topic only if it begins at this LSN or later.
    pub since: Lsn,
    /// The latest cause, as a clause such as "its primary key was replaced".
    pub reason: String,
    /// The rows that must be published again.
    pub rows: StaleRows,
    /// Whether the topic may have keys that the table lacks.
    pub has_extra_keys: bool,
    /// Whether the database changed. If only the connector file was edited, a resync never starts by itself.
    pub is_from_database: bool,
    /// Whether an operator's command has asked for all of the repair. A resync then starts whatever the section says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_requested: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StaleRows {
    None,
    /// The rows of the partitions with these OIDs.
    Partitions(BTreeSet<u32>),
    All,
}

impl Staleness {
    /// Every row must be published again, because of a change in the database.
    pub fn of_rows(since: Lsn, reason: impl Into<String>) -> Staleness {
        let reason = reason.into();
        Staleness {
            since,
            reason,
            rows: StaleRows::All,
            has_extra_keys: false,
            is_from_database: true,
            is_requested: false,
        }
    }

    /// Like [`Staleness::of_rows`], and the topic may also have keys that the table lacks.
    pub fn of_rows_and_keys(since: Lsn, reason: impl Into<String>) -> Staleness {
        Staleness { has_extra_keys: true, ..Staleness::of_rows(since, reason) }
    }

    /// The table's rows are all in the topic, but so are others.
    pub fn of_keys(since: Lsn, reason: impl Into<String>) -> Staleness {
        Staleness { rows: StaleRows::None, ..Staleness::of_rows_and_keys(since, reason) }
    }

    /// A resync has left extra keys in the topic, because nothing proves who published them.
    pub fn of_unproven_keys(since: Lsn) -> Staleness {
        Staleness { is_from_database: false, ..Staleness::of_keys(since, UNPROVEN_KEYS) }
    }

    /// A resync has left keys in the topic that decode to the keys of present rows.
    pub fn of_reencoded_keys(since: Lsn) -> Staleness {
        Staleness { is_from_database: false, ..Staleness::of_keys(since, REENCODED_KEYS) }
    }

    pub fn has_only_reencoded_keys(&self) -> bool {
        self.reason == REENCODED_KEYS && !self.is_from_database && self.rows == StaleRows::None
    }

    /// Whether another resync would leave the same keys.
    pub fn has_only_unproven_keys(&self) -> bool {
        self.reason == UNPROVEN_KEYS && !self.is_from_database && self.rows == StaleRows::None
    }

    /// Returns the staleness that covers both this one and `earlier`.
    fn including(self, earlier: Staleness) -> Staleness {
        let rows = match (self.rows, earlier.rows) {
            (StaleRows::None, rows) | (rows, StaleRows::None) => rows,
            (StaleRows::Partitions(first), StaleRows::Partitions(second)) => {
                StaleRows::Partitions(&first | &second)
            }
            _ => StaleRows::All,
        };
        Staleness {
            // Several signs of one migration have the same LSN, and the first of them explains it best.
            reason: if self.since > earlier.since { self.reason } else { earlier.reason },
            since: self.since.max(earlier.since),
            rows,
            has_extra_keys: self.has_extra_keys || earlier.has_extra_keys,
            is_from_database: self.is_from_database || earlier.is_from_database,
            is_requested: self.is_requested && earlier.is_requested,
        }
    }
}

impl TableDescription {
    pub(super) fn new(name: TableName) -> TableDescription {
        TableDescription {
            name,
            other_names: Vec::new(),
            assumed_names: Vec::new(),
            readings: Vec::new(),
            settings: None,
            protected: BTreeMap::new(),
            last_original_column: 0,
            withheld_until: BTreeMap::new(),
            retired_fields: BTreeSet::new(),
            unconfirmed_labels: BTreeSet::new(),
            has_unknown_past: false,
            dropped_at: None,
            partitions: PartitionHistory::default(),
            stale: None,
            rereads: None,
            has_dismissed_rows: false,
        }
    }

    pub fn latest(&self) -> Option<&TableDefinition> {
        self.readings.last().map(|reading| &*reading.definition)
    }

    pub fn topic(&self) -> Option<&str> {
        self.settings.as_ref().map(|settings| &*settings.topic)
    }

    /// The latest name, and then [`TableDescription::other_names`].
    pub fn names(&self) -> impl Iterator<Item = &TableName> {
        std::iter::once(&self.name).chain(&self.other_names)
    }

    /// Whether a table that takes this name replaces this table.
    pub(super) fn has_had_name(&self, name: &TableName) -> bool {
        self.names().any(|known| known == name) && !self.assumed_names.contains(name)
    }

    pub(super) fn assume_name(&mut self, name: &TableName) {
        if self.names().all(|known| known != name) {
            self.other_names.push(name.clone());
            self.assumed_names.push(name.clone());
        }
    }

    pub(super) fn add_name(&mut self, name: &TableName) {
        self.assumed_names.retain(|assumed| assumed != name);
        if self.names().all(|known| known != name) {
            self.other_names.push(name.clone());
        }
    }

    pub(super) fn rename(&mut self, name: &TableName) {
        let former = std::mem::replace(&mut self.name, name.clone());
        self.other_names.retain(|other| other != name);
        self.assumed_names.retain(|assumed| assumed != name);
        self.add_name(&former);
    }

    /// Returns the last reading that is certainly older than the commit at `commit_lsn`.
    pub(super) fn reading_before(&self, commit_lsn: Lsn) -> Option<&Reading> {
        self.readings.iter().rfind(|reading| reading.read_at <= commit_lsn)
    }

    /// Finishes a reading that has just been pushed. It is kept only if it differs from the one before it, but is
    /// returned in any case.
    pub(super) fn settle_latest_reading(&mut self) -> Reading {
        self.remove_protected_defaults();
        let count = self.readings.len();
        let latest = self.readings[count - 1].clone();
        if count > 1 && self.readings[count - 2].definition == latest.definition {
            self.readings.pop();
        } else if count > MAX_READINGS {
            self.readings.remove(MAX_READINGS / 2);
        }
        latest
    }

    /// A column's default is a value that its rows can have. So a reading keeps none for a protected column, unless that
    /// is part of the record's key. It keeps none at all for a table that has left the connector.
    pub(super) fn remove_protected_defaults(&mut self) {
        for index in 0..self.readings.len() {
            self.readings[index].definition =
                self.without_protected_defaults(&self.readings[index].definition);
        }
    }

    fn without_protected_defaults(&self, definition: &Arc<TableDefinition>) -> Arc<TableDefinition> {
        let key = self.settings.as_ref().map_or(&[][..], |settings| &settings.key);
        let mut stripped = definition.clone();
        for (index, attribute) in definition.attributes.iter().enumerate() {
            let is_hidden = (self.settings.is_none() || self.protected.contains_key(&attribute.number))
                && !key.contains(&attribute.number);
            if is_hidden && attribute.column.details.default.is_some() {
                Arc::make_mut(&mut stripped).attributes[index].column.details.default = None;
            }
        }
        stripped
    }

    /// Whether the latest reading has this definition.
    pub fn is_current(&self, definition: &Arc<TableDefinition>) -> bool {
        self.latest() == Some(&self.without_protected_defaults(definition))
    }

    /// Whether the description holds anything that only the changes of a backlog need.
    pub fn has_past(&self) -> bool {
        self.readings.len() > 1 || !self.withheld_until.is_empty()
    }

    /// Forgets what only the commits below `lsn` needed.
    pub(super) fn forget_before(&mut self, lsn: Lsn) {
        if let Some(current) = self.readings.iter().rposition(|reading| reading.read_at <= lsn) {
            self.readings.drain(..current);
        }
        self.withheld_until.retain(|_, until| *until > lsn);
    }

    /// Lowers every LSN that lies above `lsn`. After a restore or a failover, such an LSN belongs to a WAL that is gone.
    pub(super) fn rewind_to(&mut self, lsn: Lsn) {
        let read_at = self.readings.iter_mut().map(|reading| &mut reading.read_at);
        let others = self.withheld_until.values_mut();
        let optional = [
            self.dropped_at.as_mut(),
            self.partitions.awaits_truncate_until.as_mut(),
            self.stale.as_mut().map(|stale| &mut stale.since),
        ];
        let wanted = self.rereads.iter_mut().flat_map(|it| &mut it.keys).map(|key| &mut key.since);
        for stored in read_at.chain(others).chain(wanted).chain(optional.into_iter().flatten()) {
            *stored = lsn.min(*stored);
        }
    }

    pub fn mark_stale(&mut self, staleness: Staleness) {
        self.stale = Some(match self.stale.take() {
            Some(earlier) => staleness.including(earlier),
            None => staleness,
        });
    }
}
