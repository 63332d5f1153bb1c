//! Pairs Outfall's events with Debezium's records by their ids, and counts how they differ. This does no I/O.
//!
//! Either side may arrive first, and then waits for the other. Several changes of a table can share an id, and Debezium may
//! still be publishing earlier ones. So such a change waits for an equal record, and takes another one only at the end.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use outfall_core::event::Event;
use outfall_core::text::printable;
use serde::Serialize;

use crate::kafka::{self, Record};

const MAX_LISTED_IDS: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub compared: u64,
    pub equal: u64,
    /// The key is the part that differs, such as `value`, or says why a record has no counterpart.
    pub differences: BTreeMap<&'static str, Finding>,
}

#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub count: u64,
    /// The first few ids.
    pub ids: Vec<String>,
}

/// What is compared of an event or a record.
pub struct Fingerprint {
    /// A hash that an event shares with its record.
    pub id: u64,
    /// Whether other events are unlikely to have the same id.
    pub is_unique: bool,
    /// What the report calls it.
    pub label: String,
    pub hashes: Hashes,
    /// The key starts with an id that the registry has yet to give out, so its partition is unknown.
    pub has_unknown_partition: bool,
}

/// A hash of each part of a record, and of their schemas.
#[derive(PartialEq, Eq)]
pub struct Hashes {
    pub topic: u64,
    pub key: u64,
    pub key_schema: Option<u64>,
    pub value: u64,
    pub value_schema: Option<u64>,
    pub headers: u64,
}

struct OutfallEvent {
    fingerprint: Fingerprint,
    partition: Partitioning,
}

/// How Outfall would choose an event's partition.
enum Partitioning {
    /// The row names its partition.
    Fixed(i32),
    ByKey(Vec<u8>),
    /// The event has no key whose bytes are known, so any partition is right.
    Any,
}

struct DebeziumRecord {
    fingerprint: Fingerprint,
    topic: String,
    partition: i32,
    offset: i64,
}

/// What waits for its counterpart.
struct Unmatched<T> {
    by_id: HashMap<u64, VecDeque<T>>,
    count: usize,
}

#[derive(Default)]
pub struct Comparison {
    events: Unmatched<OutfallEvent>,
    records: Unmatched<DebeziumRecord>,
    /// For each topic and partition, the offsets from the first record that surely had an event to the last.
    matched_offsets: HashMap<(String, i32), Range<i64>>,
    /// The partition count of each topic that is being read.
    pub partition_counts: HashMap<String, i32>,
    report: Report,
}

impl Comparison {
    pub fn compared(&self) -> u64 {
        self.report.compared
    }

    /// Returns how many events wait for Debezium's record.
    pub fn unmatched_events(&self) -> usize {
        self.events.count
    }

    /// Returns how many records wait for Outfall's event.
    pub fn unmatched_records(&self) -> usize {
        self.records.count
    }

    pub fn add_event(&mut self, event: Event<'_>, fingerprint: Fingerprint) {
        let partition = match (event.partition(), event.key()) {
            (Some(partition), _) => Partitioning::Fixed(partition),
            (None, Some(key)) if !fingerprint.has_unknown_partition => Partitioning::ByKey(key.into()),
            (None, _) => Partitioning::Any,
        };
        let counterpart = self.records.take(&fingerprint, |record| &record.fingerprint);
        let event = OutfallEvent { fingerprint, partition };
        match counterpart {
            Some(record) => self.compare(&event, record),
            None => self.events.add(event.fingerprint.id, event),
        }
    }

    pub fn add_bad_row(&mut self, id: &[u8]) {
        self.add_difference("outfall cannot publish it", &printable(id));
    }

    /// Adds one of Debezium's records. It is dropped if no event can be its counterpart any more.
    pub fn add_record(&mut self, record: &Record, fingerprint: Fingerprint, expects_more_events: bool) {
        let id = fingerprint.id;
        let counterpart = self.events.take(&fingerprint, |event| &event.fingerprint);
        let record = DebeziumRecord {
            fingerprint,
            topic: record.topic.clone(),
            partition: record.partition,
            offset: record.offset,
        };
        match counterpart {
            Some(event) => self.compare(&event, record),
            None if expects_more_events || self.events.by_id.contains_key(&id) => {
                self.records.add(id, record)
            }
            None => {}
        }
    }

    /// Stops waiting for the events of the unmatched records. Each takes an event with its id, if one is left. Otherwise a
    /// record that lies between two matched ones counts as a difference. Any other may be from before or after the
    /// compared commits.
    pub fn drop_unmatched_records(&mut self) {
        for record in std::mem::take(&mut self.records).by_id.into_values().flatten() {
            let matched = self.matched_offsets.get(&(record.topic.clone(), record.partition));
            if let Some(event) = self.events.remove(record.fingerprint.id, 0) {
                self.compare(&event, record);
            } else if matched.is_some_and(|offsets| offsets.contains(&record.offset)) {
                self.add_difference("outfall would not publish it", &record.fingerprint.label);
            }
        }
    }

    pub fn finish(mut self) -> Report {
        self.drop_unmatched_records();
        for event in std::mem::take(&mut self.events).by_id.into_values().flatten() {
            self.add_difference("debezium has not published it", &event.fingerprint.label);
        }
        self.report
    }

    fn compare(&mut self, event: &OutfallEvent, record: DebeziumRecord) {
        let partition = match &event.partition {
            Partitioning::Fixed(partition) => *partition,
            Partitioning::ByKey(key) => {
                kafka::partition(key, self.partition_counts.get(&record.topic).copied().unwrap_or(1))
            }
            Partitioning::Any => record.partition,
        };
        let ours = &event.fingerprint.hashes;
        let theirs = &record.fingerprint.hashes;
        let mut is_equal = true;
        for (part, differs) in [
            ("topic", ours.topic != theirs.topic),
            ("key", ours.key != theirs.key),
            ("key schema", ours.key_schema != theirs.key_schema),
            ("partition", partition != record.partition),
            ("value", ours.value != theirs.value),
            ("value schema", ours.value_schema != theirs.value_schema),
            ("headers", ours.headers != theirs.headers),
        ] {
            if differs {
                self.add_difference(part, &record.fingerprint.label);
                is_equal = false;
            }
        }
        self.report.compared += 1;
        self.report.equal += u64::from(is_equal);
        if record.fingerprint.is_unique {
            let offset = record.offset;
            let matched =
                self.matched_offsets.entry((record.topic, record.partition)).or_insert(offset..offset);
            matched.start = matched.start.min(offset);
            matched.end = matched.end.max(offset);
        }
    }

    fn add_difference(&mut self, difference: &'static str, label: &str) {
        let finding = self.report.differences.entry(difference).or_default();
        finding.count += 1;
        if finding.ids.len() < MAX_LISTED_IDS {
            finding.ids.push(label.to_owned());
        }
    }
}

impl<T> Default for Unmatched<T> {
    fn default() -> Self {
        Unmatched { by_id: HashMap::new(), count: 0 }
    }
}

impl<T> Unmatched<T> {
    fn add(&mut self, id: u64, entry: T) {
        self.by_id.entry(id).or_default().push_back(entry);
        self.count += 1;
    }

    /// Removes and returns the counterpart of `wanted`. It prefers an equal one. For a unique id, the oldest will do.
    fn take(&mut self, wanted: &Fingerprint, fingerprint: impl Fn(&T) -> &Fingerprint) -> Option<T> {
        let entries = self.by_id.get(&wanted.id)?;
        let equal = entries.iter().position(|entry| fingerprint(entry).hashes == wanted.hashes);
        self.remove(wanted.id, equal.or(wanted.is_unique.then_some(0))?)
    }

    fn remove(&mut self, id: u64, index: usize) -> Option<T> {
        let entries = self.by_id.get_mut(&id)?;
        let entry = entries.remove(index)?;
        if entries.is_empty() {
            self.by_id.remove(&id);
        }
        self.count -= 1;
        Some(entry)
    }
}
