//! Sends records, and makes them durable: by a transaction, or by waiting for every acknowledgement.
//!
//! A producer is good until its first error and no longer. Whatever is then unsure is settled by the
//! next producer's fencing, and read back from the checkpoint. Waits are cut into short slices or
//! run on another thread, so that the run can be ended during any of them.

pub mod failure;
pub mod first_request;
pub mod partitioner;
mod send_window;
pub mod topic_rules;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use failure::{Awaited, Failure, PUBLISHING, blame, denial, is_refusal, may_not_write};
use first_request::{PartitionQueue, RequestLimits};
use foldhash::HashMap;
use outfall_core::checkpoint::TopicPin;
use outfall_core::event::Event;
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::{quoted, size};
use partitioner::partition;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use send_window::SendWindow;
use topic_rules::Rule;

use super::consumer::{Consumer, Isolation};
use super::context::Context;
use super::effective_settings::{self, Effective};
use super::ffi::{CallError, Outgoing, RawProducer, Topic, Undelivered};
use super::login::log_in;
use super::permission_probe::Access;
use super::permissions::{Operation, Permission, Resource};
use super::settings::{Delivery, NewTopics, Settings};
use super::threads::Shared;
use super::topic_ids::TopicIds;
use super::topic_limits::{TooOld, TopicLimits, judge_age, now_ms};
use super::{admin, topics};

const SLICE_MS: i32 = 20;
const SLICE: Duration = Duration::from_millis(SLICE_MS as u64);
const MAX_TOPICS: usize = 4096;
/// How long a new topic may take to show on every broker.
const NEW_TOPIC_PATIENCE: Duration = Duration::from_secs(10);
/// How long to go on waiting where a broker refuses the login.
const REFUSED_PATIENCE: Duration = Duration::from_secs(2);
/// How long a topic's config is trusted before it is read again.
const LIMITS_LIFE: Duration = Duration::from_secs(30);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Producer {
    native: Shared<RawProducer>,
    settings: Settings,
    batch_bytes: usize,
    topics: HashMap<Vec<u8>, OpenTopic>,
    in_transaction: bool,
    has_lost_record: bool,
    window: SendWindow,
    request_limits: RequestLimits,
    awaited: Awaited,
    /// The number of the next flush. Counts from 1.
    flush_number: u64,
    flushed_at: Instant,
}

struct OpenTopic {
    handle: Topic,
    partitions: Vec<PartitionQueue>,
    takes_events: bool,
    /// Read only for events that bring their own timestamp.
    limits: Option<(Instant, Option<TopicLimits>)>,
}

impl Producer {
    /// Writes nothing and fences nobody.
    pub async fn connect(settings: &Settings, batch_bytes: usize) -> Result<Producer, Fault> {
        let context = Context::new(settings);
        let native =
            log_in(settings, RawProducer::new(&settings.producer_config(batch_bytes), context)?).await?;
        let now = Instant::now();
        Ok(Producer {
            request_limits: effective_settings::request_limits(&native, batch_bytes),
            native,
            settings: settings.clone(),
            batch_bytes,
            topics: HashMap::default(),
            in_transaction: false,
            has_lost_record: false,
            window: SendWindow::new(now, settings.transaction_timeout()),
            awaited: Awaited::default(),
            flush_number: 1,
            flushed_at: now,
        })
    }

    /// When the latest wait for acknowledgements ended. [`Producer::send`] may wait for seconds.
    pub fn flushed_at(&self) -> Instant {
        self.flushed_at
    }

    pub fn effective_settings(&self) -> Effective {
        effective_settings::read(&self.native, &self.settings)
    }

    /// Shuts out every earlier producer of this connector, and settles its open transaction.
    pub async fn fence(&mut self) -> Result<(), Failure> {
        if self.settings.delivery == Delivery::AtLeastOnce {
            return Ok(());
        }
        let mut outcome = self.init_transactions().await;
        if let Err(Failure::Fault(fault @ Fault { code: Code::KafkaUnavailable, .. })) = &mut outcome {
            fault.fix += " A cluster of one broker also needs transaction.state.log.replication.factor=1 and transaction.state.log.min.isr=1.";
        }
        outcome
    }

    pub(super) fn has_topic(&self, topic: &[u8]) -> bool {
        self.topics.contains_key(topic)
    }

    pub fn topic_ids(&self) -> TopicIds {
        TopicIds(self.native.clone())
    }

    /// Readies the event's topic. `pins` are the partition counts of the topics that were written to before.
    /// Returns the new pin if the topic has none.
    pub async fn open_topic_of(
        &mut self,
        event: Event<'_>,
        pins: &BTreeMap<String, i32>,
    ) -> Result<Option<TopicPin>, Failure> {
        if self.topics.get(event.topic()).is_some_and(|open| open.takes_events) {
            return Ok(None);
        }
        let topic = String::from_utf8_lossy(event.topic()).into_owned();
        if self.settings.is_reserved(&topic) {
            return Err(Failure::breaks(event, Rule::Reserved));
        }
        let pinned = pins.get(&topic).copied();
        let partitions = self.open_topic(&topic, pinned).await.map_err(|fault| match fault.class {
            Class::NeedsPerson => fault.or_set_aside(event.position()),
            Class::Retry => fault,
        })?;
        if pinned.is_some() {
            return Ok(None);
        }
        let id = self.topic_ids().read([&topic].into_iter()).await?.remove(&topic);
        Ok(Some(TopicPin { topic, partitions, id }))
    }

    /// Returns the count that keys are hashed over: `pinned`, or else the topic's own.
    async fn open_topic(&mut self, name: &str, pinned: Option<i32>) -> Result<i32, Fault> {
        // A topic that was written to before and is gone has taken events with it. That takes a person.
        let shape = self.settings.shape_of(name).filter(|_| pinned.is_none());
        let actual = self.find_or_create(name, shape, &[]).await?.ok_or_else(|| match pinned {
            None => topics::missing_topic(name),
            Some(pinned) => Fault::new(
                Code::Topic,
                format!("the topic {} has been deleted", quoted(name)),
                format!("Create it with {pinned} partitions. Then run `outfall recover {} --from-table` to publish its events again, or with --accept-gap to go on without them.", Fault::FILE),
            ),
        })?;
        let (count, shown) = (pinned.unwrap_or(actual), quoted(name));
        if actual < count {
            let cause = format!(
                "the topic {shown} has {actual} partitions, but its keys are spread over {count}, so it was deleted and made again"
            );
            return Err(Fault::new(Code::Topic, cause, format!("Raise its partition count to {count}.")));
        }
        if actual > count {
            tracing::warn!(
                "the topic {shown} has grown to {actual} partitions. Outfall keeps to the first {count}, so that no key moves. \
                 To use them all, run `outfall repartition`."
            );
        }
        self.register(name, count)?;
        Ok(count)
    }

    pub(super) fn register(&mut self, name: &str, partitions: i32) -> Result<(), Fault> {
        let handle = self.native.topic(name).filter(|_| self.topics.len() < MAX_TOPICS).ok_or_else(|| {
            let cause = format!(
                "the topic {} is one more than the {MAX_TOPICS} that a connector may write to",
                quoted(name)
            );
            Fault::new(Code::Topic, cause, "Build `topic` from a column with fewer values.")
        })?;
        let partitions = vec![PartitionQueue::new(Instant::now()); partitions.max(1) as usize];
        self.topics.insert(
            name.into(),
            OpenTopic { handle, partitions, takes_events: !self.settings.is_reserved(name), limits: None },
        );
        Ok(())
    }

    /// The topic's partition count. It is made if it is absent and there is a `shape`.
    pub(super) async fn find_or_create(
        &self,
        name: &str,
        shape: Option<&NewTopics>,
        wishes: &[(&str, &str)],
    ) -> Result<Option<i32>, Fault> {
        let began = Instant::now();
        let mut deadline = None;
        // The producer's own look-up would have the broker make it, in the broker's shape.
        if let Some(shape) = shape.filter(|_| self.settings.broker_creates_topics())
            && Consumer::connect(&self.settings, Isolation::Uncommitted)
                .await?
                .partition_count(name)
                .await?
                .is_none()
        {
            admin::create_topic(&self.settings, name, shape, wishes).await?;
        }
        loop {
            let topic = name.to_owned();
            match (
                self.native.call(move |native| topics::partition_count(native.client(), &topic)).await?,
                shape,
            ) {
                (Ok(None), Some(shape)) if deadline.is_none() => {
                    admin::create_topic(&self.settings, name, shape, wishes).await?
                }
                (Ok(None), _) if deadline.is_none() && !self.settings.broker_creates_topics() => {
                    return Ok(None);
                }
                (Ok(None) | Err(Kafka::LeaderNotAvailable), _)
                    if deadline.is_none_or(|deadline| Instant::now() < deadline) =>
                {
                    tokio::time::sleep(SLICE).await;
                }
                (Ok(count), _) => return Ok(count),
                // A broker enforces a quota by not reading from a connection that has sent records.
                (Err(Kafka::OperationTimedOut), _)
                    if !self.topics.is_empty()
                        && began.elapsed() < self.settings.transaction_timeout() / 2 =>
                {
                    continue;
                }
                (Err(Kafka::TopicAuthorizationFailed), _) => return Err(self.hidden(name).await?),
                (Err(code), _) => {
                    self.native.drain();
                    return Err(self.fault(&format!("look up the topic {}", quoted(name)), code, ""));
                }
            }
            deadline.get_or_insert(Instant::now() + NEW_TOPIC_PATIENCE);
        }
    }

    /// Why a topic could not be looked up. Asking a broker that makes topics takes Create too.
    async fn hidden(&self, name: &str) -> Result<Fault, Fault> {
        let topics = [name.to_owned()];
        let found = self.native.call(move |native| Access::of(native.client(), &topics)).await?;
        let is_absent = found.is_ok_and(|found| found.iter().any(|(_, access)| *access == Access::Absent));
        let is_creating = is_absent && self.settings.broker_creates_topics();
        Ok(Permission::new(
            if is_creating { Operation::Create } else { Operation::Write },
            Resource::topic(name),
        )
        .denied(PUBLISHING))
    }

    /// The event's topic must be open. Returns its partition, and the count that it was chosen among.
    pub async fn send(&mut self, event: Event<'_>) -> Result<(i32, i32), Failure> {
        if let Some(timestamp_ms) = event.timestamp_ms() {
            self.check_age(event, timestamp_ms).await?;
        }
        let topic = &self.topics[event.topic()];
        let count = topic.partitions.len() as i32;
        let refuse = |why, fix| Err(Failure::refused(event, why, fix));
        let partition = match (event.partition(), event.key()) {
            (Some(chosen), _) if chosen >= count => {
                let why = format!(
                    "it names partition {chosen} of the topic {}, of which {count} are in use",
                    quoted(event.topic())
                );
                return refuse(why, "Add partitions to the topic, and run `outfall repartition`.");
            }
            (Some(chosen), _) => chosen,
            (None, Some(key)) => partition(key, count),
            // Hashing the position spreads keyless events evenly, and sends a repeat to the same place.
            (None, None) => partition(&event.position().to_text(), count),
        };
        let (key, value, timestamp_ms) = (event.key(), event.value(), event.timestamp_ms().unwrap_or(0));
        let mut record = Outgoing { topic: topic.handle, partition, key, value, timestamp_ms, tag: 0 };
        self.admit(event.topic(), partition, event.size_bytes(), timestamp_ms).await?;
        record.tag = self.awaited.add(event);
        let mut outcome = self.native.produce(&record, event.headers());
        if matches!(outcome, Err(CallError { code: Kafka::QueueFull, .. })) {
            self.flush().await?;
            record.tag = self.awaited.add(event);
            outcome = self.native.produce(&record, event.headers());
        }
        match outcome {
            Ok(()) => Ok((partition, count)),
            Err(CallError { code: Kafka::MessageSizeTooLarge | Kafka::QueueFull, .. }) => refuse(
                format!("at {} it is larger than the Kafka client accepts", size(event.size_bytes() as u64)),
                "Raise \"message.max.bytes\" (and \"queue.buffering.max.kbytes\", if it is lower) in [kafka.properties], and the topic's max.message.bytes.",
            ),
            Err(CallError { code: Kafka::TopicAuthorizationFailed, .. }) => {
                Err(may_not_write(&String::from_utf8_lossy(event.topic())).at(event.position()).into())
            }
            Err(error) => Err(self.explain(PUBLISHING, error).await),
        }
    }

    /// Fails if the event's topic would refuse a record with this timestamp, or delete it before it is read.
    async fn check_age(&mut self, event: Event<'_>, timestamp_ms: i64) -> Result<(), Failure> {
        let Some(open) = self.topics.get_mut(event.topic()) else { return Ok(()) };
        let topic = || String::from_utf8_lossy(event.topic());
        let limits = match open.limits.filter(|(read_at, _)| read_at.elapsed() < LIMITS_LIFE) {
            Some((_, limits)) => limits,
            None => open.limits.insert((Instant::now(), TopicLimits::read(&self.native, &topic()).await?)).1,
        };
        let age_ms = now_ms().saturating_sub(timestamp_ms);
        let is_streamed = !event.position().is_backfill();
        let age_at_commit_ms = is_streamed.then(|| event.commit_time_ms().saturating_sub(timestamp_ms));
        match judge_age(limits, age_ms, age_at_commit_ms) {
            None => Ok(()),
            Some(TooOld::AtCommit { max_age_ms }) => Err(Failure::breaks(event, Rule::TooOld { max_age_ms })),
            Some(why) => Err(why.fault(&topic(), age_ms).or_set_aside(event.position()).into()),
        }
    }

    /// Sends a record of Outfall's own to the first partition of an open topic.
    pub(super) async fn send_entry(
        &mut self,
        topic: &str,
        key: &str,
        value: Option<&[u8]>,
    ) -> Result<(), Failure> {
        let handle = self.topics[topic.as_bytes()].handle;
        let record = Outgoing {
            topic: handle,
            partition: 0,
            key: Some(key.as_bytes()),
            value,
            timestamp_ms: 0,
            tag: 0,
        };
        self.admit(topic.as_bytes(), 0, key.len() + value.map_or(0, <[u8]>::len), 0).await?;
        let mut outcome = self.native.produce(&record, std::iter::empty());
        if matches!(outcome, Err(CallError { code: Kafka::QueueFull, .. })) {
            self.flush().await?;
            outcome = self.native.produce(&record, std::iter::empty());
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(CallError { code: Kafka::TopicAuthorizationFailed, .. }) => Err(may_not_write(topic).into()),
            Err(error) => Err(self.explain("save the checkpoint", error).await),
        }
    }

    /// Makes room for one more record, and begins a transaction if it needs one.
    async fn admit(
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
            if let Err(error) = self.native.begin_transaction() {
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

    /// A broker dates a producer's last write by its commit marker, or else by the record's own timestamp.
    fn age_at_broker(&self, timestamp_ms: i64) -> Duration {
        if self.in_transaction || timestamp_ms == 0 {
            return Duration::ZERO;
        }
        Duration::from_millis(now_ms().saturating_sub(timestamp_ms).max(0) as u64)
    }

    /// Waits until the brokers have acknowledged everything sent.
    pub async fn flush(&mut self) -> Result<(), Failure> {
        let began = Instant::now();
        loop {
            // A record that was sent behind a failed one is queued again, and would wait there for its time-out.
            if self.has_lost_record {
                self.native.purge_queued();
            }
            let is_done = self.native.flush(SLICE_MS);
            self.check().await?;
            if is_done {
                self.flush_number += 1;
                self.flushed_at = Instant::now();
                self.window.acknowledge(self.flushed_at);
                self.awaited.clear();
                return Ok(());
            }
            if self.is_hopeless(began) {
                return Err(self.fault(PUBLISHING, Kafka::MessageTimedOut, "").into());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Makes everything sent durable and visible.
    pub async fn commit(&mut self) -> Result<(), Failure> {
        self.flush().await?;
        if !std::mem::take(&mut self.in_transaction) {
            return Ok(());
        }
        self.commit_transaction().await?;
        // librdkafka keeps one epoch across transactions, so a late copy of this request would commit
        // the first half of the next one. Only a new epoch makes it harmless.
        if self.native.has_unanswered_end_txn() {
            let cause = "a request to commit a Kafka transaction went unanswered and was sent again";
            return Err(Fault::new(
                Code::KafkaUnavailable,
                cause,
                "Outfall starts a new producer, so that the first copy can do no harm.",
            )
            .into());
        }
        Ok(())
    }

    /// Spares consumers the wait for an open transaction's time-out, where that can be done quickly.
    pub fn abandon(&mut self) {
        self.native.purge();
        if !std::mem::take(&mut self.in_transaction) {
            return;
        }
        // The abort waits until every discarded record has been reported.
        let deadline = Instant::now() + ABORT_TIMEOUT;
        self.native.drain();
        while !self.native.flush(SLICE_MS) && Instant::now() < deadline {
            self.native.drain();
        }
        // If the abort fails, the next producer's fencing ends the transaction.
        let _ = self.native.abort_transaction(deadline.saturating_duration_since(Instant::now()));
    }

    /// Fails if any record or the producer itself has.
    pub async fn check(&mut self) -> Result<(), Failure> {
        let is_fallout =
            |failed: &Undelivered| matches!(failed.code, Kafka::PurgeQueue | Kafka::PurgeInflight);
        let all = self.native.drain();
        self.has_lost_record |= !all.is_empty();
        if let Some(fault) = denial(&self.native, &self.awaited, &all) {
            return Err(fault.into());
        }
        let failed = all.into_iter().min_by_key(|failed| (!is_refusal(failed.code), is_fallout(failed)));
        match (failed, self.native.client().fatal_error()) {
            (Some(failed), _) if is_refusal(failed.code) => {
                Err(blame(&self.native, self.batch_bytes, &self.awaited, failed).await)
            }
            (_, Some((code, detail))) => Err(self.fault(PUBLISHING, code, &detail).into()),
            (Some(failed), None) => Err(self
                .fault(&format!("publish to the topic {}", quoted(&failed.topic)), failed.code, "")
                .into()),
            (None, None) => Ok(()),
        }
    }

    /// Each repeated call also has librdkafka ask a busy coordinator again at once.
    async fn init_transactions(&mut self) -> Result<(), Failure> {
        let began = Instant::now();
        loop {
            match self.native.init_transactions(SLICE) {
                Ok(()) => return Ok(()),
                Err(error) if error.is_retriable && !self.is_hopeless(began) => self.check().await?,
                Err(error) => return Err(self.explain("start Kafka transactions", error).await),
            }
            tokio::task::yield_now().await;
        }
    }

    /// Makes one call, on another thread, because [`RawProducer::commit_transaction`] must not be repeated.
    /// After a failure the transaction may still commit, until the next producer has fenced this one.
    async fn commit_transaction(&mut self) -> Result<(), Failure> {
        const DOING: &str = "commit a Kafka transaction";
        let began = Instant::now();
        let timeout = self.patience();
        let native = self.native.clone();
        let mut call = std::pin::pin!(native.call(move |native| native.commit_transaction(timeout)));
        let outcome = loop {
            if let Ok(outcome) = tokio::time::timeout(SLICE, &mut call).await {
                break outcome?;
            }
            self.check().await?;
            if self.is_hopeless(began) {
                return Err(self.fault(DOING, Kafka::OperationTimedOut, "").into());
            }
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(DOING, error).await),
        }
    }

    /// A call often fails because a record did, and the record's own error says more.
    async fn explain(&mut self, doing: &str, error: CallError) -> Failure {
        self.native.flush(SLICE_MS);
        self.check().await.err().unwrap_or_else(|| self.fault(doing, error.code, &error.detail).into())
    }

    /// The limit on any one wait for the brokers.
    fn patience(&self) -> Duration {
        self.settings.transaction_timeout() + Duration::from_secs(2)
    }

    fn is_hopeless(&self, began: Instant) -> bool {
        let waited = began.elapsed();
        waited >= self.patience()
            || (waited >= REFUSED_PATIENCE && self.native.client().context().is_refused())
    }

    fn fault(&self, doing: &str, code: Kafka, detail: &str) -> Fault {
        self.native.client().context().fault(doing, code, detail)
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.abandon();
    }
}
