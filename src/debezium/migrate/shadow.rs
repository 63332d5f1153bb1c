//! Builds Outfall's records beside a running Debezium, and compares the two. It publishes and registers nothing.
//!
//! The end offsets of the topics are read before the temporary slot is created, so Debezium publishes every event
//! of that slot after them. Records of earlier commits may arrive too, and are ignored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use tokio_util::sync::CancellationToken;

use super::comparison::{Comparison, Report};
use super::fingerprint::Fingerprinter;
use super::migration::Migration;
use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range, Scan};
use crate::ops::inspection::{Database, Inspection};
use crate::ops::slot_backlog::SlotBacklog;
use crate::pipeline::topics::event_topics;
use crate::support::progress::Progress;

/// The most entries of one side that may wait for the other side. At this limit, the faster side is not read.
const MAX_UNMATCHED: usize = 200_000;
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);
const POLL_TIMEOUT: Duration = Duration::from_millis(20);

/// When to stop reading the slot, and how long to wait for Debezium afterwards.
pub struct Limits {
    pub duration: Duration,
    pub events: u64,
    pub final_wait: Duration,
}

/// Where to start reading a topic.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Beginning,
    End,
}

/// Debezium's topics.
struct Topics<'a> {
    migration: &'a Migration,
    connector: &'a Connector,
    metadata_client: Consumer,
    scan: Scan,
}

pub async fn shadow(
    migration: &Migration,
    connector: &Arc<Connector>,
    limits: &Limits,
    stop: &CancellationToken,
) -> Result<Report, Fault> {
    if !connector.has_tables() && connector.messages.is_empty() {
        connector.require_outbox("migrate shadow")?;
    }
    if let Some(schemas) = &connector.derived_schemas {
        schemas.begin_shadowing(limits.final_wait);
    }
    let mut fingerprinter = Fingerprinter::new(connector)?;
    let inspection = Inspection::open(connector).await?;
    let session = &inspection.session;
    let catalog = inspection.validated_catalog().await?;
    let mut comparison = Comparison::default();
    let mut topics = Topics::connect(migration, connector).await?;
    topics.discover(Start::End, &mut comparison).await?;
    let (backlog, checkpoint) =
        SlotBacklog::from_now(Database { connector, session, catalog: &catalog }).await?;
    let mut reader = backlog.start(connector, &catalog, &checkpoint).await?;
    tracing::info!("comparing the events that are committed from now on");

    let began = Instant::now();
    let mut discovered_at = began;
    let mut progress = Progress::new("compared", "event");
    let mut events = 0;
    let mut stopped_at: Option<Instant> = None;
    while stopped_at.is_none_or(|at| comparison.unmatched_events() > 0 && at.elapsed() < limits.final_wait) {
        let reads_slot = stopped_at.is_none();
        let mut is_busy = false;
        if reads_slot && comparison.unmatched_events() < MAX_UNMATCHED {
            let batch = reader.next_within(session, POLL_TIMEOUT).await?;
            is_busy = !batch.is_empty();
            for event in batch.events() {
                comparison.add_event(event, fingerprinter.of_event(event)?);
                events += 1;
            }
            for row in reader.take_bad_rows() {
                comparison.add_bad_row(row.id.as_deref().unwrap_or_default());
            }
            reader.confirm();
        }
        while comparison.unmatched_records() < MAX_UNMATCHED
            && let Some(record) =
                topics.scan.poll(if is_busy { Duration::ZERO } else { POLL_TIMEOUT }).await?
        {
            is_busy = true;
            if let Some(fingerprint) = fingerprinter.of_record(&record)? {
                comparison.add_record(&record, fingerprint, reads_slot);
            }
        }
        if comparison.unmatched_records() >= MAX_UNMATCHED && !is_busy {
            comparison.drop_unmatched_records();
        }
        if discovered_at.elapsed() >= DISCOVERY_INTERVAL {
            topics.discover(Start::Beginning, &mut comparison).await?;
            discovered_at = Instant::now();
        }
        progress.set(comparison.compared());
        if stop.is_cancelled() || events >= limits.events || began.elapsed() >= limits.duration {
            stopped_at.get_or_insert_with(Instant::now);
        }
    }
    let report = comparison.finish();
    if report.compared == 0 && report.differences.is_empty() {
        let cause = "no event was committed meanwhile, so nothing was compared";
        return Err(Fault::new(Code::Connect, cause, "Run it while the application writes, or for longer."));
    }
    Ok(report)
}

impl<'a> Topics<'a> {
    async fn connect(migration: &'a Migration, connector: &'a Connector) -> Result<Topics<'a>, Fault> {
        let metadata_client = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
        let scan = Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(Vec::new()).await?;
        Ok(Topics { migration, connector, metadata_client, scan })
    }

    /// Starts to follow each topic that is not followed yet, and gives `comparison` its partition count.
    async fn discover(&mut self, start: Start, comparison: &mut Comparison) -> Result<(), Fault> {
        let mut topics = self.migration.connect.topics().await;
        let matching = event_topics(self.connector, &self.metadata_client, &[]).await?;
        topics.extend(matching.into_iter().map(|(topic, _)| topic));
        for topic in topics {
            // Heartbeats depend on the clock, and Debezium also marks the transactions that have no event.
            let is_side_topic = self.connector.side_topics().any(|side_topic| side_topic.matches(&topic));
            if is_side_topic || comparison.partition_counts.contains_key(&topic) {
                continue;
            }
            let ranges = self.metadata_client.ranges(&topic).await?;
            if ranges.is_empty() {
                continue;
            }
            let follow = |range: &Range| Range {
                start: if start == Start::Beginning { range.start } else { range.end },
                end: i64::MAX,
                ..range.clone()
            };
            self.scan.add(ranges.iter().map(follow).collect()).await?;
            comparison.partition_counts.insert(topic, ranges.len() as i32);
        }
        Ok(())
    }
}
