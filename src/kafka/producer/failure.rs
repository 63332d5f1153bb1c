//! Why publishing failed, and which event is to blame when a broker refuses some.

use outfall_core::capture::header;
use outfall_core::event::{Event, Position};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::topic_rules::{self, Rule};
use crate::kafka::ffi::{Codec, RawProducer, Undelivered};
use crate::kafka::permissions::{Operation, Permission, Resource};
use crate::kafka::threads::Shared;
use crate::kafka::topic_limits::{TooOld, TopicLimits, now_ms};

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
        /// The topic, and the rule by which it would refuse similar events.
        rule: Option<Box<(String, Rule)>>,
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

impl Failure {
    pub(super) fn refused(event: Event<'_>, why: String, fix: &'static str) -> Failure {
        let id = event.header(header::ID).map(<[u8]>::to_vec);
        Failure::Event { outbox: event.outbox(), id, position: event.position(), why, fix, rule: None }
    }

    pub(super) fn breaks(event: Event<'_>, rule: Rule) -> Failure {
        let (why, fix) = rule.explain(event.topic(), event.size_bytes());
        let id = event.header(header::ID).map(<[u8]>::to_vec);
        let rule = Some(Box::new((String::from_utf8_lossy(event.topic()).into_owned(), rule)));
        Failure::Event { outbox: event.outbox(), id, position: event.position(), why, fix, rule }
    }
}

impl Undelivered {
    fn content(&self) -> Vec<u8> {
        let headers = self.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        topic_rules::content(self.key.as_deref(), self.value.as_deref(), headers)
    }

    fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(known, _)| known == name.as_bytes())?.1.as_deref()
    }
}

/// The events that await their acknowledgement. A record's tag is its place here, plus one.
#[derive(Default)]
pub struct Awaited(Vec<Sent>);

#[derive(Clone, Copy)]
struct Sent {
    position: Position,
    outbox: usize,
    timestamp_ms: Option<i64>,
}

impl Awaited {
    pub fn add(&mut self, event: Event<'_>) -> usize {
        self.0.push(Sent {
            position: event.position(),
            outbox: event.outbox(),
            timestamp_ms: event.timestamp_ms(),
        });
        self.0.len()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// `None`: it is no event.
    fn find(&self, failed: &Undelivered) -> Option<Sent> {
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
    Permission::new(Operation::Write, Resource::topic(topic)).denied(PUBLISHING)
}

/// The fault, if a topic may not be written to. It is at the first event that is known to have gone there.
pub fn denial(native: &RawProducer, awaited: &Awaited, failed: &[Undelivered]) -> Option<Fault> {
    let reported = failed.iter().find(|failed| failed.code == Kafka::TopicAuthorizationFailed);
    let topic =
        reported.map(|failed| failed.topic.clone()).or_else(|| native.client().context().denied_topic())?;
    native.flush(FALLOUT_MS);
    let later = native.drain();
    let position = failed
        .iter()
        .chain(&later)
        .filter(|failed| failed.topic == topic)
        .filter_map(|failed| Some(awaited.find(failed)?.position))
        .min();
    Some(Fault { position, ..may_not_write(&topic) })
}

/// A broker refuses a batch as a whole. A record that fills a batch was alone in it.
pub async fn blame(
    native: &Shared<RawProducer>,
    batch_bytes: usize,
    awaited: &Awaited,
    failed: Undelivered,
) -> Failure {
    let is_size = matches!(failed.code, Kafka::MessageSizeTooLarge | Kafka::MessageBatchTooLarge);
    let limits = TopicLimits::read(native, &failed.topic).await.unwrap_or_default();
    let limit = limits.and_then(|limits| limits.max_bytes);
    let content = failed.content();
    if content.len() < batch_bytes && batch_bytes > 1 {
        let smaller = limit.filter(|limit| *limit < batch_bytes).unwrap_or(batch_bytes / 4);
        return Failure::Batch { retry_bytes: if is_size { smaller.max(1) } else { 1 } };
    }
    let topic = quoted(&failed.topic);
    let Some(Sent { position, outbox, timestamp_ms }) = awaited.find(&failed) else {
        let cause = format!("the topic {topic} refuses the checkpoint: {}", failed.code);
        return Fault::new(Code::KafkaSetup, cause, "Give that topic the broker's default limits.").into();
    };
    let lead_ms = timestamp_ms.map(|ms| ms.saturating_sub(now_ms()));
    let rule = match (failed.code, lead_ms) {
        _ if is_size => Some(size_rule(native, &content, limit)),
        (Kafka::InvalidTimestamp, None) => {
            let cause =
                format!("the topic {topic} refuses a record whose timestamp is this machine's present time");
            return Fault::new(Code::Topic, cause, "Set the clocks of this machine and the brokers right.")
                .into();
        }
        (Kafka::InvalidTimestamp, Some(lead_ms @ 1..)) => Some(Rule::TooFarAhead {
            lead_ms: limits.and_then(|limits| limits.max_lead_ms).unwrap_or(lead_ms),
        }),
        // The age was judged before sending, so the event was not too old at its commit as far as is known.
        (Kafka::InvalidTimestamp, Some(lead_ms)) => {
            let max_age_ms = limits.and_then(|limits| limits.max_age_ms);
            let why = max_age_ms.map_or(TooOld::Unchecked, |max_age_ms| TooOld::Delayed { max_age_ms });
            return why.fault(&failed.topic, -lead_ms).or_set_aside(position).into();
        }
        _ if failed.key.is_none() && limits.is_none_or(|limits| limits.is_compacted) => Some(Rule::NeedsKey),
        _ => None,
    };
    let (why, fix) = match rule {
        Some(rule) => rule.explain(failed.topic.as_bytes(), content.len()),
        None => (format!("the topic {topic} refuses it: {}", failed.code), "The broker's log says why."),
    };
    let id = failed.header(header::ID).map(<[u8]>::to_vec);
    Failure::Event { outbox, id, position, why, fix, rule: rule.map(|rule| Box::new((failed.topic, rule))) }
}

/// Refuses what is as large as the refused `content`, or clearly above the topic's `limit`.
fn size_rule(native: &RawProducer, content: &[u8], limit: Option<usize>) -> Rule {
    let codec =
        Codec::named(&crate::kafka::ffi::setting(native.client(), "compression.codec").unwrap_or_default());
    // The measure of compression is close to librdkafka's, and not equal to it.
    let surely_too_large = limit.map_or(usize::MAX, |limit| limit + limit / 50);
    Rule::TooLarge {
        codec,
        plain_bytes: content.len().min(surely_too_large),
        compressed_bytes: codec.compressed_bytes(content).min(surely_too_large),
        limit,
    }
}
