//! Reads topics by offset, without joining a group and without committing anything.
//!
//! A scan ends when the consumer's position has passed the wanted offset, and never because Kafka
//! fell silent or signalled an end of partition. So "nothing there" is always a fact.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::context::Context;
use super::error::{cannot_create, code_of};
use super::login::log_in;
use super::probe::Access;
use super::rights::{Operation, Resource, Right};
use super::threads::Shared;
use super::topics::{self, METADATA_TIMEOUT};
use super::{Settings, native};
use crate::event::text::quoted;
use crate::event::{Class, Fault};

const POLL: Duration = Duration::from_millis(5);
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
const STALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

pub struct Consumer {
    inner: Shared<BaseConsumer<Context>>,
    brokers: String,
}

/// The offsets `start..end` of one partition.
#[derive(Clone, Debug)]
pub struct Range {
    pub topic: String,
    pub partition: i32,
    pub start: i64,
    pub end: i64,
}

pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl Record {
    pub fn header(&self, wanted: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(name, _)| name == wanted.as_bytes())?.1.as_deref()
    }
}

impl Consumer {
    pub async fn connect(settings: &Settings, isolation: Isolation) -> Result<Consumer, Fault> {
        let context = Context::new(settings);
        let inner =
            settings.consumer_config(isolation).create_with_context(context).map_err(cannot_create)?;
        Ok(Consumer { inner: log_in(settings, inner).await?, brokers: settings.brokers.clone() })
    }

    /// Every topic that this client may see, with its partition count.
    pub async fn topics(&self) -> Result<Vec<(String, i32)>, Fault> {
        let list = |consumer: &BaseConsumer<Context>| {
            let metadata =
                consumer.fetch_metadata(None, METADATA_TIMEOUT).map_err(|error| code_of(&error))?;
            Ok(metadata
                .topics()
                .iter()
                .map(|topic| (topic.name().to_owned(), topic.partitions().len() as i32))
                .collect())
        };
        self.inner
            .call(list)
            .await?
            .map_err(|code| self.fault(&format!("reach Kafka at {}", quoted(&self.brokers)), code))
    }

    pub async fn cluster_id(&self) -> Result<Option<String>, Fault> {
        self.inner.call(|consumer| consumer.client().fetch_cluster_id(METADATA_TIMEOUT)).await
    }

    /// What this login may do with each. The names must differ from each other.
    pub async fn access(&self, topics: Vec<String>) -> Result<Vec<(String, Access)>, Fault> {
        let found = self.inner.call(move |consumer| Access::of(consumer.client(), &topics)).await?;
        found.map_err(|code| self.fault("ask Kafka about its topics", code))
    }

    /// `None`: the topic does not exist.
    pub async fn partition_count(&self, topic: &str) -> Result<Option<i32>, Fault> {
        let name = topic.to_owned();
        let count =
            self.inner.call(move |consumer| topics::partition_count(consumer.client(), &name)).await?;
        count.map_err(|code| match code {
            Kafka::TopicAuthorizationFailed => may_not_read(topic),
            _ => {
                self.fault(&format!("look up the topic {} at {}", quoted(topic), quoted(&self.brokers)), code)
            }
        })
    }

    /// All that the partition holds. Under [`Isolation::Committed`] it ends at the oldest open transaction.
    pub async fn range(&self, topic: &str, partition: i32) -> Result<Range, Fault> {
        let deadline = Instant::now() + METADATA_TIMEOUT;
        loop {
            let name = topic.to_owned();
            let offsets = self
                .inner
                .call(move |consumer| consumer.fetch_watermarks(&name, partition, METADATA_TIMEOUT))
                .await?;
            match offsets.map_err(|error| code_of(&error)) {
                Ok((start, end)) if start >= 0 && end >= start => {
                    return Ok(Range { topic: topic.to_owned(), partition, start, end });
                }
                Err(Kafka::TopicAuthorizationFailed) => return Err(may_not_read(topic)),
                // A partition that is new, or is changing its leader, answers in a moment.
                _ if Instant::now() < deadline => tokio::time::sleep(10 * POLL).await,
                other => {
                    return Err(self.fault(
                        &format!("read the offsets of the topic {}", quoted(topic)),
                        other.err().unwrap_or(Kafka::BadMessage),
                    ));
                }
            }
        }
    }

    /// A range of every partition of `topic`. Empty if the topic does not exist.
    pub async fn ranges(&self, topic: &str) -> Result<Vec<Range>, Fault> {
        let mut ranges = Vec::new();
        for partition in 0..self.partition_count(topic).await?.unwrap_or(0) {
            ranges.push(self.range(topic, partition).await?);
        }
        Ok(ranges)
    }

    /// The end of each partition, in one round of requests. Empty if the topic does not exist.
    pub async fn ends(&self, topic: &str) -> Result<Vec<i64>, Fault> {
        let Some(count) = self.partition_count(topic).await? else { return Ok(Vec::new()) };
        let name = topic.to_owned();
        let ask = move |consumer: &BaseConsumer<Context>| {
            let mut wanted = TopicPartitionList::new();
            (0..count)
                .try_for_each(|partition| wanted.add_partition_offset(&name, partition, Offset::End))
                .ok()?;
            let found = consumer.offsets_for_times(wanted, QUICK_TIMEOUT).ok()?;
            let end = |partition| {
                found
                    .find_partition(&name, partition)
                    .filter(|it| it.error().is_ok())?
                    .offset()
                    .to_raw()
                    .filter(|end| *end >= 0)
            };
            (0..count).map(end).collect::<Option<Vec<_>>>()
        };
        // A client that lives long must not let its complaints pile up.
        native::listen(self.inner.client());
        match self.inner.call(ask).await? {
            Some(ends) => Ok(ends),
            None => Ok(self.ranges(topic).await?.iter().map(|range| range.end).collect()),
        }
    }

    /// It takes the consumer, so that no position is left over from an earlier scan.
    pub async fn scan(self, ranges: Vec<Range>) -> Result<Scan, Fault> {
        let mut scan = Scan { consumer: self, open: Vec::new(), patience: STALL_TIMEOUT };
        scan.add(ranges).await?;
        Ok(scan)
    }

    fn fault(&self, doing: &str, code: Kafka) -> Fault {
        native::listen(self.inner.client());
        self.inner.context().fault(doing, code, "")
    }
}

fn may_not_read(topic: &str) -> Fault {
    Right::new(Operation::Read, Resource::topic(topic)).denied("read from Kafka")
}

pub struct Scan {
    consumer: Consumer,
    /// `start` rises as a range is read.
    open: Vec<Range>,
    /// The longest wait for any progress.
    pub patience: Duration,
}

impl Scan {
    pub async fn add(&mut self, mut ranges: Vec<Range>) -> Result<(), Fault> {
        ranges.retain(|range| range.start < range.end);
        // A consumer that has not looked a topic up waits for its next scan, up to a second away.
        for topic in ranges.iter().map(|range| &range.topic).collect::<BTreeSet<_>>() {
            self.consumer.partition_count(topic).await?;
        }
        let mut list = TopicPartitionList::new();
        let assigned = ranges.iter().try_for_each(|range| {
            list.add_partition_offset(&range.topic, range.partition, Offset::Offset(range.start))
        });
        assigned
            .and_then(|()| self.consumer.inner.incremental_assign(&list))
            .map_err(|error| self.consumer.fault("read from Kafka", code_of(&error)))?;
        self.open.extend(ranges);
        Ok(())
    }

    /// `None` once every range has been read.
    pub async fn next(&mut self) -> Result<Option<Record>, Fault> {
        let mut deadline = Instant::now() + self.patience;
        while let Some(first) = self.open.first() {
            if Instant::now() >= deadline {
                return Err(self.consumer.fault(
                    &format!("read the topic {} to its end", quoted(&first.topic)),
                    Kafka::OperationTimedOut,
                ));
            }
            if let Some(record) = self.poll(POLL)? {
                return Ok(Some(record));
            }
            if self.pass_markers() {
                deadline = Instant::now() + self.patience;
            }
            tokio::task::yield_now().await;
        }
        Ok(None)
    }

    /// The next record within a range, if one comes in time.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<Record>, Fault> {
        let message = match self.consumer.inner.poll(timeout) {
            None => return Ok(None),
            Some(Ok(message)) => message,
            Some(Err(error)) if code_of(&error) == Kafka::TopicAuthorizationFailed => {
                return Err(self.denial());
            }
            Some(Err(error)) => {
                let (code, topic) = (code_of(&error), self.open.first().map_or("", |range| &range.topic));
                let fault = self.consumer.inner.context().fault(
                    &format!("read the topic {}", quoted(topic)),
                    code,
                    "",
                );
                // librdkafka retries the rest by itself, and the group is never used.
                let is_final = code == Kafka::AutoOffsetReset
                    || (fault.class == Class::NeedsPerson && code != Kafka::GroupAuthorizationFailed);
                return if is_final { Err(fault) } else { Ok(None) };
            }
        };
        let (topic, partition, offset) = (message.topic(), message.partition(), message.offset());
        let Some(at) =
            self.open.iter().position(|range| range.partition == partition && range.topic == topic)
        else {
            return Ok(None);
        };
        let end = self.open[at].end;
        self.open[at].start = offset.saturating_add(1);
        if self.open[at].start >= end {
            self.open.swap_remove(at);
        }
        Ok((offset < end).then(|| Record {
            topic: topic.to_owned(),
            partition,
            offset,
            timestamp_ms: message.timestamp().to_millis(),
            key: message.key().map(<[u8]>::to_vec),
            value: message.payload().map(<[u8]>::to_vec),
            headers: native::headers(&message),
        }))
    }

    /// What is still to be read.
    pub fn rest(&self) -> Vec<Range> {
        self.open.clone()
    }

    /// A denied fetch does not name its topic.
    fn denial(&self) -> Fault {
        let topics =
            Vec::from_iter(self.open.iter().map(|range| range.topic.clone()).collect::<BTreeSet<_>>());
        let found = Access::of(self.consumer.inner.client(), &topics).unwrap_or_default();
        let denied = found.iter().find(|(_, access)| access.denies(Operation::Read)).map(|(topic, _)| topic);
        may_not_read(denied.or(topics.first()).map_or("", |topic| topic))
    }

    /// Transaction markers and aborted records take offsets too, and only the position shows them.
    /// Returns whether any range has moved on.
    fn pass_markers(&mut self) -> bool {
        let Ok(positions) = self.consumer.inner.position() else { return false };
        let mut has_moved = false;
        self.open.retain_mut(|range| {
            if let Some(Offset::Offset(next)) =
                positions.find_partition(&range.topic, range.partition).map(|found| found.offset())
            {
                has_moved |= next > range.start;
                range.start = range.start.max(next);
            }
            range.start < range.end
        });
        has_moved
    }
}
