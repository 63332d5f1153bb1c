//! Reads topics by offset, without joining a group and without committing anything.
//!
//! A scan ends when the consumer's position has passed the wanted offset, and never because Kafka
//! fell silent or signalled an end of partition. So "nothing there" is always a fact.

use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::{Offset, TopicPartitionList};

use super::context::Context;
use super::error::{cannot_create, code_of};
use super::ffi;
use super::login::log_in;
use super::permission_probe::Access;
use super::permissions::{Operation, Permission, Resource};
use super::scan::Scan;
use super::settings::Settings;
use super::threads::Shared;
use super::topics::{self, METADATA_TIMEOUT};

pub const POLL: Duration = Duration::from_millis(5);
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
const STALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

pub struct Consumer {
    pub(super) inner: Shared<BaseConsumer<Context>>,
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
        ffi::listen(self.inner.client());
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

    pub(super) fn fault(&self, doing: &str, code: Kafka) -> Fault {
        ffi::listen(self.inner.client());
        self.inner.context().fault(doing, code, "")
    }
}

pub fn may_not_read(topic: &str) -> Fault {
    Permission::new(Operation::Read, Resource::topic(topic)).denied("read from Kafka")
}
