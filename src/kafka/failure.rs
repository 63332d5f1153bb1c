//! Why publishing failed, and which event is to blame when a broker refuses some.

use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::native::{Native, Undelivered};
use super::rights::{Operation, Resource, Right};
use super::{Settings, admin};
use crate::capture::header;
use crate::event::text::{quoted, size};
use crate::event::{Code, Event, Fault, Position};

pub const PUBLISHING: &str = "publish to Kafka";
/// How long the reports of a denied transaction's records may take.
const FALLOUT_MS: i32 = 100;

#[derive(Debug)]
pub enum Failure {
    Fault(Fault),
    /// The client or the broker refuses this one event.
    Event {
        outbox: usize,
        id: Option<Vec<u8>>,
        position: Position,
        why: String,
        fix: &'static str,
    },
    /// The broker refused several records together. Batches of this size will tell whether any is to blame.
    Batch {
        retry_bytes: usize,
    },
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Failure {
        Failure::Fault(fault)
    }
}

impl Undelivered {
    fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(known, _)| known == name.as_bytes())?.1.as_deref()
    }
}

/// The events that await their acknowledgement. A record's tag is its place here, plus one.
#[derive(Default)]
pub struct Awaited(Vec<(Position, usize)>);

impl Awaited {
    pub fn add(&mut self, event: Event<'_>) -> usize {
        self.0.push((event.position(), event.outbox()));
        self.0.len()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Its position and its outbox. `None`: it is no event.
    fn find(&self, failed: &Undelivered) -> Option<(Position, usize)> {
        self.0.get(failed.tag.checked_sub(1)?).copied()
    }
}

pub fn is_refusal(code: Kafka) -> bool {
    matches!(
        code,
        Kafka::MessageSizeTooLarge
            | Kafka::MessageBatchTooLarge
            | Kafka::InvalidRecord
            | Kafka::InvalidTimestamp
    )
}

pub fn may_not_write(topic: &str) -> Fault {
    Right::new(Operation::Write, Resource::topic(topic)).denied(PUBLISHING)
}

/// The fault, if a topic may not be written to. It is at the first event that is known to have gone there.
pub fn denial(native: &Native, awaited: &Awaited, failed: &[Undelivered]) -> Option<Fault> {
    let reported = failed.iter().find(|failed| failed.code == Kafka::TopicAuthorizationFailed);
    let topic =
        reported.map(|failed| failed.topic.clone()).or_else(|| native.client().context().denied_topic())?;
    native.flush(FALLOUT_MS);
    let later = native.drain();
    let position = failed
        .iter()
        .chain(&later)
        .filter(|failed| failed.topic == topic)
        .filter_map(|failed| Some(awaited.find(failed)?.0))
        .min();
    Some(Fault { position, ..may_not_write(&topic) })
}

/// A broker refuses a batch as a whole. A record that fills a batch was alone in it.
pub async fn blame(
    settings: &Settings,
    batch_bytes: usize,
    awaited: &Awaited,
    failed: Undelivered,
) -> Failure {
    let is_size = matches!(failed.code, Kafka::MessageSizeTooLarge | Kafka::MessageBatchTooLarge);
    let limit = admin::topic_settings(settings, &failed.topic)
        .await
        .get("max.message.bytes")
        .and_then(|bytes| bytes.parse::<usize>().ok());
    if failed.bytes < batch_bytes && batch_bytes > 1 {
        let smaller = limit.filter(|limit| *limit < batch_bytes).unwrap_or(batch_bytes / 4);
        return Failure::Batch { retry_bytes: if is_size { smaller.max(1) } else { 1 } };
    }
    let (Some((position, outbox)), topic) = (awaited.find(&failed), quoted(&failed.topic)) else {
        let cause = format!("the topic {} refuses the checkpoint: {}", quoted(&failed.topic), failed.code);
        return Fault::new(Code::KafkaSetup, cause, "Give that topic the broker's default limits.").into();
    };
    let (why, fix) = if is_size {
        let limit = limit.map_or(String::new(), |limit| format!(" ({})", size(limit as u64)));
        (
            format!("at {} it is larger than the topic {topic} accepts{limit}", size(failed.bytes as u64)),
            "Raise that topic's max.message.bytes.",
        )
    } else {
        let fix = "Change the topic's settings: a compacted topic takes no NULL key, and message.timestamp.before.max.ms limits an event's age.";
        (format!("the topic {topic} refuses it: {}", failed.code), fix)
    };
    Failure::Event { outbox, id: failed.header(header::ID).map(<[u8]>::to_vec), position, why, fix }
}
