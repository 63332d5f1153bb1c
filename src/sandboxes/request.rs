//! The bodies of the route map's requests, and the limits on their names and times.

use std::collections::BTreeSet;

use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::{Deserialize, Serialize};

use super::ledger::{DEFAULT_DRAIN_SECONDS, Findings, Sandbox, State};

const MAX_TOPICS: usize = 100;
const MAX_KEYS: usize = 100;
const MAX_SERVICE_BYTES: usize = 150;
const MAX_NAME_BYTES: usize = 63;
const MAX_KEY_BYTES: usize = 128;
pub const DEFAULT_TTL_SECONDS: u32 = 2 * 3600;
/// Kafka deletes an empty group's offsets after seven days.
const MAX_TTL_SECONDS: u32 = 6 * 86_400;
const MAX_DRAIN_SECONDS: u32 = 3600;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    pub name: String,
    pub topics: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    pub ttl_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RenewRequest {
    pub ttl_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReleaseRequest {
    pub drain_seconds: Option<u32>,
}

fn invalid(cause: String, fix: impl Into<String>) -> Fault {
    Fault::new(Code::File, cause, fix.into())
}

/// A service is named after a consumer group, and Kafka allows any group name. This only rejects the names that
/// are too long, cannot be printed, or cannot be a segment of a URL's path.
pub fn validate_service(name: &str) -> Result<(), Fault> {
    let is_valid = (1..=MAX_SERVICE_BYTES).contains(&name.len())
        && !name.contains(char::is_control)
        && !matches!(name, "." | "..");
    if !is_valid {
        return Err(invalid(
            format!("{} is not a service's name", quoted(name)),
            format!(
                "Use the name of the baseline's consumer group. It can have at most {MAX_SERVICE_BYTES} bytes."
            ),
        ));
    }
    Ok(())
}

pub fn validate_topics(topics: &BTreeSet<String>) -> Result<(), Fault> {
    if !(1..=MAX_TOPICS).contains(&topics.len()) {
        return Err(invalid(
            format!("the request names {} topics", topics.len()),
            format!("Name from 1 to {MAX_TOPICS} topics."),
        ));
    }
    for topic in topics {
        if check_topic_name(topic.as_bytes()).is_err() {
            return Err(invalid(
                format!("{} is not a topic's name", quoted(topic)),
                "Name each topic in full.",
            ));
        }
    }
    Ok(())
}

fn validate_sandbox_name(name: &str) -> Result<(), Fault> {
    if name.len() > MAX_NAME_BYTES || check_topic_name(name.as_bytes()).is_err() {
        return Err(invalid(
            format!("{} is not a sandbox's name", quoted(name)),
            format!("Use at most {MAX_NAME_BYTES} letters, digits, '.', '_' and '-'."),
        ));
    }
    Ok(())
}

fn validate_keys(keys: &BTreeSet<String>) -> Result<(), Fault> {
    if !(1..=MAX_KEYS).contains(&keys.len()) {
        return Err(invalid(
            format!("the request names {} keys", keys.len()),
            format!("Name from 1 to {MAX_KEYS} keys."),
        ));
    }
    for key in keys {
        // Beyond ASCII, the kits' languages could disagree on whether two keys are equal.
        let is_valid =
            (1..=MAX_KEY_BYTES).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
        if !is_valid {
            return Err(invalid(
                format!("the key {} cannot be claimed", quoted(key)),
                format!("Use at most {MAX_KEY_BYTES} ASCII characters, and no space."),
            ));
        }
    }
    Ok(())
}

impl CreateRequest {
    /// Validates the request, and returns the sandbox that it asks for, with a new id.
    pub(super) fn to_sandbox(&self, service: &str, now: i64) -> Result<Sandbox, Fault> {
        let CreateRequest { name, topics, keys, ttl_seconds } = self.clone();
        validate_sandbox_name(&name)?;
        validate_topics(&topics)?;
        validate_keys(&keys)?;
        let expires_at = RenewRequest { ttl_seconds }.expires_at(now)?;
        let id = format!("{name}-{:012x}", fastrand::u64(..1 << 48));
        Ok(Sandbox {
            group: format!("{service}.{id}"),
            id,
            name,
            service: service.to_owned(),
            state: State::Open,
            topics,
            keys,
            until: Some(expires_at),
            is_mirrored: false,
            findings: Findings::default(),
        })
    }
}

impl RenewRequest {
    /// Validates the TTL, and returns when it ends, in Unix seconds.
    pub(super) fn expires_at(&self, now: i64) -> Result<i64, Fault> {
        let ttl = self.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS);
        if !(1..=MAX_TTL_SECONDS).contains(&ttl) {
            return Err(invalid(format!("a TTL of {ttl} s is out of range"), "Give a --ttl from 1s to 6d."));
        }
        Ok(at_least_after(now, ttl))
    }
}

impl ReleaseRequest {
    /// Validates the drain, and returns when it ends, in Unix seconds.
    pub(super) fn drain_until(&self, now: i64) -> Result<i64, Fault> {
        match self.drain_seconds {
            None => Ok(now + DEFAULT_DRAIN_SECONDS),
            Some(0) => Ok(now),
            Some(drain @ ..=MAX_DRAIN_SECONDS) => Ok(at_least_after(now, drain)),
            Some(drain) => {
                Err(invalid(format!("a drain of {drain} s is too long"), "Give a --drain of at most 1h."))
            }
        }
    }
}

/// A time that is at least `seconds` away. `now` is rounded down, so this adds one more second.
fn at_least_after(now: i64, seconds: u32) -> i64 {
    now + i64::from(seconds) + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_name_must_fit_in_the_path_of_a_url() {
        for name in ["billing", "a/b c", "...", ".a", &"é".repeat(75)] {
            assert!(validate_service(name).is_ok(), "{name}");
        }
        for name in ["", ".", "..", "a\nb", &"é".repeat(76)] {
            assert!(validate_service(name).is_err(), "{name}");
        }
    }
}
