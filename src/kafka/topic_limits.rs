//! The limits that a topic's config puts on records, and whether a timestamp is too old for them.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::ffi::{KafkaClient, RawProducer};
use super::shared::Shared;

/// If the topic's config cannot be read, a timestamp up to this old is still published. Hardly any event
/// topic has a shorter retention.
const UNCHECKED_AGE_MS: i64 = 60 * 60 * 1000;
/// Consumers need time to read a record before it expires. So a record must have this much of the retention
/// left, or a tenth of the retention if that is less.
const TIME_TO_READ_MS: i64 = 60 * 60 * 1000;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// A limit is `None` if the topic does not have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    pub is_compacted: bool,
    /// The largest batch that the topic accepts, after compression.
    pub max_bytes: Option<usize>,
    /// The topic deletes a record whose own timestamp is older than this.
    pub retention_ms: Option<i64>,
    /// The topic refuses a record whose timestamp is older than this.
    pub max_age_ms: Option<i64>,
    /// The topic refuses a record whose timestamp is further in the future than this.
    pub max_lead_ms: Option<i64>,
}

/// Why a timestamp is too old for its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TooOld {
    /// The topic would have refused or deleted the record even when the event was committed, so the event itself is
    /// bad.
    AtCommit { max_age_ms: i64 },
    /// The topic would refuse the record only because it is published late.
    Delayed { max_age_ms: i64 },
    /// The topic would accept the record, and then delete it before consumers can read it.
    Expired { retention_ms: i64 },
    /// The topic's config cannot be read, so the record may or may not be safe.
    Unchecked,
}

impl TooOld {
    /// The fault that stops the connector before it publishes a record with this timestamp.
    pub fn fault(self, topic: &str, age_ms: i64) -> Fault {
        let (effect, remedy) = match self {
            TooOld::Expired { retention_ms } => (
                format!("would delete it at once, since its retention is {}", format_duration(retention_ms)),
                "Raise the topic's retention.ms",
            ),
            TooOld::Delayed { max_age_ms } | TooOld::AtCommit { max_age_ms } => (
                format!("accepts none that is older than {}", format_duration(max_age_ms)),
                "Raise the topic's message.timestamp.before.max.ms",
            ),
            TooOld::Unchecked => (
                "may refuse or delete it, which Outfall cannot tell without the topic's config".to_owned(),
                "Grant the connector DescribeConfigs on the topic",
            ),
        };
        Fault::new(
            Code::Topic,
            format!(
                "an event's timestamp is {} old, and the topic {} {effect}",
                format_duration(age_ms),
                quoted(topic)
            ),
            format!(
                "{remedy}. Or remove `timestamp` and `default_timestamp` from the connector file, so that records \
                 get the time of publishing."
            ),
        )
    }
}

impl TopicLimits {
    /// Returns `None` if this client may not read the topic's config, or the broker does not show it.
    pub(super) async fn read(
        client: &Shared<RawProducer>,
        topic: &str,
    ) -> Result<Option<TopicLimits>, Fault> {
        let name = topic.to_owned();
        match client.call(move |client| client.client_ref().topic_config(&name, READ_TIMEOUT)).await? {
            Ok(config) => Ok(TopicLimits::parse(&config)),
            Err(code @ (Kafka::OperationTimedOut | Kafka::BrokerTransportFailure)) => {
                let action = format!("read the config of the topic {}", quoted(topic));
                Err(client.context().fault(&action, code, ""))
            }
            Err(_) => Ok(None),
        }
    }

    /// Returns `None` if `config` lacks `cleanup.policy`, which means that the broker has hidden the config.
    pub fn parse(config: &BTreeMap<String, String>) -> Option<TopicLimits> {
        let policy = config.get("cleanup.policy")?;
        let uses_record_timestamps =
            config.get("message.timestamp.type").is_none_or(|kind| kind != "LogAppendTime");
        let time_limit = |name: &str| {
            let limit = config.get(name)?.parse::<i64>().ok()?;
            // Kafka writes "no limit" as -1 or as the largest number.
            if uses_record_timestamps && (0..i64::MAX).contains(&limit) { Some(limit) } else { None }
        };
        // Before Kafka 3.6, one setting gave both bounds.
        let max_difference = time_limit("message.timestamp.difference.max.ms");
        Some(TopicLimits {
            is_compacted: policy.contains("compact"),
            max_bytes: config.get("max.message.bytes").and_then(|bytes| bytes.parse().ok()),
            retention_ms: time_limit("retention.ms").filter(|_| policy.contains("delete")),
            max_age_ms: time_limit("message.timestamp.before.max.ms").or(max_difference),
            max_lead_ms: time_limit("message.timestamp.after.max.ms").or(max_difference),
        })
    }
}

/// Returns why a record of this age is too old for the topic, or `None` if it may be published.
/// `age_at_commit_ms` is `None` for a backfilled row, whose commit time is unknown.
pub fn judge_age(limits: Option<TopicLimits>, age_ms: i64, age_at_commit_ms: Option<i64>) -> Option<TooOld> {
    let Some(limits) = limits else {
        return if age_ms > UNCHECKED_AGE_MS { Some(TooOld::Unchecked) } else { None };
    };
    let readable_age_ms =
        limits.retention_ms.map(|retention| retention - (retention / 10).min(TIME_TO_READ_MS));
    let max_age_ms = [limits.max_age_ms, readable_age_ms].into_iter().flatten().min()?;
    if age_ms <= max_age_ms {
        return None;
    }
    if age_at_commit_ms.is_some_and(|age| age > max_age_ms) {
        return Some(TooOld::AtCommit { max_age_ms });
    }
    match limits.retention_ms {
        Some(retention_ms) if readable_age_ms == Some(max_age_ms) => Some(TooOld::Expired { retention_ms }),
        _ => Some(TooOld::Delayed { max_age_ms }),
    }
}

/// Milliseconds since 1970, as in a record's timestamp.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// Formats a length of time in the largest unit that gives at least 2, such as "60 minutes" or "7 days".
pub fn format_duration(milliseconds: i64) -> String {
    let units = [(86_400_000, "days"), (3_600_000, "hours"), (60_000, "minutes"), (1000, "seconds")];
    match units.into_iter().find(|(length, _)| milliseconds >= 2 * length) {
        Some((length, unit)) => {
            format!("{:.1} {unit}", milliseconds as f64 / length as f64).replace(".0 ", " ")
        }
        None => format!("{milliseconds} ms"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limits of a topic that deletes its records after 100 ms, with `changes` applied to its config.
    fn limits(changes: &str) -> Option<TopicLimits> {
        let text = format!(
            "cleanup.policy=delete retention.ms=100 message.timestamp.type=CreateTime \
             message.timestamp.before.max.ms=9223372036854775807 {changes}"
        );
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        TopicLimits::parse(&pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn an_age_is_judged_by_what_the_topic_would_do_with_it() {
        let expired = Some(TooOld::Expired { retention_ms: 100 });
        let delayed = Some(TooOld::Delayed { max_age_ms: 50 });
        let bound = "message.timestamp.before.max.ms=50";
        for (changes, age_ms, at_commit_ms, expected) in [
            ("", 90, Some(0), None),
            ("", 91, Some(0), expired),
            ("", 91, Some(91), Some(TooOld::AtCommit { max_age_ms: 90 })),
            ("", 101, Some(0), expired),
            ("", 101, None, expired),
            ("cleanup.policy=compact,delete", 101, Some(0), expired),
            ("cleanup.policy=compact", 101, Some(0), None),
            ("retention.ms=-1", i64::MAX, Some(0), None),
            ("message.timestamp.type=LogAppendTime message.timestamp.before.max.ms=50", 101, Some(0), None),
            (bound, 50, Some(50), None),
            (bound, 51, Some(50), delayed),
            (bound, 101, None, delayed),
            (bound, 101, Some(51), Some(TooOld::AtCommit { max_age_ms: 50 })),
            ("message.timestamp.difference.max.ms=50", 51, Some(0), delayed),
        ] {
            assert_eq!(judge_age(limits(changes), age_ms, at_commit_ms), expected, "{changes} {age_ms}");
        }
    }

    #[test]
    fn without_the_config_only_a_recent_timestamp_passes() {
        let hidden = TopicLimits::parse(&BTreeMap::new());
        assert_eq!(judge_age(hidden, UNCHECKED_AGE_MS, None), None);
        assert_eq!(judge_age(hidden, UNCHECKED_AGE_MS + 1, None), Some(TooOld::Unchecked));
    }

    #[test]
    fn a_duration_is_formatted_in_a_suitable_unit() {
        let spans = [1999, 2500, 3_600_000, 604_800_000].map(format_duration);
        assert_eq!(spans, ["1999 ms", "2.5 seconds", "60 minutes", "7 days"]);
    }
}
