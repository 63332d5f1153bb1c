//! Sends records, and makes them durable: by a transaction, or by waiting for every acknowledgement.
//!
//! A producer is good until its first error and no longer. Whatever is then unsure is settled by the
//! next producer's fencing, and read back from the checkpoint. Waits are cut into short slices, so
//! that the run can be ended between any two.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::context::Context;
use super::effective::{self, Effective};
use super::failure::{Awaited, Failure, PUBLISHING, blame, denial, is_refusal, may_not_write};
use super::login::log_in;
use super::native::{CallError, Native, Outgoing, Topic, TransactionCall, Undelivered};
use super::probe::Access;
use super::rights::{Operation, Resource, Right};
use super::threads::Shared;
use super::{Consumer, Delivery, Isolation, NewTopics, Settings, admin, partition, topics};
use crate::capture::header;
use crate::event::text::{quoted, size};
use crate::event::{Code, Event, Fault};

const SLICE_MS: i32 = 20;
/// Bounds what librdkafka holds. A flush costs a request for each partition, so the bound grows with them.
const UNFLUSHED_BYTES: RangeInclusive<usize> = 4 << 20..=32 << 20;
const UNFLUSHED_BYTES_PER_PARTITION: usize = 32 * 1024;
const MAX_TOPICS: usize = 4096;
/// How long a new topic may take to show on every broker.
const NEW_TOPIC_PATIENCE: Duration = Duration::from_secs(10);
/// How long to go on waiting where a broker refuses the login.
const REFUSED_PATIENCE: Duration = Duration::from_secs(2);
const ABORT_TIMEOUT_MS: i32 = 1000;

pub struct Producer {
    native: Shared<Native>,
    settings: Settings,
    batch_bytes: usize,
    topics: HashMap<Vec<u8>, OpenTopic>,
    in_transaction: bool,
    has_lost_record: bool,
    unflushed_bytes: usize,
    awaited: Awaited,
    /// Those that have had a record.
    partitions: usize,
    /// Counts from 1.
    flush_number: u64,
}

struct OpenTopic {
    handle: Topic,
    /// For each partition, the flush that its first record went with. Zero: none yet.
    first_flush: Vec<u64>,
}

impl Producer {
    /// Writes nothing and fences nobody.
    pub async fn connect(settings: &Settings, batch_bytes: usize) -> Result<Producer, Fault> {
        let context = Context::new(settings);
        let native = log_in(settings, Native::new(&settings.producer_config(batch_bytes), context)?).await?;
        let (settings, topics) = (settings.clone(), HashMap::default());
        Ok(Producer {
            native,
            settings,
            batch_bytes,
            topics,
            in_transaction: false,
            has_lost_record: false,
            unflushed_bytes: 0,
            awaited: Awaited::default(),
            partitions: 0,
            flush_number: 1,
        })
    }

    pub fn effective_settings(&self) -> Effective {
        effective::read(&self.native, &self.settings)
    }

    /// Shuts out every earlier producer of this connector, and settles its open transaction.
    pub async fn fence(&mut self) -> Result<(), Failure> {
        if self.settings.delivery == Delivery::AtLeastOnce {
            return Ok(());
        }
        let mut outcome = self.finish(TransactionCall::Init, "start Kafka transactions").await;
        if let Err(Failure::Fault(fault @ Fault { code: Code::KafkaUnavailable, .. })) = &mut outcome {
            fault.fix += " A cluster of one broker also needs transaction.state.log.replication.factor=1 and transaction.state.log.min.isr=1.";
        }
        outcome
    }

    pub fn has_topic(&self, topic: &[u8]) -> bool {
        self.topics.contains_key(topic)
    }

    /// Readies an event topic, and returns the count that keys are hashed over: `pinned`, or else the topic's own.
    pub async fn open_topic(&mut self, name: &str, pinned: Option<i32>) -> Result<i32, Fault> {
        // A topic that was written to before and is gone has taken events with it. That takes a person.
        let shape = self.settings.shape_of(name).filter(|_| pinned.is_none());
        let actual = self.find_or_create(name, shape, &[]).await?.ok_or_else(|| match pinned {
            None => topics::missing_topic(name),
            Some(pinned) => Fault::new(
                Code::Topic,
                format!("the topic {} has been deleted", quoted(name)),
                format!("Create it with {pinned} partitions. To publish its events again, then run `outfall recover {} --from-table`.", Fault::FILE),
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
        self.topics
            .insert(name.into(), OpenTopic { handle, first_flush: vec![0; partitions.max(1) as usize] });
        Ok(())
    }

    /// The topic's partition count. It is made if it is absent and there is a `shape`.
    pub(super) async fn find_or_create(
        &self,
        name: &str,
        shape: Option<&NewTopics>,
        wishes: &[(&str, &str)],
    ) -> Result<Option<i32>, Fault> {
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
                    tokio::time::sleep(Duration::from_millis(SLICE_MS as u64)).await;
                }
                (Ok(count), _) => return Ok(count),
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
        Ok(Right::new(if is_creating { Operation::Create } else { Operation::Write }, Resource::topic(name))
            .denied(PUBLISHING))
    }

    /// The event's topic must be open. Returns its partition, and the count that it was chosen among.
    pub async fn send(&mut self, event: Event<'_>) -> Result<(i32, i32), Failure> {
        let topic = &self.topics[event.topic()];
        let count = topic.first_flush.len() as i32;
        let refuse = |why, fix| {
            let id = event.header(header::ID).map(<[u8]>::to_vec);
            Err(Failure::Event { outbox: event.outbox(), id, position: event.position(), why, fix })
        };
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
        let (key, value, timestamp_ms) = (event.key(), event.value(), event.timestamp_ms());
        let mut record = Outgoing { topic: topic.handle, partition, key, value, timestamp_ms, tag: 0 };
        self.admit(event.topic(), partition, event.size_bytes()).await?;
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
        self.admit(topic.as_bytes(), 0, value.map_or(0, <[u8]>::len)).await?;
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

    /// Makes room for one more record.
    ///
    /// A broker takes any sequence number as a producer's first on a partition. If the first request
    /// failed and the second passed, the first could never be written. So the first goes alone.
    async fn admit(&mut self, topic: &[u8], partition: i32, bytes: usize) -> Result<(), Failure> {
        let first_flush = self.topics[topic].first_flush[partition as usize];
        let limit_bytes = (self.partitions * UNFLUSHED_BYTES_PER_PARTITION)
            .clamp(*UNFLUSHED_BYTES.start(), *UNFLUSHED_BYTES.end());
        if first_flush == self.flush_number || self.unflushed_bytes >= limit_bytes {
            self.flush().await?;
        }
        if first_flush == 0
            && let Some(open) = self.topics.get_mut(topic)
        {
            open.first_flush[partition as usize] = self.flush_number;
            self.partitions += 1;
        }
        self.unflushed_bytes += bytes;
        if self.settings.delivery == Delivery::ExactlyOnce && !self.in_transaction {
            self.finish(TransactionCall::Begin, "begin a Kafka transaction").await?;
            self.in_transaction = true;
        }
        Ok(())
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
                (self.unflushed_bytes, self.flush_number) = (0, self.flush_number + 1);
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
        self.finish(TransactionCall::Commit, "commit a Kafka transaction").await?;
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
        if std::mem::take(&mut self.in_transaction) {
            let deadline = Instant::now() + Duration::from_millis(ABORT_TIMEOUT_MS as u64);
            while Instant::now() < deadline
                && self
                    .native
                    .transaction(TransactionCall::Abort, SLICE_MS)
                    .is_err_and(|error| error.is_retriable)
            {
                self.native.drain();
            }
        }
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
                Err(blame(&self.settings, self.batch_bytes, &self.awaited, failed).await)
            }
            (_, Some((code, detail))) => Err(self.fault(PUBLISHING, code, &detail).into()),
            (Some(failed), None) => Err(self
                .fault(&format!("publish to the topic {}", quoted(&failed.topic)), failed.code, "")
                .into()),
            (None, None) => Ok(()),
        }
    }

    async fn finish(&mut self, call: TransactionCall, doing: &str) -> Result<(), Failure> {
        let began = Instant::now();
        loop {
            match self.native.transaction(call, SLICE_MS) {
                Ok(()) => return Ok(()),
                Err(error) if error.is_retriable && !self.is_hopeless(began) => self.check().await?,
                Err(error) => return Err(self.explain(doing, error).await),
            }
            tokio::task::yield_now().await;
        }
    }

    /// A call often fails because a record did, and the record's own error says more.
    async fn explain(&mut self, doing: &str, error: CallError) -> Failure {
        self.native.flush(SLICE_MS);
        self.check().await.err().unwrap_or_else(|| self.fault(doing, error.code, &error.detail).into())
    }

    fn is_hopeless(&self, began: Instant) -> bool {
        let waited = began.elapsed();
        waited >= self.settings.transaction_timeout() + Duration::from_secs(2)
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
