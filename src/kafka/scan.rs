//! Reads ranges of offsets from many partitions.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Fault};
use outfall_core::text::quoted;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::consumer::{Consumer, POLL, Range, Record, may_not_read};
use super::error::code_of;
use super::ffi;
use super::permission_probe::Access;
use super::permissions::Operation;

pub struct Scan {
    pub(super) consumer: Consumer,
    /// `start` rises as a range is read.
    pub(super) open: Vec<Range>,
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
            headers: ffi::headers(&message),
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
