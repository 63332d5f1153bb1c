//! What may be asked of the route map, and the rules for its names.

use std::collections::BTreeSet;

use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::{Deserialize, Serialize};

use super::ledger::{Sandbox, State};

const MAX_TOPICS: usize = 100;
const MAX_KEYS: usize = 100;
pub const DEFAULT_TTL_SECONDS: u32 = 2 * 3600;
/// Kafka forgets an empty group's offsets after seven days.
const MAX_TTL_SECONDS: u32 = 6 * 86_400;
const MAX_DRAIN_SECONDS: u32 = 3600;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Creation {
    pub name: String,
    pub topics: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    pub ttl_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    pub ttl_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub drain_seconds: Option<u32>,
}

fn require(holds: bool, cause: impl FnOnce() -> String, fix: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::new(Code::File, cause(), fix)) }
}

/// It is a group's name, which Kafka has no rule for.
pub fn require_service(name: &str) -> Result<(), Fault> {
    let is_legal =
        (1..=150).contains(&name.len()) && !name.contains(char::is_control) && !matches!(name, "." | "..");
    require(
        is_legal,
        || format!("{} is not a service's name", quoted(name)),
        "Use the baseline's consumer group: at most 150 bytes.",
    )
}

pub fn require_topics(topics: &BTreeSet<String>) -> Result<(), Fault> {
    require(
        (1..=MAX_TOPICS).contains(&topics.len()),
        || format!("{} topics are named", topics.len()),
        "Name from 1 to 100.",
    )?;
    topics.iter().try_for_each(|topic| {
        require(
            check_topic_name(topic.as_bytes()).is_ok(),
            || format!("{} is not a topic's name", quoted(topic)),
            "Name each topic in full.",
        )
    })
}

impl Creation {
    /// With a new id. A mirrored one has no end.
    pub(super) fn sandbox(&self, service: &str, is_mirrored: bool, now: i64) -> Result<Sandbox, Fault> {
        let Creation { name, topics, keys, ttl_seconds } = self.clone();
        let is_legal = name.len() <= 63 && check_topic_name(name.as_bytes()).is_ok();
        require(
            is_legal,
            || format!("{} is not a sandbox's name", quoted(&name)),
            "Use at most 63 letters, digits, '.', '_' and '-'.",
        )?;
        require_topics(&topics)?;
        require(
            (1..=MAX_KEYS).contains(&keys.len()),
            || format!("{} keys are named", keys.len()),
            "Name from 1 to 100.",
        )?;
        // Beyond ASCII, the kits' languages could disagree on whether two keys are equal.
        for key in &keys {
            let is_legal = (1..=128).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_graphic());
            require(
                is_legal,
                || format!("the key {} cannot be claimed", quoted(key)),
                "Use at most 128 ASCII characters, and no space.",
            )?;
        }
        let (id, until) =
            (format!("{name}-{:012x}", fastrand::u64(..1 << 48)), Renewal { ttl_seconds }.until(now)?);
        let (group, until) = (format!("{service}.{id}"), (!is_mirrored).then_some(until));
        Ok(Sandbox {
            id,
            name,
            service: service.to_owned(),
            group,
            state: State::Open,
            topics,
            keys,
            until,
            is_mirrored,
        })
    }
}

impl Renewal {
    pub(super) fn until(&self, now: i64) -> Result<i64, Fault> {
        let ttl = self.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS);
        require(
            (1..=MAX_TTL_SECONDS).contains(&ttl),
            || format!("a life of {ttl} s is out of range"),
            "Give a --ttl from 1s to 6d.",
        )?;
        // The present second has partly passed.
        Ok(now + 1 + i64::from(ttl))
    }
}

impl Release {
    pub(super) fn until(&self, now: i64) -> Result<i64, Fault> {
        let Some(drain) = self.drain_seconds else { return Ok(now + super::ledger::DEFAULT_DRAIN_SECONDS) };
        require(
            drain <= MAX_DRAIN_SECONDS,
            || format!("a drain of {drain} s is too long"),
            "Give a --drain of at most 1h.",
        )?;
        Ok(now + i64::from(drain) + i64::from(drain > 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_has_a_name_that_a_url_can_reach() {
        for name in ["billing", "a/b c", "...", ".a", &"é".repeat(75)] {
            assert!(require_service(name).is_ok(), "{name}");
        }
        for name in ["", ".", "..", "a\nb", &"é".repeat(76)] {
            assert!(require_service(name).is_err(), "{name}");
        }
    }
}
