//! Which parts a processor has, and their limits.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnGap {
    /// Warn once the time-out has passed, and wait on.
    #[default]
    Wait,
    Skip,
    /// Stop the processor.
    Fail,
}

/// Write it as `Options { inbox: true, ..Options::default() }`, since it may gain fields.
#[derive(Clone, Debug)]
pub struct Options {
    /// Drops an event whose id has been handled.
    pub inbox: bool,
    /// Lets each deliberate replay through the inbox once.
    pub replays: bool,
    /// Hands out each entity's events in the order of their `sequence` header.
    pub guard: bool,
    /// An entity's first number. `None`: whichever comes first, as always in a sandbox.
    pub first: Option<u32>,
    pub on_gap: OnGap,
    pub gap_timeout: Duration,
    pub workers: usize,
    pub attempts: u32,
    /// The pause after the first failure. It doubles with each, up to `max_backoff`.
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// `None`: the last failure stops the processor.
    pub dead_letter_topic: Option<String>,
    pub max_in_flight: usize,
    pub max_in_flight_bytes: usize,
    pub max_parked: u64,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            inbox: false,
            replays: false,
            guard: false,
            first: Some(1),
            on_gap: OnGap::Wait,
            gap_timeout: Duration::from_secs(60),
            workers: 1,
            attempts: 5,
            backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(10),
            dead_letter_topic: None,
            max_in_flight: 1000,
            max_in_flight_bytes: 64 << 20,
            max_parked: 100_000,
        }
    }
}

impl Options {
    pub fn pause_after(&self, failures: u32) -> Duration {
        self.backoff.saturating_mul(1 << failures.saturating_sub(1).min(30)).min(self.max_backoff)
    }

    pub(super) fn needs_tables(&self) -> bool {
        self.inbox || self.guard || self.dead_letter_topic.is_some()
    }

    pub(super) fn check(&self, topics: &[String]) -> Result<(), String> {
        let zeros = [
            ("workers", self.workers == 0),
            ("attempts", self.attempts == 0),
            ("max_in_flight", self.max_in_flight == 0),
            ("max_in_flight_bytes", self.max_in_flight_bytes == 0),
            ("max_parked", self.max_parked == 0),
        ];
        if let Some((name, _)) = zeros.into_iter().find(|(_, is_zero)| *is_zero) {
            Err(format!("{name} must be at least 1."))
        } else if self.gap_timeout.max(self.max_backoff) > Duration::from_secs(1_000_000_000) {
            Err("gap_timeout and max_backoff must not be endless.".into())
        } else if self.replays && !self.inbox {
            Err("replays are let through by the inbox. Switch that on too.".into())
        } else if self.dead_letter_topic.as_ref().is_some_and(|topic| topics.contains(topic)) {
            Err("the dead-letter topic is among those that are read. Give it one of its own.".into())
        } else {
            Ok(())
        }
    }
}
