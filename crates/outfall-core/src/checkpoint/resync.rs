//! What a resync publishes, when one is due, and how much of a table's staleness it repairs.
//!
//! A resync is a chunked snapshot that may be limited to some rows, and that may end by publishing a delete for each
//! key that the topic has and the table lacks. Its rows and its deletes each repair their own part of a [`Staleness`].

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::capture::{OldRows, OnMigration, TableConfig};
use crate::description::{StaleRows, Staleness, TableDescription};
use crate::event::{Lsn, Operation, TableName};

/// The part of a [`TableSnapshot`](super::TableSnapshot) that only a resync has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resync {
    /// The rows to publish, besides those that `conditions` select.
    pub rows: StaleRows,
    /// The ids of the operators' requests that this resync serves. Empty if it has started by itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<u64>,
    /// Those of `requests` that select rows by a condition. A condition may quote a protected value, so its text stays
    /// in Postgres.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<u64>,
    /// A row of the signal table has asked for this resync.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_signalled: bool,
    pub deletes: Deletes,
    /// The number of keys that have been deleted.
    pub deleted_keys: u64,
}

/// Whether a resync deletes the keys that the table lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Deletes {
    Unwanted,
    AfterRows,
    /// The rows are published, and only the deletes are left.
    Now,
}

impl Resync {
    pub fn new(rows: StaleRows, wants_deletes: bool) -> Resync {
        let deletes = match (wants_deletes, &rows) {
            (false, _) => Deletes::Unwanted,
            (true, StaleRows::None) => Deletes::Now,
            (true, _) => Deletes::AfterRows,
        };
        Resync {
            rows,
            requests: Vec::new(),
            conditions: Vec::new(),
            is_signalled: false,
            deletes,
            deleted_keys: 0,
        }
    }

    /// Returns a resync that does the work of both this one and `other`, from the beginning.
    pub fn including(self, other: Resync) -> Resync {
        let wants_deletes = self.deletes.max(other.deletes) != Deletes::Unwanted;
        Resync {
            rows: union(self.rows, other.rows),
            requests: [self.requests, other.requests].concat(),
            conditions: [self.conditions, other.conditions].concat(),
            is_signalled: self.is_signalled || other.is_signalled,
            deletes: if wants_deletes { Deletes::AfterRows } else { Deletes::Unwanted },
            deleted_keys: self.deleted_keys + other.deleted_keys,
        }
    }
}

fn union(first: StaleRows, second: StaleRows) -> StaleRows {
    match (first, second) {
        (StaleRows::None, rows) | (rows, StaleRows::None) => rows,
        (StaleRows::Partitions(first), StaleRows::Partitions(second)) => {
            StaleRows::Partitions(&first | &second)
        }
        _ => StaleRows::All,
    }
}

/// Records that `rows` have been published, as they were at `began` or later.
pub fn repair_rows(description: &mut TableDescription, rows: &StaleRows, began: Lsn) {
    // A dismissal ends any resync, so this one began after it.
    description.has_dismissed_rows &= *rows != StaleRows::All;
    if let Some(stale) = &mut description.stale
        && began >= stale.since
        && union(rows.clone(), stale.rows.clone()) == *rows
    {
        stale.rows = StaleRows::None;
    }
    description.stale.take_if(is_repaired);
}

/// Accepts the topic as it is.
pub fn dismiss_staleness(description: &mut TableDescription) {
    let stale = description.stale.take();
    description.has_dismissed_rows |=
        stale.is_some_and(|stale| stale.rows == StaleRows::All && stale.has_extra_keys);
}

/// Returns the resync that repairs `stale`. After a dismissal, the topic may have a row only under a key that a comparison
/// finds extra. So every row is then published before any delete.
pub fn resync_for(table: &TableDescription, stale: &Staleness, wants_deletes: bool) -> Resync {
    let rows = if wants_deletes && table.has_dismissed_rows { StaleRows::All } else { stale.rows.clone() };
    Resync::new(rows, wants_deletes)
}

/// Records that the topic has lost the keys that the table lacked at `began` or later.
pub fn repair_keys(description: &mut TableDescription, began: Lsn) {
    if let Some(stale) = description.stale.as_mut().filter(|stale| began >= stale.since) {
        stale.has_extra_keys = false;
    }
    description.stale.take_if(is_repaired);
}

fn is_repaired(stale: &mut Staleness) -> bool {
    stale.rows == StaleRows::None && !stale.has_extra_keys
}

/// Why a resync of a table sends no deletes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeleteRefusal {
    NotPublished,
    /// This other table has the same topic, so a key there may be one of its rows.
    SharedTopic(TableName),
    /// An update could move a row past the comparison, and nothing in the topic would show that.
    RowsMayMove,
    KeptRows,
    /// The delete of a key that has no row cannot pass through the transforms.
    Transformed,
}

impl DeleteRefusal {
    /// `tables` has the descriptions of all the connector's tables, which may include `table` itself.
    pub fn find<'a>(
        section: &TableConfig,
        table: &TableDescription,
        mut tables: impl Iterator<Item = &'a TableDescription>,
    ) -> Option<DeleteRefusal> {
        if !section.publishes(Operation::Delete) {
            return Some(DeleteRefusal::NotPublished);
        }
        if section.transforms.changes_records() {
            return Some(DeleteRefusal::Transformed);
        }
        let shares_topic = |other: &&TableDescription| {
            other.name != table.name && other.dropped_at.is_none() && other.topic() == table.topic()
        };
        if let Some(other) = tables.find(shares_topic) {
            return Some(DeleteRefusal::SharedTopic(other.name.clone()));
        }
        let record_key = table.settings.as_ref().map(|settings| &settings.key[..]);
        if !section.publishes(Operation::Update) && record_key != table.latest().map(|it| it.snapshot_key()) {
            return Some(DeleteRefusal::RowsMayMove);
        }
        table.partitions.has_kept_rows.then_some(DeleteRefusal::KeptRows)
    }
}

/// A clause that can follow "because".
impl fmt::Display for DeleteRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeleteRefusal::NotPublished => f.write_str("its section publishes no deletes"),
            DeleteRefusal::Transformed => {
                f.write_str("its section has transforms, which need the deleted row")
            }
            DeleteRefusal::SharedTopic(other) => write!(f, "it shares its topic with {other}"),
            DeleteRefusal::RowsMayMove => {
                f.write_str("its section sets its own `key`, and publishes no updates")
            }
            DeleteRefusal::KeptRows => f.write_str(
                "its topic keeps the rows of a removed partition, unless `--delete-kept-rows` gives them up",
            ),
        }
    }
}

/// Returns why no resync can publish the table's rows, as a clause that can follow "because".
pub fn resync_obstacle(table: &TableDescription) -> Option<&'static str> {
    if table.settings.as_ref().is_none_or(|settings| settings.key.is_empty()) {
        return Some("its records have no key, so each row would look like a new one");
    }
    match table.latest() {
        Some(definition) if !definition.snapshot_key().is_empty() => None,
        _ => Some("it has no primary key or unique index by which its rows could be read"),
    }
}

/// Returns why no resync starts by itself for a stale table, as a clause that can follow "because". This does not cover
/// missing permissions, which only an attempt shows.
pub fn automatic_obstacle(section: &TableConfig, table: &TableDescription) -> Option<&'static str> {
    if table.stale.as_ref().is_some_and(|stale| stale.is_requested) {
        resync_obstacle(table)
    } else if table.stale.as_ref().is_some_and(|stale| !stale.is_from_database) {
        Some("only the connector file has changed")
    } else if section.old_rows == OldRows::Leave {
        Some("its section has `backfill = false`, and a resync publishes all rows")
    } else if section.old_rows == OldRows::PublishOnly {
        Some("its section has `backfill = \"only\"`")
    } else if section.backfill_where.is_some() {
        Some("its section has `backfill_where`, and a resync publishes all rows")
    } else if section.on_migration == OnMigration::Ignore {
        Some("its section has `on_migration = \"ignore\"`")
    } else {
        resync_obstacle(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partitions(oids: &[u32]) -> StaleRows {
        StaleRows::Partitions(oids.iter().copied().collect())
    }

    fn stale_table(rows: StaleRows, has_extra_keys: bool) -> TableDescription {
        let json = r#"{"name": {"schema": "public", "name": "t"}, "readings": [], "settings": null}"#;
        let mut table: TableDescription = serde_json::from_str(json).unwrap();
        table.mark_stale(Staleness { rows, has_extra_keys, ..Staleness::of_rows(Lsn(100), "a test") });
        table
    }

    #[test]
    fn a_stored_resync_reads_and_writes_back_whole() {
        let sample = include_str!("../../../../tests/formats/resync-v1.json");
        let sample: serde_json::Value = serde_json::from_str(sample).unwrap();
        let snapshot: crate::checkpoint::TableSnapshot = serde_json::from_value(sample.clone()).unwrap();
        assert_eq!(*snapshot.scope(), partitions(&[16401]));
        assert_eq!(serde_json::json!(snapshot), sample);
    }

    #[test]
    fn rows_are_repaired_only_by_a_late_enough_read_of_all_of_them() {
        for (stale, published, began, is_repaired) in [
            (StaleRows::All, StaleRows::All, 100, true),
            (StaleRows::All, StaleRows::All, 99, false),
            (StaleRows::All, partitions(&[1]), 100, false),
            (StaleRows::All, StaleRows::None, 100, false),
            (partitions(&[1]), StaleRows::All, 100, true),
            (partitions(&[1]), partitions(&[1, 2]), 100, true),
            (partitions(&[1, 2]), partitions(&[1]), 100, false),
        ] {
            let mut table = stale_table(stale.clone(), false);
            repair_rows(&mut table, &published, Lsn(began));
            assert_eq!(table.stale.is_none(), is_repaired, "{stale:?} {published:?} {began}");
        }
    }

    #[test]
    fn extra_keys_stay_until_a_late_enough_comparison() {
        let mut table = stale_table(StaleRows::All, true);
        repair_rows(&mut table, &StaleRows::All, Lsn(100));
        repair_keys(&mut table, Lsn(99));
        assert_eq!(table.stale, Some(Staleness::of_keys(Lsn(100), "a test")));
        repair_keys(&mut table, Lsn(100));
        assert_eq!(table.stale, None);
    }
}
