//! Changes of ordinary tables, and events that are written as WAL messages. This file has the shared helpers.
//!
//! - `records`: the record that each kind of change produces.
//! - `values`: values that Debezium's forms would change, and very large values.
//! - `avro`: records whose schemas a registry keeps.
//! - `blocking`: tables that wait for the registry while the other sources go on.
//! - `setup`: publications, replica identity, and adding or losing a table.
//! - `selecting`: which tables a file selects, excludes and passes over.
//! - `joining`: tables that come and go while the other sources go on.
//! - `snapshots`: publishing a table's existing rows.
//! - `signals`: snapshots that a signal table or each start asks for, and those of some rows only.
//! - `transforms`: chains of transforms in a connector file.
//! - `side_topics`: heartbeats, and the records around a transaction.
//! - `keys`: rows that change their keys, and deferrable keys.
//! - `masks`: hashed, truncated and replaced columns.
//! - `filters`: row filters, and changes that produce no record.
//! - `resyncs`: repairing a table's topic, on request or after a migration.
//! - `repartitioning`: moving a table's keys to their new partitions.
//! - `dead_letters`: rows that cannot be published, and their held keys.
//! - `routing`: routing keys on changes.
//! - `messages`: events without a table.
//! - `exclusions`: protected columns, through renames and edits of the file.
//! - `backlogs`: changes that are older than a migration.
//! - `fuzzing`: random migrations, with backlogs and kills.
//! - `folding`: all changes of busy tables, through kills and schema changes.
//! - `checkpoints`: how the checkpoint of many tables is stored.
//! - `verifying`: comparing a table with its topic.

mod avro;
mod backlogs;
mod blocking;
mod checkpoints;
mod dead_letters;
mod exclusions;
mod filters;
mod folding;
mod fuzzing;
mod joining;
mod keys;
mod masks;
mod messages;
mod records;
mod repartitioning;
mod resyncs;
mod routing;
mod selecting;
mod setup;
mod side_topics;
mod signals;
mod snapshots;
mod transforms;
mod values;
mod verifying;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::rig::*;

/// The placeholder for a TOASTed value that an update did not change, and that is therefore not in the WAL.
const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// `note` is not compressed, so a value of a few kilobytes is stored out of line (TOASTed).
const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, state text, note text); ALTER TABLE orders ALTER note SET STORAGE EXTERNAL";

/// Runs `sql`, and returns a rig whose connector file has these sections in place of the usual outbox.
fn capturing(sql: &str, sections: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(sql);
    rig.file.table.clear();
    rig.file.extra_sections = sections.into();
    rig
}

/// Parses a record's key or value, which may be in the registry's wire format. A missing one becomes `null`.
fn json(bytes: &Option<Vec<u8>>) -> Value {
    match bytes.as_deref() {
        None => Value::Null,
        Some(encoded @ [0, ..]) => Registry::shared().decode(encoded),
        Some(text) => serde_json::from_slice(text).unwrap(),
    }
}

/// The keys that make a section's records Avro.
const AVRO: &str = "key_format = 'avro'\npayload_format = 'avro'";

/// The `[registry]` section for the shared registry, or for a proxy of it, at `port`.
fn registry_at(port: u16) -> String {
    format!("[registry]\nurl = '{}'", Registry::url_at(port))
}

/// Returns the table's records in the order of their positions. Asserts that each partition has them in that order.
fn changes(rig: &Rig, table: &str) -> Vec<Record> {
    let mut records = rig.kafka.records(&rig.topic(&format!("public.{table}")));
    for pair in records.windows(2) {
        if pair[0].partition == pair[1].partition {
            assert!(pair[0].header("position") < pair[1].header("position"));
        }
    }
    records.sort_by_cached_key(|record| record.header("position"));
    records
}

/// Returns each of the table's records as its operation and its key's values. For example, `u2` is an update of
/// row 2, and `-2` is that row's tombstone.
fn outline(rig: &Rig, table: &str) -> Vec<String> {
    let line = |record: &Record| {
        let key: String = match json(&record.key).as_object() {
            Some(columns) => columns.values().map(Value::to_string).collect(),
            None => String::new(),
        };
        format!("{}{key}", json(&record.value)["op"].as_str().unwrap_or("-"))
    };
    changes(rig, table).iter().map(line).collect()
}

/// Applies the table's records in order, as a consumer would, and asserts that the result equals the table.
/// Returns the records' envelopes, with `null` for a tombstone.
#[track_caller]
fn assert_folds_to_table(rig: &Rig, table: &str) -> Vec<Value> {
    let mut rows = BTreeMap::<Vec<u8>, Value>::new();
    let mut envelopes = Vec::new();
    for record in changes(rig, table) {
        let envelope = json(&record.value);
        // In a table without a key, each record is a row of its own.
        let key = record.key.clone().unwrap_or_else(|| record.header("position").unwrap().into());
        match (envelope["op"].as_str(), envelope["after"].as_object()) {
            (Some("t"), _) => rows.clear(),
            (_, None) => drop(rows.remove(&key)),
            (_, Some(after)) => {
                let row = rows.entry(key).or_default();
                for (name, value) in after {
                    if *value != UNAVAILABLE {
                        row[name] = value.clone();
                    }
                }
            }
        }
        envelopes.push(envelope);
    }

    // Only the table's current columns are compared, because older records may have columns that were dropped.
    let columns = rig.pg.column(&format!("SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"));
    let lines = |rows: Vec<Value>| {
        let line = |row: &Value| String::from_iter(columns.iter().map(|name| format!("{} ", row[name])));
        let mut lines = Vec::from_iter(rows.iter().map(line));
        lines.sort();
        lines
    };
    let stored = rig.pg.column(&format!("SELECT to_jsonb(t) FROM {table} t"));
    let folded = lines(rows.into_values().collect());
    let stored = lines(stored.iter().map(|row| serde_json::from_str(row).unwrap()).collect());
    let first_difference = folded.iter().zip(&stored).find(|(folded, stored)| folded != stored);
    assert_eq!(first_difference, None, "{table}");
    assert_eq!(folded.len(), stored.len(), "{table}");
    envelopes
}

/// The text that tests put into protected columns.
const MARKER: &str = "secret4111";

/// Asserts that [`MARKER`] is in no record of the tables' topics, and in no checkpoint.
#[track_caller]
fn assert_nothing_leaked(rig: &Rig, tables: &[&str]) {
    let topics = tables.iter().map(|table| rig.topic(&format!("public.{table}")));
    for topic in topics.chain([rig.checkpoint_topic()]) {
        for record in rig.kafka.records(&topic) {
            let headers = record.headers.into_iter().map(|(_, value)| value);
            for bytes in [record.key, record.value].into_iter().flatten().chain(headers) {
                let text = String::from_utf8_lossy(&bytes);
                assert!(!text.contains(MARKER), "{topic} has {text}");
            }
        }
    }
}

/// Returns the `after` field of each of the table's records, as JSON text.
fn new_rows(rig: &Rig, table: &str) -> Vec<String> {
    changes(rig, table).iter().map(|record| json(&record.value)["after"].to_string()).collect()
}
