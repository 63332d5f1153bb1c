//! Pairs Outfall's events with Debezium's records by their ids, and counts how they differ. This does no I/O.
//!
//! Either side may arrive first, and then waits for the other.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use outfall_core::capture::header;
use outfall_core::event::Event;
use outfall_core::text::printable;
use serde::Serialize;

use crate::kafka::{self, Record};

const MAX_LISTED_IDS: usize = 20;
/// Debezium gives this header a new value at each start, so its value is not compared.
const RUN_HEADER: &[u8] = b"__debezium.context.runId";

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

/// A hash of each part of a record.
#[derive(PartialEq, Eq)]
struct Hashes {
    topic: u64,
    key: u64,
    value: u64,
    headers: u64,
}

struct OutfallEvent {
    hashes: Hashes,
    partition: Partitioning,
}

/// How Outfall would choose an event's partition.
enum Partitioning {
    /// The row names its partition.
    Fixed(i32),
    ByKey(Vec<u8>),
    /// The event has no key, so any partition is right.
    Any,
}

struct DebeziumRecord {
    hashes: Hashes,
    topic: String,
    partition: i32,
    offset: i64,
}

/// What waits for its counterpart, by event id.
type Unmatched<T> = HashMap<Vec<u8>, Vec<T>>;

#[derive(Default)]
pub struct Comparison {
    hasher: RandomState,
    events: Unmatched<OutfallEvent>,
    records: Unmatched<DebeziumRecord>,
    /// For each topic and partition, the offsets from the first record that had an event to the last.
    matched_offsets: HashMap<(String, i32), Range<i64>>,
    /// The partition count of each topic that is being read.
    pub partition_counts: HashMap<String, i32>,
    report: Report,
}

impl Comparison {
    pub fn compared(&self) -> u64 {
        self.report.compared
    }

    /// Returns for how many ids an event waits for Debezium's record.
    pub fn unmatched_events(&self) -> usize {
        self.events.len()
    }

    /// Returns for how many ids a record waits for Outfall's event.
    pub fn unmatched_records(&self) -> usize {
        self.records.len()
    }

    pub fn add_event(&mut self, event: Event<'_>) {
        let id = event.header(header::ID).unwrap_or_default();
        let partition = match (event.partition(), event.key()) {
            (Some(partition), _) => Partitioning::Fixed(partition),
            (None, Some(key)) => Partitioning::ByKey(key.into()),
            (None, None) => Partitioning::Any,
        };
        let hashes = self.hash(event.topic(), event.key(), event.value(), event.headers());
        let event = OutfallEvent { hashes, partition };
        match take(&mut self.records, id, |record| record.hashes == event.hashes) {
            Some(record) => self.compare(id, &event, record),
            None => self.events.entry(id.into()).or_default().push(event),
        }
    }

    pub fn add_bad_row(&mut self, id: &[u8]) {
        self.add_difference("outfall cannot publish it", id);
    }

    /// Adds one of Debezium's records. If its event has not arrived, it is kept only if `expects_more_events`.
    pub fn add_record(&mut self, record: &Record, expects_more_events: bool) {
        let Some(id) = record.header(header::ID) else { return };
        let headers = record.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        let record = DebeziumRecord {
            hashes: self.hash(
                record.topic.as_bytes(),
                record.key.as_deref(),
                record.value.as_deref(),
                headers,
            ),
            topic: record.topic.clone(),
            partition: record.partition,
            offset: record.offset,
        };
        match take(&mut self.events, id, |event| event.hashes == record.hashes) {
            Some(event) => self.compare(id, &event, record),
            None if expects_more_events => self.records.entry(id.into()).or_default().push(record),
            None => {}
        }
    }

    /// Stops waiting for the events of the unmatched records. A record that lies between two matched ones counts
    /// as a difference. Any other may be from before or after the compared commits.
    pub fn drop_unmatched_records(&mut self) {
        for (id, records) in std::mem::take(&mut self.records) {
            let is_between_matches = |record: &DebeziumRecord| {
                let matched = self.matched_offsets.get(&(record.topic.clone(), record.partition));
                matched.is_some_and(|offsets| offsets.contains(&record.offset))
            };
            if records.iter().any(is_between_matches) {
                self.add_difference("outfall would not publish it", &id);
            }
        }
    }

    pub fn finish(mut self) -> Report {
        for id in std::mem::take(&mut self.events).into_keys() {
            self.add_difference("debezium has not published it", &id);
        }
        self.drop_unmatched_records();
        self.report
    }

    fn hash<'a>(
        &self,
        topic: &[u8],
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Hashes {
        let headers =
            Vec::from_iter(headers.map(|(name, value)| (name, value.filter(|_| name != RUN_HEADER))));
        Hashes {
            topic: self.hasher.hash_one(topic),
            key: self.hasher.hash_one(key),
            value: self.hasher.hash_one(value),
            headers: self.hasher.hash_one(headers),
        }
    }

    fn compare(&mut self, id: &[u8], event: &OutfallEvent, record: DebeziumRecord) {
        let partition = match &event.partition {
            Partitioning::Fixed(partition) => *partition,
            Partitioning::ByKey(key) => {
                kafka::partition(key, self.partition_counts.get(&record.topic).copied().unwrap_or(1))
            }
            Partitioning::Any => record.partition,
        };
        let mut is_equal = true;
        for (part, differs) in [
            ("topic", event.hashes.topic != record.hashes.topic),
            ("key", event.hashes.key != record.hashes.key),
            ("partition", partition != record.partition),
            ("value", event.hashes.value != record.hashes.value),
            ("headers", event.hashes.headers != record.hashes.headers),
        ] {
            if differs {
                self.add_difference(part, id);
                is_equal = false;
            }
        }
        self.report.compared += 1;
        self.report.equal += u64::from(is_equal);
        let offset = record.offset;
        let matched = self.matched_offsets.entry((record.topic, record.partition)).or_insert(offset..offset);
        matched.start = matched.start.min(offset);
        matched.end = matched.end.max(offset);
    }

    fn add_difference(&mut self, difference: &'static str, id: &[u8]) {
        let finding = self.report.differences.entry(difference).or_default();
        finding.count += 1;
        if finding.ids.len() < MAX_LISTED_IDS {
            finding.ids.push(printable(id));
        }
    }
}

/// Removes and returns one entry with this id. It prefers one that `is_equal`, and otherwise takes the oldest.
fn take<T>(unmatched: &mut Unmatched<T>, id: &[u8], is_equal: impl Fn(&T) -> bool) -> Option<T> {
    let entries = unmatched.get_mut(id)?;
    let entry = entries.remove(entries.iter().position(is_equal).unwrap_or(0));
    if entries.is_empty() {
        unmatched.remove(id);
    }
    Some(entry)
}
