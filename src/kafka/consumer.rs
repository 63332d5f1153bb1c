//! A consumer that looks up topics and offsets. It never joins a group, and never commits an offset.
//!
//! To read records, turn the consumer into a `Scan`.

use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::{Offset, TopicPartitionList};

use super::client_config::Isolation;
use super::context::Context;
use super::error::code_of;
use super::ffi::{GroupMember, KafkaClient};
use super::login;
use super::permission_probe::{self, Access};
use super::permissions::{Operation, Permission, Resource};
use super::settings::Settings;
use super::shared::Shared;
use super::topics::{self, METADATA_TIMEOUT};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long to wait for the ends of all partitions at once, before asking for them one by one.
const ALL_ENDS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Consumer {
    pub(super) client: Shared<BaseConsumer<Context>>,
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

impl Range {
    /// The number of offsets in all of `ranges`. Transaction markers have offsets too, so there are fewer records.
    pub fn total_size(ranges: &[Range]) -> u64 {
        ranges.iter().map(|range| (range.end - range.start).max(0) as u64).sum()
    }
}

impl Consumer {
    pub async fn connect(settings: &Settings, isolation: Isolation) -> Result<Consumer, Fault> {
        let client = login::connect(settings, || settings.consumer_config(isolation)).await?;
        Ok(Consumer { client, brokers: settings.brokers.clone() })
    }

    /// Every topic that this client may see, with its partition count.
    pub async fn topics(&self) -> Result<Vec<(String, i32)>, Fault> {
        let list = |consumer: &BaseConsumer<Context>| {
            let metadata =
                consumer.fetch_metadata(None, METADATA_TIMEOUT).map_err(|error| code_of(&error))?;
            let topics = metadata.topics().iter();
            Ok(topics.map(|topic| (topic.name().to_owned(), topic.partitions().len() as i32)).collect())
        };
        let topics = self.client.call(list).await?;
        topics.map_err(|code| self.fault(&format!("reach Kafka at {}", quoted(&self.brokers)), code))
    }

    /// Returns `None` if no broker reports an id in time.
    pub async fn cluster_id(&self) -> Result<Option<String>, Fault> {
        self.client.call(|consumer| consumer.client().fetch_cluster_id(METADATA_TIMEOUT)).await
    }

    /// What this client may do with each of the topics. The names must differ from each other.
    pub async fn access(&self, topics: Vec<String>) -> Result<Vec<(String, Access)>, Fault> {
        let access = permission_probe::topic_access(&self.client, topics).await?;
        access.map_err(|code| self.fault("ask Kafka about its topics", code))
    }

    /// The current members of a consumer group. Do not use the client again after this has failed.
    pub async fn group_members(&self, group: &str) -> Result<Vec<GroupMember>, Fault> {
        self.client.client_ref().collect_errors();
        let name = group.to_owned();
        let describe = move |consumer: &BaseConsumer<Context>| {
            consumer.client_ref().group_members(&name, METADATA_TIMEOUT)
        };
        let action = format!("list the members of the group {}", quoted(group));
        self.client.call(describe).await?.map_err(|code| match code {
            Kafka::GroupAuthorizationFailed => {
                Permission::new(Operation::Describe, Resource::group(group)).denied(&action)
            }
            _ => self.fault(&action, code),
        })
    }

    /// Returns `None` if the topic does not exist.
    pub async fn partition_count(&self, topic: &str) -> Result<Option<i32>, Fault> {
        topics::partition_count(&self.client, topic).await?.map_err(|code| match code {
            Kafka::TopicAuthorizationFailed => read_denied(topic),
            _ => {
                self.fault(&format!("look up the topic {} at {}", quoted(topic), quoted(&self.brokers)), code)
            }
        })
    }

    /// The offsets that the partition holds. Under [`Isolation::Committed`], the range ends at the oldest
    /// open transaction.
    pub async fn range(&self, topic: &str, partition: i32) -> Result<Range, Fault> {
        let deadline = Instant::now() + METADATA_TIMEOUT;
        loop {
            let name = topic.to_owned();
            let watermarks = self
                .client
                .call(move |consumer| consumer.fetch_watermarks(&name, partition, METADATA_TIMEOUT))
                .await?;
            let code = match watermarks.map_err(|error| code_of(&error)) {
                Ok((start, end)) if start >= 0 && end >= start => {
                    return Ok(Range { topic: topic.to_owned(), partition, start, end });
                }
                Ok(_) => Kafka::BadMessage,
                Err(Kafka::TopicAuthorizationFailed) => return Err(read_denied(topic)),
                Err(code) => code,
            };
            if Instant::now() >= deadline {
                return Err(self.fault(&format!("read the offsets of the topic {}", quoted(topic)), code));
            }
            // A partition that is new, or whose leader is changing, will answer in a moment.
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// The [`range`](Consumer::range) of each partition. The list is empty if the topic does not exist.
    pub async fn ranges(&self, topic: &str) -> Result<Vec<Range>, Fault> {
        let count = self.partition_count(topic).await?.unwrap_or(0);
        let mut ranges = Vec::new();
        for partition in 0..count {
            ranges.push(self.range(topic, partition).await?);
        }
        Ok(ranges)
    }

    /// The end offset of each partition, normally from one round of requests. The list is empty if the topic
    /// does not exist.
    pub async fn ends(&self, topic: &str) -> Result<Vec<i64>, Fault> {
        let Some(count) = self.partition_count(topic).await? else { return Ok(Vec::new()) };
        // Nothing else empties the queue of a long-lived client that only looks up offsets.
        self.client.client_ref().collect_errors();
        let name = topic.to_owned();
        match self.client.call(move |consumer| fetch_all_ends(consumer, &name, count)).await? {
            Some(ends) => Ok(ends),
            None => Ok(self.ranges(topic).await?.iter().map(|range| range.end).collect()),
        }
    }

    /// Moves the start of each range to its first record whose timestamp is `time_ms` or later.
    pub async fn skip_before(&self, ranges: &mut [Range], time_ms: i64) -> Result<(), Fault> {
        if ranges.is_empty() {
            return Ok(());
        }
        let partitions = ranges.to_vec();
        let look_up = move |consumer: &BaseConsumer<Context>| {
            let mut request = TopicPartitionList::new();
            for range in &partitions {
                request.add_partition_offset(
                    &range.topic,
                    range.partition,
                    Offset::Offset(time_ms.max(0)),
                )?;
            }
            let response = consumer.offsets_for_times(request, METADATA_TIMEOUT)?;
            response.elements().iter().map(|entry| entry.error().map(|()| entry.offset())).collect()
        };
        let offsets: rdkafka::error::KafkaResult<Vec<Offset>> = self.client.call(look_up).await?;
        let offsets = offsets.map_err(|error| self.fault("look up offsets by time", code_of(&error)))?;
        for (range, offset) in ranges.iter_mut().zip(offsets) {
            range.start = if let Offset::Offset(first) = offset { first.min(range.end) } else { range.end };
        }
        Ok(())
    }

    /// The fault for a failed call. `action` completes the sentence "could not ...".
    pub(super) fn fault(&self, action: &str, code: Kafka) -> Fault {
        self.client.client_ref().collect_errors();
        self.client.context().fault(action, code, "")
    }
}

/// Blocks. Returns `None` unless every partition answers with a valid offset.
fn fetch_all_ends(consumer: &BaseConsumer<Context>, topic: &str, partitions: i32) -> Option<Vec<i64>> {
    let mut request = TopicPartitionList::new();
    for partition in 0..partitions {
        request.add_partition_offset(topic, partition, Offset::End).ok()?;
    }
    let response = consumer.offsets_for_times(request, ALL_ENDS_TIMEOUT).ok()?;
    let end_of = |partition| {
        let entry = response.find_partition(topic, partition)?;
        entry.error().ok()?;
        entry.offset().to_raw().filter(|end| *end >= 0)
    };
    (0..partitions).map(end_of).collect()
}

/// The fault for a topic that this client may not read.
pub fn read_denied(topic: &str) -> Fault {
    Permission::new(Operation::Read, Resource::topic(topic)).denied("read from Kafka")
}
