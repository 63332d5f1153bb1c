//! Remembers why a topic refused an event, so that similar events need not be sent.
//!
//! Each refusal by a broker costs a new run. Once the rule behind it is known, the reader turns similar events
//! into dead letters directly. An operator may change a topic's config at any time, so a rule expires: it applies
//! only to the rest of its Postgres transaction, and to other events for a few seconds. A request to retry dead
//! letters ends it at once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use outfall_core::event::{Event, Position};
use outfall_core::text::{format_bytes, quoted};

use crate::kafka::ffi::Codec;
use crate::kafka::topic_limits::{format_duration, now_ms};

const RULE_LIFETIME: Duration = Duration::from_secs(10);
/// With more rules than this, the oldest one is forgotten.
const MAX_RULES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The topic is compacted, so it refuses an event without a key.
    NeedsKey,
    /// The topic holds the state of Outfall or of Kafka, so no event may go there.
    Reserved,
    /// The topic refuses an event that reaches both sizes. Both must be reached, because a topic may compress
    /// records again with a codec of its own. `limit` is the topic's `max.message.bytes`, if that can be read.
    TooLarge { codec: Codec, plain_bytes: usize, compressed_bytes: usize, limit: Option<usize> },
    /// The topic refuses a timestamp that is this far in the future, or further.
    TooFarAhead { lead_ms: i64 },
    /// The topic refuses or deletes an event whose timestamp was already older than this at its commit.
    TooOld { max_age_ms: i64 },
}

impl Rule {
    /// Whether the topic would refuse the event.
    fn refuses(self, event: Event<'_>, now_ms: i64) -> bool {
        let timestamp_ms = event.timestamp_ms();
        let commit_time_ms = event.commit_time_ms();
        match self {
            Rule::NeedsKey => event.key().is_none(),
            Rule::Reserved => true,
            Rule::TooLarge { codec, plain_bytes, compressed_bytes, .. } => {
                // This cheap test spares most events the copy and the compression.
                if event.size_bytes() < plain_bytes {
                    return false;
                }
                let content = content(event.key(), event.value(), event.headers());
                content.len() >= plain_bytes && codec.compressed_bytes(&content) >= compressed_bytes
            }
            Rule::TooFarAhead { lead_ms } => {
                timestamp_ms.is_some_and(|ms| ms.saturating_sub(now_ms) >= lead_ms)
            }
            Rule::TooOld { max_age_ms } => {
                !event.position().is_backfill()
                    && timestamp_ms
                        .is_some_and(|ms| commit_time_ms.min(now_ms).saturating_sub(ms) > max_age_ms)
            }
        }
    }

    /// Returns why `topic` refuses an event of `bytes`, and the fix.
    pub fn explain(self, topic: &[u8], bytes: usize) -> (String, &'static str) {
        let topic = quoted(topic);
        match self {
            Rule::Reserved => (
                format!(
                    "its topic would be {topic}, which is reserved for the records of Outfall or of Kafka"
                ),
                "Start `topic` with a prefix, such as \"outbox.event.\".",
            ),
            Rule::NeedsKey => (
                format!("its key is NULL, and the topic {topic} refuses it"),
                "A compacted topic takes no NULL key. Give such events a key, or change the topic's cleanup.policy.",
            ),
            Rule::TooLarge { limit, .. } => {
                let limit = limit.map_or(String::new(), |limit| format!(" ({})", format_bytes(limit as u64)));
                (
                    format!(
                        "at {} it is larger than the topic {topic} accepts{limit}",
                        format_bytes(bytes as u64)
                    ),
                    "Raise that topic's max.message.bytes.",
                )
            }
            Rule::TooFarAhead { .. } => (
                format!("its timestamp is further in the future than the topic {topic} accepts"),
                "Raise that topic's message.timestamp.after.max.ms.",
            ),
            Rule::TooOld { max_age_ms } => (
                format!(
                    "its timestamp is older than the topic {topic} accepts or keeps ({})",
                    format_duration(max_age_ms)
                ),
                "Raise that topic's retention.ms or message.timestamp.before.max.ms.",
            ),
        }
    }
}

/// Joins a record's key, value and headers into one buffer, so that its size can be measured.
pub fn content<'a>(
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
) -> Vec<u8> {
    let headers = headers.flat_map(|(name, value)| [Some(name), value]);
    [key, value].into_iter().chain(headers).flatten().collect::<Vec<_>>().concat()
}

/// The rules that a connector has learned. Its runs and their readers share them.
#[derive(Clone, Default)]
pub struct TopicRules(Arc<Mutex<Vec<LearnedRule>>>);

struct LearnedRule {
    topic: String,
    rule: Rule,
    /// The position of the event that was refused.
    position: Position,
    learned_at: Instant,
}

impl LearnedRule {
    fn applies(&self, topic: &[u8], position: Position) -> bool {
        self.topic.as_bytes() == topic
            && (self.position.commit_lsn == position.commit_lsn || self.learned_at.elapsed() < RULE_LIFETIME)
    }
}

impl TopicRules {
    fn lock(&self) -> MutexGuard<'_, Vec<LearnedRule>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that `topic` refused the event at `position` by this rule.
    pub fn learn(&self, topic: &str, rule: Rule, position: Position) {
        let mut rules = self.lock();
        rules.retain(|learned| learned.applies(learned.topic.as_bytes(), position));
        if rules.len() == MAX_RULES {
            rules.remove(0);
        }
        rules.push(LearnedRule { topic: topic.to_owned(), rule, position, learned_at: Instant::now() });
    }

    /// Forgets the rules that were learned before the retry request at `position`. A rule that was learned
    /// from the retry itself stays.
    pub fn forget_before(&self, position: Position) {
        self.lock().retain(|learned| learned.position.commit_lsn >= position.commit_lsn);
    }

    /// If a rule says that the event's topic would refuse the event, returns the reason.
    pub fn refusal(&self, event: Event<'_>) -> Option<String> {
        let rules = self.lock();
        let mut applicable =
            rules.iter().rev().filter(|learned| learned.applies(event.topic(), event.position()));
        let broken = applicable.find(|learned| learned.rule.refuses(event, now_ms()))?;
        Some(broken.rule.explain(event.topic(), event.size_bytes()).0)
    }
}

#[cfg(test)]
mod tests {
    use outfall_core::event::{Batch, Lsn};

    use super::*;

    fn at(commit_lsn: u64) -> Position {
        Position { generation: 1, commit_lsn: Lsn(commit_lsn), change_lsn: Lsn(1), index: 0 }
    }

    /// One event without a key, for the topic `t`.
    fn keyless(position: Position, value: &[u8], timestamp_ms: i64) -> Batch {
        let mut batch = Batch::default();
        let mut event = batch.start_event(0, position, 500);
        event.timestamp(Some(timestamp_ms).filter(|ms| *ms != 0));
        event.topic(|out| std::io::Write::write_all(out, b"t")).unwrap();
        event.value(|out| std::io::Write::write_all(out, value)).unwrap();
        event.finish();
        batch
    }

    #[test]
    fn a_rule_refuses_only_what_the_topic_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..1000).map(|_| random.u8(..)).collect();
        let large =
            Rule::TooLarge { codec: Codec::Lz4, plain_bytes: 1000, compressed_bytes: 900, limit: None };
        let ahead = Rule::TooFarAhead { lead_ms: 50 };
        let old = Rule::TooOld { max_age_ms: 50 };
        // Each event commits at 500, and the time is 1000.
        for (rule, value, timestamp_ms, expected) in [
            (Rule::NeedsKey, &b""[..], 0, true),
            (Rule::Reserved, b"", 0, true),
            (large, &noise, 0, true),
            (large, &noise[..999], 0, false),
            (large, &[b'x'; 5000], 0, false),
            (ahead, b"", 1049, false),
            (ahead, b"", 1050, true),
            (old, b"", 0, false),
            (old, b"", 450, false),
            (old, b"", 449, true),
        ] {
            let batch = keyless(at(1), value, timestamp_ms);
            let refuses = rule.refuses(batch.last_event().unwrap(), 1000);
            assert_eq!(refuses, expected, "{rule:?} {} {timestamp_ms}", value.len());
        }
    }

    #[test]
    fn a_rule_ends_with_a_later_retry_or_with_its_time_and_transaction() {
        let rules = TopicRules::default();
        let refuses =
            |commit_lsn| rules.refusal(keyless(at(commit_lsn), b"", 0).last_event().unwrap()).is_some();
        rules.learn("other", Rule::NeedsKey, at(10));
        assert!(!refuses(10));
        rules.learn("t", Rule::NeedsKey, at(10));
        rules.forget_before(at(10));
        assert!(refuses(10) && refuses(20));
        for learned in rules.lock().iter_mut() {
            learned.learned_at -= RULE_LIFETIME;
        }
        assert!(refuses(10) && !refuses(20));
        rules.forget_before(at(11));
        assert!(!refuses(10));
    }
}
