//! Makes Outfall's records beside a running Debezium, publishes none, and compares the two.
//!
//! The topics' ends are taken before the temporary slot is made, so every event of that slot is
//! published after them. Records of earlier commits may come too, and are passed over.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::capture::header;
use outfall_core::event::{Batch, Event};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::Migration;
use crate::config::Connector;
use crate::kafka::{self, Consumer, Isolation, Range, Record, Scan};
use crate::ops::pending::SlotBacklog;
use crate::pipeline::Catalog;
use crate::pipeline::topics::event_topics;
use crate::postgres::Session;

const MAX_WAITING: usize = 200_000;
const MAX_IDS: usize = 20;
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);
const PARTS: [&str; 5] = ["topic", "key", "partition", "value", "headers"];
/// It is new at each start.
const RUN_HEADER: &[u8] = b"__debezium.context.runId";

pub struct Limits {
    pub duration: Duration,
    pub events: u64,
    /// How long Debezium may then take for the last of them.
    pub patience: Duration,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub compared: u64,
    pub equal: u64,
    /// By the part that differs, or by what else is wrong.
    pub differences: BTreeMap<&'static str, Finding>,
}

#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub count: u64,
    /// The first few.
    pub ids: Vec<String>,
}

struct Side {
    /// A hash of each of [`PARTS`]. Outfall's partition is worked out from Debezium's topic.
    parts: [u64; 5],
    topic: String,
    partition: Result<i32, Option<Vec<u8>>>,
    offset: i64,
}

#[derive(Default)]
struct Comparison {
    hasher: RandomState,
    ours: HashMap<Vec<u8>, Vec<Side>>,
    theirs: HashMap<Vec<u8>, Vec<Side>>,
    /// For each partition, the first and the last offset that has found its event.
    matched: HashMap<(String, i32), (i64, i64)>,
    partition_counts: HashMap<String, i32>,
    report: Report,
}

pub async fn shadow(
    migration: &Migration,
    connector: &Arc<Connector>,
    limits: &Limits,
    stop: &CancellationToken,
) -> Result<Report, Fault> {
    connector.require_outbox("migrate shadow").map_err(|fault| Fault {
        fix: "It matches records by their event ids, which a table's changes lack.".into(),
        ..fault
    })?;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let (survey, mut comparison) = (Catalog::validated(&session, connector).await?, Comparison::default());
    let measurer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    let mut scan = Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(Vec::new()).await?;
    comparison.discover(migration, connector, &measurer, &mut scan, false).await?;
    let (pending, checkpoint) = SlotBacklog::from_now(connector, &session, &survey).await?;
    let mut reading = pending.start(connector, &survey, &checkpoint).await?;
    reading.leave_tables_out();
    tracing::info!("comparing the events that are committed from now on");
    let ([began, mut discovered_at, mut logged_at], mut events, mut ended_at) =
        ([Instant::now(); 3], 0, None::<Instant>);
    while ended_at.is_none_or(|at| !comparison.ours.is_empty() && at.elapsed() < limits.patience) {
        let mut is_busy = false;
        if ended_at.is_none() && comparison.ours.len() < MAX_WAITING {
            let batch = reading.next_within(&session, POLL).await?;
            is_busy = !batch.is_empty();
            events += comparison.take_batch(&batch);
            reading.take_bad_rows().iter().for_each(|row| {
                comparison.note("outfall cannot publish it", row.id.as_deref().unwrap_or_default())
            });
            reading.confirm();
        }
        while comparison.theirs.len() < MAX_WAITING
            && let Some(record) = scan.poll(if is_busy { Duration::ZERO } else { POLL }).await?
        {
            is_busy = true;
            comparison.take_record(record, ended_at.is_none());
        }
        if comparison.theirs.len() >= MAX_WAITING && !is_busy {
            comparison.flush_passed();
        }
        if discovered_at.elapsed() >= DISCOVERY_INTERVAL {
            comparison.discover(migration, connector, &measurer, &mut scan, true).await?;
            discovered_at = Instant::now();
        }
        if logged_at.elapsed() >= PROGRESS_INTERVAL {
            tracing::info!("compared {} so far", counted(comparison.report.compared, "event"));
            logged_at = Instant::now();
        }
        if stop.is_cancelled() || events >= limits.events || began.elapsed() >= limits.duration {
            ended_at.get_or_insert_with(Instant::now);
        }
    }
    std::mem::take(&mut comparison.ours)
        .into_keys()
        .for_each(|id| comparison.note("debezium has not published it", &id));
    comparison.flush_passed();
    if comparison.report.compared == 0 && comparison.report.differences.is_empty() {
        return Err(Fault::new(
            Code::Connect,
            "no event was committed meanwhile, so nothing was compared",
            "Run it while the application writes, or for longer.",
        ));
    }
    Ok(comparison.report)
}

impl Comparison {
    /// Follows the topics that are not followed yet: from their starts if they `are_new`, and else from their ends.
    async fn discover(
        &mut self,
        migration: &Migration,
        connector: &Connector,
        measurer: &Consumer,
        scan: &mut Scan,
        are_new: bool,
    ) -> Result<(), Fault> {
        let mut topics = migration.connect.topics().await;
        topics.extend(event_topics(connector, measurer, &[]).await?.into_iter().map(|(topic, _)| topic));
        for topic in topics {
            if !self.partition_counts.contains_key(&topic)
                && let ranges @ [_, ..] = &measurer.ranges(&topic).await?[..]
            {
                let follow = |range: &Range| Range {
                    start: if are_new { range.start } else { range.end },
                    end: i64::MAX,
                    ..range.clone()
                };
                scan.add(ranges.iter().map(follow).collect()).await?;
                self.partition_counts.insert(topic, ranges.len() as i32);
            }
        }
        Ok(())
    }

    fn side<'a>(
        &self,
        topic: &[u8],
        content: [Option<&[u8]>; 2],
        headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
        partition: Result<i32, Option<Vec<u8>>>,
    ) -> Side {
        let headers =
            Vec::from_iter(headers.map(|(name, value)| (name, value.filter(|_| name != RUN_HEADER))));
        let [key, value] = content.map(|bytes| self.hasher.hash_one(bytes));
        let parts = [self.hasher.hash_one(topic), key, 0, value, self.hasher.hash_one(headers)];
        Side { parts, topic: String::from_utf8_lossy(topic).into_owned(), partition, offset: 0 }
    }

    /// Returns the number of its events.
    fn take_batch(&mut self, batch: &Batch) -> u64 {
        batch.events().map(|event| self.take_event(event)).count() as u64
    }

    fn take_event(&mut self, event: Event<'_>) {
        let (id, partition) = (
            event.header(header::ID).unwrap_or_default(),
            event.partition().ok_or_else(|| event.key().map(Vec::from)),
        );
        let ours = self.side(event.topic(), [event.key(), event.value()], event.headers(), partition);
        match take(&mut self.theirs, id, |theirs| theirs.parts == ours.parts) {
            Some(theirs) => self.compare(id, &ours, theirs),
            None => self.ours.entry(id.into()).or_default().push(ours),
        }
    }

    fn take_record(&mut self, record: Record, may_wait: bool) {
        let Some(id) = record.header(header::ID) else { return };
        let headers = record.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        let theirs = self.side(
            record.topic.as_bytes(),
            [record.key.as_deref(), record.value.as_deref()],
            headers,
            Ok(record.partition),
        );
        let theirs = Side { offset: record.offset, ..theirs };
        match take(&mut self.ours, id, |ours| ours.parts == theirs.parts) {
            Some(ours) => self.compare(id, &ours, theirs),
            None if may_wait => self.theirs.entry(id.into()).or_default().push(theirs),
            None => {}
        }
    }

    fn compare(&mut self, id: &[u8], ours: &Side, theirs: Side) {
        let (partition, count) = (
            theirs.partition.clone().unwrap_or_default(),
            self.partition_counts.get(&theirs.topic).copied().unwrap_or(1),
        );
        let own = ours
            .partition
            .clone()
            .unwrap_or_else(|key| key.map_or(partition, |key| kafka::partition(&key, count)));
        let differs = |at: &usize| {
            ours.parts[*at] != theirs.parts[*at] || (PARTS[*at] == "partition" && own != partition)
        };
        let parts = Vec::from_iter((0..PARTS.len()).filter(differs));
        parts.iter().for_each(|at| self.note(PARTS[*at], id));
        self.report.compared += 1;
        self.report.equal += u64::from(parts.is_empty());
        let (first, last) =
            self.matched.entry((theirs.topic, partition)).or_insert((theirs.offset, theirs.offset));
        (*first, *last) = (theirs.offset.min(*first), theirs.offset.max(*last));
    }

    /// Gives up on the records that have found no event. One that lies between two that have, has none.
    fn flush_passed(&mut self) {
        for (id, all) in std::mem::take(&mut self.theirs) {
            let is_passed = |side: &Side| {
                let matched =
                    self.matched.get(&(side.topic.clone(), side.partition.clone().unwrap_or_default()));
                matched.is_some_and(|(first, last)| (*first..*last).contains(&side.offset))
            };
            if all.iter().any(is_passed) {
                self.note("outfall would not publish it", &id);
            }
        }
    }

    fn note(&mut self, what: &'static str, id: &[u8]) {
        let finding = self.report.differences.entry(what).or_default();
        finding.count += 1;
        finding.ids.extend((finding.ids.len() < MAX_IDS).then(|| printable(id)));
    }
}

/// Of those with this id, the first that `fits`, or else the first.
fn take<T>(waiting: &mut HashMap<Vec<u8>, Vec<T>>, id: &[u8], fits: impl Fn(&T) -> bool) -> Option<T> {
    let all = waiting.get_mut(id)?;
    let found = all.remove(all.iter().position(fits).unwrap_or(0));
    if all.is_empty() {
        waiting.remove(id);
    }
    Some(found)
}
