//! What a topic's config says about the records that it takes and keeps.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::ffi::{self, RawProducer};
use super::threads::Shared;

/// Where the config cannot be read, a timestamp up to this old is still published. Hardly any topic of
/// events has a shorter retention.
const UNCHECKED_AGE_MS: i64 = 60 * 60 * 1000;
/// Consumers need time to read a record. It must have a tenth of the retention left, or this much.
const TIME_TO_READ_MS: i64 = 60 * 60 * 1000;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// A limit of `None` is one that the topic does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    pub is_compacted: bool,
    /// The size of a batch, after compression.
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
    /// The topic would have refused or deleted it even at its commit, so the event itself is bad.
    AtCommit { max_age_ms: i64 },
    /// The topic would refuse it because it is published late.
    Delayed { max_age_ms: i64 },
    /// The topic would take it, and then delete it.
    Expired { retention_ms: i64 },
    /// The topic's config cannot be read, so nobody can tell.
    Unchecked,
}

impl TooOld {
    /// The fault that stops the connector before it publishes a record with this timestamp.
    pub fn fault(self, topic: &str, age_ms: i64) -> Fault {
        let (effect, remedy) = match self {
            TooOld::Expired { retention_ms } => (
                format!("would delete it at once, since its retention is {}", span(retention_ms)),
                "Raise the topic's retention.ms",
            ),
            TooOld::Delayed { max_age_ms } | TooOld::AtCommit { max_age_ms } => (
                format!("accepts none that is older than {}", span(max_age_ms)),
                "Raise the topic's message.timestamp.before.max.ms",
            ),
            TooOld::Unchecked => (
                "may refuse or delete it, which Outfall cannot tell without the topic's config".to_owned(),
                "Grant the connector DescribeConfigs on the topic",
            ),
        };
        Fault::new(
            Code::Topic,
            format!("an event's timestamp is {} old, and the topic {} {effect}", span(age_ms), quoted(topic)),
            format!(
                "{remedy}. Or remove `timestamp` and `default_timestamp` from the connector file, so that records \
                 get the time of publishing."
            ),
        )
    }
}

impl TopicLimits {
    /// `None`: this client may not see the topic's config, or the broker does not show it.
    pub(super) async fn read(
        native: &Shared<RawProducer>,
        topic: &str,
    ) -> Result<Option<TopicLimits>, Fault> {
        let name = topic.to_owned();
        match native.call(move |native| ffi::topic_config(native.client(), &name, READ_TIMEOUT)).await? {
            Ok(config) => Ok(TopicLimits::parse(&config)),
            Err(code @ (Kafka::OperationTimedOut | Kafka::BrokerTransportFailure)) => {
                let doing = format!("read the config of the topic {}", quoted(topic));
                Err(native.client().context().fault(&doing, code, ""))
            }
            Err(_) => Ok(None),
        }
    }

    /// `None`: the config is not shown.
    pub fn parse(config: &BTreeMap<String, String>) -> Option<TopicLimits> {
        let policy = config.get("cleanup.policy")?;
        let uses_own_time = config.get("message.timestamp.type").is_none_or(|kind| kind != "LogAppendTime");
        let time_limit = |name: &str| {
            let limit = config.get(name)?.parse::<i64>().ok()?;
            (uses_own_time && (0..i64::MAX).contains(&limit)).then_some(limit)
        };
        // Before Kafka 3.6, one setting gave both bounds.
        let either_way = time_limit("message.timestamp.difference.max.ms");
        Some(TopicLimits {
            is_compacted: policy.contains("compact"),
            max_bytes: config.get("max.message.bytes").and_then(|bytes| bytes.parse().ok()),
            retention_ms: time_limit("retention.ms").filter(|_| policy.contains("delete")),
            max_age_ms: time_limit("message.timestamp.before.max.ms").or(either_way),
            max_lead_ms: time_limit("message.timestamp.after.max.ms").or(either_way),
        })
    }
}

/// `age_at_commit_ms` is `None` for a backfilled row, whose commit time is unknown.
pub fn judge_age(limits: Option<TopicLimits>, age_ms: i64, age_at_commit_ms: Option<i64>) -> Option<TooOld> {
    let Some(limits) = limits else {
        return (age_ms > UNCHECKED_AGE_MS).then_some(TooOld::Unchecked);
    };
    let kept_age_ms = limits.retention_ms.map(|retention| retention - (retention / 10).min(TIME_TO_READ_MS));
    let max_age_ms = limits.max_age_ms.into_iter().chain(kept_age_ms).min().filter(|max| age_ms > *max)?;
    Some(match limits.retention_ms {
        _ if age_at_commit_ms.is_some_and(|age| age > max_age_ms) => TooOld::AtCommit { max_age_ms },
        Some(retention_ms) if kept_age_ms == Some(max_age_ms) => TooOld::Expired { retention_ms },
        _ => TooOld::Delayed { max_age_ms },
    })
}

/// Milliseconds since 1970, as in a record's timestamp.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// A length of time, in the largest unit of which it has two.
pub fn span(milliseconds: i64) -> String {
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

    /// From changes to a topic that deletes its records after 100 ms.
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
    fn a_span_is_given_in_a_fitting_unit() {
        let spans = [1999, 2500, 3_600_000, 604_800_000].map(span);
        assert_eq!(spans, ["1999 ms", "2.5 seconds", "60 minutes", "7 days"]);
    }
}
