//! Works out which event is to blame when a broker refuses records, and why.

use std::time::Duration;

use outfall_core::capture::header;
use outfall_core::event::{Event, Position, RowLabel};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::failure::{Failure, write_denied};
use super::topic_rules::{self, Rule};
use crate::kafka::ffi::{Codec, RawProducer, Undelivered};
use crate::kafka::shared::Shared;
use crate::kafka::topic_limits::{TooOld, TopicLimits, now_ms};

/// The tag of a record that is not an event, such as a checkpoint.
pub const NOT_AN_EVENT: usize = 0;
/// How long to wait for the delivery reports of a transaction that was denied a topic.
const LATE_REPORTS_TIMEOUT: Duration = Duration::from_millis(100);

/// The events that were sent since the last flush. A record's tag is its event's index here, plus one.
#[derive(Default)]
pub struct UnacknowledgedEvents(Vec<SentEvent>);

#[derive(Clone, Copy)]
struct SentEvent {
    position: Position,
    outbox: usize,
    timestamp_ms: Option<i64>,
    row_label: RowLabel,
}

impl UnacknowledgedEvents {
    /// Returns the tag for the event's record.
    pub fn add(&mut self, event: Event<'_>) -> usize {
        self.0.push(SentEvent {
            position: event.position(),
            outbox: event.source_index(),
            timestamp_ms: event.timestamp_ms(),
            row_label: event.row_label(),
        });
        self.0.len()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns `None` if the record is not an event.
    fn find(&self, record: &Undelivered) -> Option<SentEvent> {
        self.0.get(record.tag.checked_sub(1)?).copied()
    }
}

impl Undelivered {
    fn content(&self) -> Vec<u8> {
        let headers = self.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        topic_rules::content(self.key.as_deref(), self.value.as_deref(), headers)
    }

    fn header(&self, wanted: &str) -> Option<&[u8]> {
        self.headers.iter().find(|(name, _)| name == wanted.as_bytes())?.1.as_deref()
    }
}

/// Whether a broker objected to the records themselves, so that sending them again would not help.
pub fn is_refusal(code: Kafka) -> bool {
    is_too_large(code) || matches!(code, Kafka::InvalidRecord | Kafka::InvalidTimestamp)
}

fn is_too_large(code: Kafka) -> bool {
    matches!(code, Kafka::MessageSizeTooLarge | Kafka::MessageBatchTooLarge)
}

/// Returns a fault if the producer was denied a topic. The fault has the position of the first event that
/// is known to have been sent to that topic.
pub fn denied_write(
    client: &Shared<RawProducer>,
    unacknowledged: &UnacknowledgedEvents,
    undelivered: &[Undelivered],
) -> Option<Fault> {
    let topic = match undelivered.iter().find(|record| record.code == Kafka::TopicAuthorizationFailed) {
        Some(record) => record.topic.clone(),
        None => client.context().denied_topic()?,
    };
    client.flush(LATE_REPORTS_TIMEOUT);
    let reported_later = client.drain();
    let position = undelivered
        .iter()
        .chain(&reported_later)
        .filter(|record| record.topic == topic)
        .filter_map(|record| Some(unacknowledged.find(record)?.position))
        .min();
    Some(Fault { position, ..write_denied(&topic) })
}

/// Explains why a broker refused the batch that held `record`.
///
/// A broker refuses a batch as a whole, so the record is known to be the cause only if it was alone in its
/// batch. That is the case if it fills a batch by itself. Otherwise the answer is to retry with smaller batches.
pub async fn blame(
    client: &Shared<RawProducer>,
    batch_bytes: usize,
    unacknowledged: &UnacknowledgedEvents,
    record: Undelivered,
) -> Failure {
    let limits = TopicLimits::read(client, &record.topic).await.unwrap_or_default();
    let max_bytes = limits.and_then(|limits| limits.max_bytes);
    let content = record.content();
    if content.len() < batch_bytes && batch_bytes > 1 {
        let smaller = max_bytes.filter(|max_bytes| *max_bytes < batch_bytes).unwrap_or(batch_bytes / 4);
        return Failure::Batch { retry_bytes: if is_too_large(record.code) { smaller.max(1) } else { 1 } };
    }
    let topic = quoted(&record.topic);
    let Some(event) = unacknowledged.find(&record) else {
        let cause = format!("the topic {topic} refuses the checkpoint: {}", record.code);
        return Fault::new(Code::KafkaSetup, cause, "Give that topic the broker's default limits.").into();
    };
    let rule = if is_too_large(record.code) {
        Some(size_rule(client, &content, max_bytes))
    } else if record.code == Kafka::InvalidTimestamp {
        match timestamp_rule(&record.topic, event, limits) {
            Ok(rule) => Some(rule),
            Err(fault) => return fault.into(),
        }
    } else if record.key.is_none() && limits.is_none_or(|limits| limits.is_compacted) {
        Some(Rule::NeedsKey)
    } else {
        None
    };
    let (why, fix) = match rule {
        Some(rule) => rule.explain(record.topic.as_bytes(), content.len()),
        None => (format!("the topic {topic} refuses it: {}", record.code), "The broker's log says why."),
    };
    let id = event.row_label.choose(record.header(header::ID), record.key.as_deref());
    let rule = rule.map(|rule| Box::new((record.topic, rule)));
    Failure::Event { outbox: event.outbox, id, position: event.position, why, fix, rule }
}

/// The rule that a refused timestamp breaks. Returns a fault if the event itself is not to blame.
fn timestamp_rule(topic: &str, event: SentEvent, limits: Option<TopicLimits>) -> Result<Rule, Fault> {
    let Some(timestamp_ms) = event.timestamp_ms else {
        let cause = format!(
            "the topic {} refuses a record whose timestamp is this machine's present time",
            quoted(topic)
        );
        return Err(Fault::new(Code::Topic, cause, "Correct the clocks of this machine and the brokers."));
    };
    let lead_ms = timestamp_ms.saturating_sub(now_ms());
    if lead_ms > 0 {
        let max_lead_ms = limits.and_then(|limits| limits.max_lead_ms);
        return Ok(Rule::TooFarAhead { lead_ms: max_lead_ms.unwrap_or(lead_ms) });
    }
    // The age was checked before sending. So as far as is known, the event was not too old at its commit.
    let too_old = match limits.and_then(|limits| limits.max_age_ms) {
        Some(max_age_ms) => TooOld::Delayed { max_age_ms },
        None => TooOld::Unchecked,
    };
    Err(too_old.fault(topic, -lead_ms).offer_dead_letter(event.position))
}

/// A rule against events that are as large as the refused `content`, or clearly above the topic's `limit`.
fn size_rule(client: &Shared<RawProducer>, content: &[u8], limit: Option<usize>) -> Rule {
    let codec = Codec::named(&client.client_ref().setting("compression.codec").unwrap_or_default());
    // Outfall's measure of compression is only close to librdkafka's, so this leaves a margin of 2%.
    let surely_too_large = limit.map_or(usize::MAX, |limit| limit + limit / 50);
    Rule::TooLarge {
        codec,
        plain_bytes: content.len().min(surely_too_large),
        compressed_bytes: codec.compressed_bytes(content).min(surely_too_large),
        limit,
    }
}
