//! Ordinary tables, and events without a table.

mod folding;
mod messages;
mod records;
mod routing;
mod setup;
mod snapshots;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::rig::*;

const UNAVAILABLE: &str = "__debezium_unavailable_value";
const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, state text, note text); ALTER TABLE orders ALTER note SET STORAGE EXTERNAL";

/// A connector of these sections alone.
fn capturing(sql: &str, sections: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(sql);
    (rig.file.table, rig.file.tail) = (String::new(), sections.into());
    rig
}

fn json(bytes: &Option<Vec<u8>>) -> Value {
    bytes.as_ref().map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap())
}

/// The table's records by position, which must also be their order within each partition.
fn changes(rig: &Rig, table: &str) -> Vec<Record> {
    let mut records = rig.kafka.records(&rig.topic(&format!("public.{table}")));
    assert!(
        records.windows(2).all(|two| two[0].partition != two[1].partition
            || two[0].header("position") < two[1].header("position"))
    );
    records.sort_by_cached_key(|record| record.header("position"));
    records
}

/// Each as its operation and its key's values, with `-` for a tombstone.
fn outline(rig: &Rig, table: &str) -> Vec<String> {
    let line = |record: &Record| {
        let key = json(&record.key)
            .as_object()
            .map_or(String::new(), |key| key.values().map(Value::to_string).collect());
        format!("{}{key}", json(&record.value)["op"].as_str().unwrap_or("-"))
    };
    changes(rig, table).iter().map(line).collect()
}

/// What a consumer makes of the topic is the table. Returns the envelopes.
#[track_caller]
fn assert_folds_to_table(rig: &Rig, table: &str) -> Vec<Value> {
    let (mut rows, mut envelopes) = (BTreeMap::<Vec<u8>, Value>::new(), Vec::new());
    for record in changes(rig, table) {
        let envelope = json(&record.value);
        let key = record.key.clone().unwrap_or_else(|| record.header("position").unwrap().into());
        match (envelope["op"].as_str(), envelope["after"].as_object()) {
            (Some("t"), _) => rows.clear(),
            (_, None) => drop(rows.remove(&key)),
            (_, Some(after)) => {
                let row = rows.entry(key).or_default();
                after
                    .iter()
                    .filter(|(_, value)| *value != UNAVAILABLE)
                    .for_each(|(name, value)| row[name] = value.clone());
            }
        }
        envelopes.push(envelope);
    }
    let columns = rig.pg.column(&format!("SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"));
    let lines = |rows: Vec<Value>| {
        let mut lines = Vec::from_iter(
            rows.iter().map(|row| String::from_iter(columns.iter().map(|name| format!("{} ", row[name])))),
        );
        lines.sort();
        lines
    };
    let stored = rig.pg.column(&format!("SELECT to_jsonb(t) FROM {table} t"));
    let (folded, stored) = (
        lines(rows.into_values().collect()),
        lines(stored.iter().map(|row| serde_json::from_str(row).unwrap()).collect()),
    );
    assert_eq!(folded.iter().zip(&stored).find(|(folded, stored)| folded != stored), None, "{table}");
    assert_eq!(folded.len(), stored.len(), "{table}");
    envelopes
}
