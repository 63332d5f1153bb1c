//! Looks for events at the ends of their topics.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use outfall_core::capture::header;
use outfall_core::checkpoint::Transaction;
use outfall_core::event::Event;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range};
use crate::pipeline::Catalog;

const FIRST_WINDOW: i64 = 10_000;
/// Between the database's clock and that of whoever stamped the records.
const CLOCK_MARGIN_MS: i64 = 5 * 60 * 1000;
/// A producer that was told to stop may still be sending. It is taken as done after this long without a find.
const QUIET: Duration = Duration::from_secs(2);
/// Another producer's open transaction holds a reader up until it times out, by default after a minute.
const PATIENCE: Duration = Duration::from_secs(75);

pub struct Search<'a> {
    connector: &'a Connector,
    hashers: [RandomState; 2],
    /// Otherwise the value counts too, though Debezium's may differ, which then costs a repeat.
    has_unique_ids: bool,
    /// An ordinary table's record has no id, and an equal one may be an earlier change. So it is never looked for.
    events: Vec<Option<[u64; 2]>>,
    /// How often each has been found.
    finds: HashMap<[u64; 2], u32>,
    topics: BTreeSet<Vec<u8>>,
    first_commit_ms: Option<i64>,
}

impl<'a> Search<'a> {
    pub fn new(connector: &'a Connector, survey: &Catalog) -> Search<'a> {
        let has_unique_ids = matches!((&connector.outboxes[..], &survey.tables[..]), ([outbox], [table]) if table.is_keyed_by(&outbox.id));
        let (hashers, events, finds, topics) = Default::default();
        Search { connector, hashers, has_unique_ids, events, finds, topics, first_commit_ms: None }
    }

    fn digest(&self, topic: &[u8], id: Option<&[u8]>, content: [Option<&[u8]>; 2]) -> [u64; 2] {
        self.hashers
            .each_ref()
            .map(|hasher| hasher.hash_one((topic, id, (!self.has_unique_ids).then_some(content))))
    }

    pub fn add(&mut self, event: Event<'_>, transaction: &Transaction) {
        if self.connector.source(event.source_index()).outbox().is_none() {
            return self.events.push(None);
        }
        let digest = self.digest(event.topic(), event.header(header::ID), [event.key(), event.value()]);
        self.events.push(Some(digest));
        self.finds.insert(digest, 0);
        self.first_commit_ms.get_or_insert(transaction.commit_time_us / 1000);
        if !self.topics.contains(event.topic()) {
            self.topics.insert(event.topic().into());
        }
    }

    /// For each event, whether it is there.
    pub async fn run(mut self) -> Result<Vec<bool>, Fault> {
        let measurer = Consumer::connect(&self.connector.kafka, Isolation::Uncommitted).await?;
        let mut seen = self.ranges(&measurer).await?;
        self.look_back(seen.clone()).await?;
        while !self.finds.is_empty() {
            tokio::time::sleep(QUIET).await;
            let now = self.ranges(&measurer).await?;
            let start = |range: &Range| {
                seen.iter()
                    .find(|old| (&old.topic, old.partition) == (&range.topic, range.partition))
                    .map_or(range.start, |old| old.end)
            };
            let new = Vec::from_iter(now.iter().map(|range| Range { start: start(range), ..range.clone() }));
            if self.read(new).await?.values().all(|sight| sight.first_find.is_none()) {
                break;
            }
            seen = now;
        }
        let take = |digest: &Option<[u64; 2]>| {
            digest.is_some_and(|digest| {
                self.finds
                    .get_mut(&digest)
                    .is_some_and(|count| count.checked_sub(1).map(|left| *count = left).is_some())
            })
        };
        Ok(self.events.iter().map(take).collect())
    }

    async fn ranges(&self, measurer: &Consumer) -> Result<Vec<Range>, Fault> {
        let mut ranges = Vec::new();
        for topic in &self.topics {
            ranges.extend(measurer.ranges(&String::from_utf8_lossy(topic)).await?);
        }
        Ok(ranges)
    }

    /// Reads backwards in growing windows, until a window's older half has no find and is older than every event.
    async fn look_back(&mut self, mut unread: Vec<Range>) -> Result<(), Fault> {
        let mut size = FIRST_WINDOW;
        while !unread.is_empty() {
            let window = |range: &Range| Range {
                start: range.start.max(range.end.saturating_sub(size)),
                ..range.clone()
            };
            let sights = self.read(unread.iter().map(window).collect()).await?;
            unread.retain_mut(|range| {
                let is_past = sights.get(&(range.topic.clone(), range.partition)).is_some_and(|sight| {
                    sight.first_find.is_none_or(|offset| offset > range.end - size / 2)
                        && sight.first_time_ms < self.first_commit_ms.map(|ms| ms - CLOCK_MARGIN_MS)
                });
                range.end = window(range).start;
                !is_past && range.start < range.end
            });
            size = size.saturating_mul(4);
        }
        Ok(())
    }

    async fn read(&mut self, ranges: Vec<Range>) -> Result<HashMap<(String, i32), Sight>, Fault> {
        let (reader, mut sights) =
            (Consumer::connect(&self.connector.kafka, Isolation::Committed).await?, HashMap::new());
        let mut scan = reader.scan(ranges).await?;
        scan.stall_timeout = PATIENCE;
        while let Some(record) = scan.next().await? {
            let digest = self.digest(
                record.topic.as_bytes(),
                record.header(header::ID),
                [record.key.as_deref(), record.value.as_deref()],
            );
            let count = self.finds.get_mut(&digest).filter(|_| record.header(header::REPLAY_ID).is_none());
            let sight = sights
                .entry((record.topic, record.partition))
                .or_insert(Sight { first_time_ms: record.timestamp_ms, first_find: None });
            if let Some(count) = count {
                *count = count.saturating_add(1);
                sight.first_find.get_or_insert(record.offset);
            }
        }
        Ok(sights)
    }
}

/// Of one partition.
struct Sight {
    first_time_ms: Option<i64>,
    first_find: Option<i64>,
}
