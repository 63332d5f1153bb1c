//! Queues one record. This is the hot path: it runs for every event, and normally waits for nothing.

use std::time::{Duration, Instant};

use outfall_core::event::Event;
use outfall_core::text::{format_bytes, quoted};
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::blame::NOT_AN_EVENT;
use super::failure::{Failure, PUBLISHING, write_denied};
use super::partitioner::partition;
use super::state::{CachedLimits, Producer};
use super::topic_rules::Rule;
use crate::kafka::ffi::{CallError, Outgoing};
use crate::kafka::settings::Delivery;
use crate::kafka::topic_limits::{TooOld, TopicLimits, judge_age, now_ms};

/// How long a topic's config is trusted before it is read again.
const LIMITS_LIFETIME: Duration = Duration::from_secs(30);

impl Producer {
    /// Queues the event, whose topic must be open. Returns the event's partition, and the number of
    /// partitions in use.
    pub async fn send(&mut self, event: Event<'_>) -> Result<(i32, i32), Failure> {
        if let Some(timestamp_ms) = event.timestamp_ms() {
            self.check_age(event, timestamp_ms).await?;
        }
        let topic = &self.topics[event.topic()];
        let count = topic.partitions.len() as i32;
        let partition = choose_partition(event, count)?;
        let mut record = Outgoing {
            topic: topic.handle,
            partition,
            key: event.key(),
            value: event.value(),
            timestamp_ms: event.timestamp_ms().unwrap_or(0),
            tag: NOT_AN_EVENT,
        };
        self.make_room(event.topic(), partition, event.size_bytes(), record.timestamp_ms).await?;
        // A flush invalidates all tags, so the tag is taken after each possible flush.
        record.tag = self.unacknowledged.add(event);
        let mut outcome = self.client.produce(&record, event.headers());
        if matches!(outcome, Err(CallError { code: Kafka::QueueFull, .. })) {
            self.flush().await?;
            record.tag = self.unacknowledged.add(event);
            outcome = self.client.produce(&record, event.headers());
        }
        match outcome {
            Ok(()) => Ok((partition, count)),
            // The queue is empty after the flush, so it is full only if this one record does not fit.
            Err(CallError { code: Kafka::MessageSizeTooLarge | Kafka::QueueFull, .. }) => {
                Err(too_large_for_client(event))
            }
            Err(CallError { code: Kafka::TopicAuthorizationFailed, .. }) => {
                Err(write_denied(&String::from_utf8_lossy(event.topic()))
                    .at_position(event.position())
                    .into())
            }
            Err(error) => Err(self.explain(PUBLISHING, error).await),
        }
    }

    /// Queues one of Outfall's own records, such as a checkpoint, for the first partition of an open topic.
    pub(in crate::kafka) async fn send_entry(
        &mut self,
        topic: &str,
        key: &str,
        value: Option<&[u8]>,
    ) -> Result<(), Failure> {
        let record = Outgoing {
            topic: self.topics[topic.as_bytes()].handle,
            partition: 0,
            key: Some(key.as_bytes()),
            value,
            timestamp_ms: 0,
            tag: NOT_AN_EVENT,
        };
        let bytes = key.len() + value.map_or(0, <[u8]>::len);
        self.make_room(topic.as_bytes(), record.partition, bytes, record.timestamp_ms).await?;
        let mut outcome = self.client.produce(&record, std::iter::empty());
        if matches!(outcome, Err(CallError { code: Kafka::QueueFull, .. })) {
            self.flush().await?;
            outcome = self.client.produce(&record, std::iter::empty());
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(CallError { code: Kafka::TopicAuthorizationFailed, .. }) => Err(write_denied(topic).into()),
            Err(error) => Err(self.explain("save the checkpoint", error).await),
        }
    }

    /// Fails if the event's topic would refuse a record with this timestamp, or delete it before it is read.
    async fn check_age(&mut self, event: Event<'_>, timestamp_ms: i64) -> Result<(), Failure> {
        let Some(open) = self.topics.get_mut(event.topic()) else { return Ok(()) };
        let topic_name = || String::from_utf8_lossy(event.topic());
        let limits = match open.cached_limits {
            Some(cached) if cached.read_at.elapsed() < LIMITS_LIFETIME => cached.limits,
            _ => {
                let read_at = Instant::now();
                let limits = TopicLimits::read(&self.client, &topic_name()).await?;
                open.cached_limits = Some(CachedLimits { read_at, limits });
                limits
            }
        };
        let age_ms = now_ms().saturating_sub(timestamp_ms);
        let age_at_commit_ms = if event.position().is_backfill() {
            None
        } else {
            Some(event.commit_time_ms().saturating_sub(timestamp_ms))
        };
        match judge_age(limits, age_ms, age_at_commit_ms) {
            None => Ok(()),
            Some(TooOld::AtCommit { max_age_ms }) => {
                Err(Failure::breaks_rule(event, Rule::TooOld { max_age_ms }))
            }
            Some(too_old) => {
                Err(too_old.fault(&topic_name(), age_ms).offer_dead_letter(event.position()).into())
            }
        }
    }

    /// Prepares for one more record: flushes if the record may not join those already queued, begins a
    /// transaction if one is needed, and counts the record as queued.
    async fn make_room(
        &mut self,
        topic: &[u8],
        partition: i32,
        bytes: usize,
        timestamp_ms: i64,
    ) -> Result<(), Failure> {
        let mut now = Instant::now();
        let queue = &self.topics[topic].partitions[partition as usize];
        if queue.is_unused() {
            self.window.add_partition();
        }
        if self.window.is_full() || queue.needs_flush(now, self.flush_number, bytes, &self.request_limits) {
            self.flush().await?;
            now = self.flushed_at;
        }
        if self.settings.delivery == Delivery::ExactlyOnce && !self.in_transaction {
            if let Err(error) = self.client.begin_transaction() {
                return Err(self.explain("begin a Kafka transaction", error).await);
            }
            self.in_transaction = true;
        }
        let age = self.age_at_broker(timestamp_ms);
        if let Some(open) = self.topics.get_mut(topic) {
            open.partitions[partition as usize].add(now, self.flush_number, bytes, age);
        }
        self.window.queue(now, bytes);
        Ok(())
    }

    /// How old a write will seem to the broker when it decides whether to forget this producer. The broker
    /// goes by the time of the commit marker, or without transactions by the record's own timestamp.
    fn age_at_broker(&self, timestamp_ms: i64) -> Duration {
        if self.in_transaction || timestamp_ms == 0 {
            return Duration::ZERO;
        }
        Duration::from_millis(now_ms().saturating_sub(timestamp_ms).max(0) as u64)
    }
}

/// Picks one of the first `count` partitions. Fails if the event itself names another.
fn choose_partition(event: Event<'_>, count: i32) -> Result<i32, Failure> {
    match (event.partition(), event.key()) {
        (Some(chosen), _) if chosen >= count => {
            let why = format!(
                "it names partition {chosen} of the topic {}, of which {count} are in use",
                quoted(event.topic())
            );
            Err(Failure::refused(
                event,
                why,
                "Add partitions to the topic, and run `outfall repartition <file> --topic TOPIC`.",
            ))
        }
        (Some(chosen), _) => Ok(chosen),
        (None, Some(key)) => Ok(partition(key, count)),
        // Hashing the position spreads keyless events evenly, and sends a duplicate to the same partition.
        (None, None) => Ok(partition(&event.position().to_text(), count)),
    }
}

fn too_large_for_client(event: Event<'_>) -> Failure {
    let why =
        format!("at {} it is larger than the Kafka client accepts", format_bytes(event.size_bytes() as u64));
    let fix = "Raise \"message.max.bytes\" (and \"queue.buffering.max.kbytes\", if it is lower) in [kafka.properties], and the topic's max.message.bytes.";
    Failure::refused(event, why, fix)
}
