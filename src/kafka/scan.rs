//! Reads the records in given ranges of offsets, from any number of partitions.
//!
//! A range is finished only when the consumer's position has passed its end. Silence from Kafka, or an
//! end-of-partition signal, never finishes it. So if a scan does not find a record, the record is not there.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Fault};
use outfall_core::text::quoted;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::consumer::{Consumer, Range, read_denied};
use super::error::code_of;
use super::ffi::{self, Headers};
use super::permission_probe;
use super::permissions::Operation;

const POLL_TIMEOUT: Duration = Duration::from_millis(5);
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a scan of a whole topic may make no progress. Another producer's open transaction blocks a
/// `read_committed` consumer until that transaction times out, by default after a minute.
pub const SCAN_STALL_TIMEOUT: Duration = Duration::from_secs(75);

pub struct Record {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Headers,
}

impl Record {
    /// The value of the first header with this name. Returns `None` if it is absent or null.
    pub fn header(&self, wanted: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(name, _)| name == wanted.as_bytes())?.1.as_deref()
    }
}

pub struct Scan {
    pub(super) consumer: Consumer,
    /// What is left to read. The `start` of a range advances as the range is read.
    remaining: Vec<Range>,
    /// [`Scan::next`] fails if it makes no progress for this long.
    pub stall_timeout: Duration,
}

impl Consumer {
    /// Starts reading `ranges`. This takes the consumer, so that no position is left from an earlier scan.
    pub async fn scan(self, ranges: Vec<Range>) -> Result<Scan, Fault> {
        let mut scan = Scan { consumer: self, remaining: Vec::new(), stall_timeout: DEFAULT_STALL_TIMEOUT };
        scan.add(ranges).await?;
        Ok(scan)
    }
}

impl Scan {
    /// Adds ranges of partitions that this scan has not had before.
    pub async fn add(&mut self, mut ranges: Vec<Range>) -> Result<(), Fault> {
        ranges.retain(|range| range.start < range.end);
        // Without a look-up, librdkafka finds a topic only at its next periodic check, up to a second later.
        for topic in topics_of(&ranges) {
            self.consumer.partition_count(&topic).await?;
        }
        let assigned = self.consumer.client.call_in_place(|consumer| {
            let mut starts = TopicPartitionList::new();
            for range in &ranges {
                starts.add_partition_offset(&range.topic, range.partition, Offset::Offset(range.start))?;
            }
            consumer.incremental_assign(&starts)
        });
        assigned.map_err(|error| self.consumer.fault("read from Kafka", code_of(&error)))?;
        self.remaining.extend(ranges);
        Ok(())
    }

    /// Returns the next record, or `None` once every range has been read.
    pub async fn next(&mut self) -> Result<Option<Record>, Fault> {
        let mut deadline = Instant::now() + self.stall_timeout;
        while let Some(first) = self.remaining.first() {
            if Instant::now() >= deadline {
                let action = format!("read the topic {} to its end", quoted(&first.topic));
                return Err(self.consumer.fault(&action, Kafka::OperationTimedOut));
            }
            if let Some(record) = self.poll(POLL_TIMEOUT).await? {
                return Ok(Some(record));
            }
            if self.advance_to_positions() {
                deadline = Instant::now() + self.stall_timeout;
            }
        }
        Ok(None)
    }

    /// Returns the next record if one arrives within `timeout`. `None` does not mean that the scan is over.
    /// The task cannot be cancelled during the wait, so keep `timeout` short.
    pub async fn poll(&mut self, timeout: Duration) -> Result<Option<Record>, Fault> {
        // A long run of records that are already fetched must not keep other tasks from running.
        tokio::task::consume_budget().await;
        let outcome = match self.consumer.client.poll(timeout) {
            None => Ok(None),
            Some(Ok(message)) => Ok(accept(&mut self.remaining, message)),
            Some(Err(error)) => Err(code_of(&error)),
        };
        match outcome {
            Ok(Some(record)) => return Ok(Some(record)),
            Ok(None) => {}
            Err(code) => self.fail_if_permanent(code).await?,
        }
        tokio::task::yield_now().await;
        Ok(None)
    }

    /// The ranges that are still to be read.
    pub fn remaining(&self) -> Vec<Range> {
        self.remaining.clone()
    }

    /// Ignores the errors that librdkafka retries by itself, and those about the group, which is never used.
    async fn fail_if_permanent(&self, code: Kafka) -> Result<(), Fault> {
        if code == Kafka::TopicAuthorizationFailed {
            return Err(self.denied_topic_fault().await?);
        }
        let topic = self.remaining.first().map_or("", |range| &range.topic);
        let action = format!("read the topic {}", quoted(topic));
        let fault = self.consumer.client.context().fault(&action, code, "");
        let is_permanent = code == Kafka::AutoOffsetReset
            || (fault.class == Class::NeedsPerson && code != Kafka::GroupAuthorizationFailed);
        if is_permanent { Err(fault) } else { Ok(()) }
    }

    /// The error for a denied fetch does not name the topic, so this asks the broker which one it is.
    async fn denied_topic_fault(&self) -> Result<Fault, Fault> {
        let topics = Vec::from_iter(topics_of(&self.remaining));
        let access = permission_probe::topic_access(&self.consumer.client, topics.clone()).await?;
        let denied =
            access.unwrap_or_default().into_iter().find(|(_, access)| access.denies(Operation::Read));
        let topic = denied.map(|(topic, _)| topic).or(topics.into_iter().next());
        Ok(read_denied(&topic.unwrap_or_default()))
    }

    /// Moves each range up to the consumer's position, and returns whether any range moved.
    /// Transaction markers and aborted records have offsets too, and only the position shows them.
    fn advance_to_positions(&mut self) -> bool {
        let Ok(positions) = self.consumer.client.call_in_place(|consumer| consumer.position()) else {
            return false;
        };
        let mut has_moved = false;
        self.remaining.retain_mut(|range| {
            let position =
                positions.find_partition(&range.topic, range.partition).map(|entry| entry.offset());
            if let Some(Offset::Offset(next)) = position {
                has_moved |= next > range.start;
                range.start = range.start.max(next);
            }
            range.start < range.end
        });
        has_moved
    }
}

/// Advances the message's range past it. Returns the record, or `None` if it lies in none of the ranges.
fn accept(remaining: &mut Vec<Range>, mut message: BorrowedMessage<'_>) -> Option<Record> {
    let topic = message.topic();
    let partition = message.partition();
    let offset = message.offset();
    let index = remaining.iter().position(|range| range.partition == partition && range.topic == topic)?;
    let end = remaining[index].end;
    remaining[index].start = offset.saturating_add(1);
    if remaining[index].start >= end {
        remaining.swap_remove(index);
    }
    if offset >= end {
        return None;
    }
    Some(Record {
        topic: topic.to_owned(),
        partition,
        offset,
        timestamp_ms: message.timestamp().to_millis(),
        key: message.key().map(<[u8]>::to_vec),
        value: message.payload().map(<[u8]>::to_vec),
        headers: ffi::headers(&mut message),
    })
}

fn topics_of(ranges: &[Range]) -> BTreeSet<String> {
    ranges.iter().map(|range| range.topic.clone()).collect()
}
