//! Looks for events at the ends of their topics, to learn which of them another producer has published.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use outfall_core::capture::header;
use outfall_core::checkpoint::Transaction;
use outfall_core::event::Event;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range};
use crate::ops::SCAN_STALL_TIMEOUT;
use crate::pipeline::Catalog;

/// How many offsets of each partition are read first. Each further window is four times as large.
const FIRST_WINDOW: i64 = 10_000;
/// The allowed difference between the database's clock and the clock that stamped the records.
const CLOCK_MARGIN_MS: i64 = 5 * 60 * 1000;
/// A producer that was told to stop may still be sending. It counts as done after this long without a match.
const QUIET_PERIOD: Duration = Duration::from_secs(2);

/// Two independent hashes of an event, which make a collision very unlikely.
type Digest = [u64; 2];

pub struct Search<'a> {
    connector: &'a Connector,
    hashers: [RandomState; 2],
    /// Whether the topic and the id identify an event. Otherwise the key and the value must match too. Debezium's
    /// value may differ from Outfall's, and such an event is then published twice.
    has_unique_ids: bool,
    /// The digest of each event, in order. A change of an ordinary table has `None`, and is never looked for:
    /// its record has no id, and an equal record may be an earlier change.
    events: Vec<Option<Digest>>,
    /// How many records have been found with each digest.
    match_counts: HashMap<Digest, u32>,
    topics: BTreeSet<Vec<u8>>,
    /// The commit time of the first event that is looked for.
    first_commit_ms: Option<i64>,
}

/// What one read saw in one partition.
struct PartitionRead {
    /// The timestamp of the first record.
    first_time_ms: Option<i64>,
    /// The offset of the first record that matched an event.
    first_match: Option<i64>,
}

impl<'a> Search<'a> {
    pub fn new(connector: &'a Connector, catalog: &Catalog) -> Search<'a> {
        let has_unique_ids = match (&connector.outboxes[..], &catalog.outbox_tables[..]) {
            ([outbox], [table]) => table.is_keyed_by(&outbox.id) && connector.messages.is_empty(),
            _ => false,
        };
        Search {
            connector,
            hashers: Default::default(),
            has_unique_ids,
            events: Vec::new(),
            match_counts: HashMap::new(),
            topics: BTreeSet::new(),
            first_commit_ms: None,
        }
    }

    fn digest(&self, topic: &[u8], id: Option<&[u8]>, key_and_value: [Option<&[u8]>; 2]) -> Digest {
        let content = if self.has_unique_ids && id.is_some() { None } else { Some(key_and_value) };
        self.hashers.each_ref().map(|hasher| hasher.hash_one((topic, id, content)))
    }

    pub fn add(&mut self, event: Event<'_>, transaction: &Transaction) {
        if self.connector.source(event.source_index()).outbox().is_none() && !event.position().is_boundary() {
            return self.events.push(None);
        }
        let digest = self.digest(event.topic(), event.header(header::ID), [event.key(), event.value()]);
        self.events.push(Some(digest));
        self.match_counts.insert(digest, 0);
        self.first_commit_ms.get_or_insert(transaction.commit_time_us / 1000);
        if !self.topics.contains(event.topic()) {
            self.topics.insert(event.topic().into());
        }
    }

    /// Returns whether each event is in its topic, in the order in which they were added.
    pub async fn run(mut self) -> Result<Vec<bool>, Fault> {
        let metadata_client = Consumer::connect(&self.connector.kafka, Isolation::Uncommitted).await?;
        let mut seen = self.ranges(&metadata_client).await?;
        self.look_back(seen.clone()).await?;
        while !self.match_counts.is_empty() {
            tokio::time::sleep(QUIET_PERIOD).await;
            let now = self.ranges(&metadata_client).await?;
            let start = |range: &Range| {
                seen.iter()
                    .find(|old| (&old.topic, old.partition) == (&range.topic, range.partition))
                    .map_or(range.start, |old| old.end)
            };
            let new = Vec::from_iter(now.iter().map(|range| Range { start: start(range), ..range.clone() }));
            if self.read(new).await?.values().all(|partition| partition.first_match.is_none()) {
                break;
            }
            seen = now;
        }
        // Each record accounts for one event, so of several equal events only the first ones are found.
        let mut found = Vec::with_capacity(self.events.len());
        for digest in &self.events {
            match digest.and_then(|digest| self.match_counts.get_mut(&digest)) {
                Some(count) if *count > 0 => {
                    *count -= 1;
                    found.push(true);
                }
                _ => found.push(false),
            }
        }
        Ok(found)
    }

    async fn ranges(&self, metadata_client: &Consumer) -> Result<Vec<Range>, Fault> {
        let mut ranges = Vec::new();
        for topic in &self.topics {
            ranges.extend(metadata_client.ranges(&String::from_utf8_lossy(topic)).await?);
        }
        Ok(ranges)
    }

    /// Reads each partition backwards in growing windows. It stops when the older half of a window has no match,
    /// and the window's first record is older than every event.
    async fn look_back(&mut self, mut unread: Vec<Range>) -> Result<(), Fault> {
        let mut size = FIRST_WINDOW;
        while !unread.is_empty() {
            let window = |range: &Range| Range {
                start: range.start.max(range.end.saturating_sub(size)),
                ..range.clone()
            };
            let partitions = self.read(unread.iter().map(window).collect()).await?;
            unread.retain_mut(|range| {
                let is_past =
                    partitions.get(&(range.topic.clone(), range.partition)).is_some_and(|partition| {
                        partition.first_match.is_none_or(|offset| offset > range.end - size / 2)
                            && partition.first_time_ms < self.first_commit_ms.map(|ms| ms - CLOCK_MARGIN_MS)
                    });
                range.end = window(range).start;
                !is_past && range.start < range.end
            });
            size = size.saturating_mul(4);
        }
        Ok(())
    }

    /// Counts the matches in `ranges`, and returns what it saw in each partition that had records.
    async fn read(&mut self, ranges: Vec<Range>) -> Result<HashMap<(String, i32), PartitionRead>, Fault> {
        let mut scan =
            Consumer::connect(&self.connector.kafka, Isolation::Committed).await?.scan(ranges).await?;
        let mut partitions = HashMap::new();
        scan.stall_timeout = SCAN_STALL_TIMEOUT;
        while let Some(record) = scan.next().await? {
            let digest = self.digest(
                record.topic.as_bytes(),
                record.header(header::ID),
                [record.key.as_deref(), record.value.as_deref()],
            );
            let count =
                self.match_counts.get_mut(&digest).filter(|_| record.header(header::REPLAY_ID).is_none());
            let partition = partitions
                .entry((record.topic, record.partition))
                .or_insert(PartitionRead { first_time_ms: record.timestamp_ms, first_match: None });
            if let Some(count) = count {
                *count = count.saturating_add(1);
                partition.first_match.get_or_insert(record.offset);
            }
        }
        Ok(partitions)
    }
}
