//! The options of a processor, and their validation.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What the sequence guard does when a sequence number is still missing after [`Options::gap_timeout`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnGap {
    /// Log one warning, and keep waiting.
    #[default]
    Wait,
    /// Continue without the missing event.
    Skip,
    /// Stop the processor.
    Fail,
}

/// The features and limits of a [`Processor`](crate::Processor).
///
/// Write `Options { inbox: true, ..Options::default() }`, because later versions may add fields.
#[derive(Clone, Debug)]
pub struct Options {
    /// Drops an event whose `id` header was already processed. Off by default.
    pub inbox: bool,
    /// Lets each replay from `outfall replay` through the inbox once. Needs `inbox`. Off by default.
    pub replays: bool,
    /// Processes each entity's events in the order of their `sequence` header. Off by default.
    pub guard: bool,
    /// The first sequence number of an entity, 1 by default. With `None`, the guard starts at the first
    /// number that arrives, as it always does in a sandbox.
    pub first: Option<u32>,
    /// What the guard does after `gap_timeout`. By default it keeps waiting.
    pub on_gap: OnGap,
    /// How long the guard waits for a missing sequence number before `on_gap` applies. The default is 60 s.
    pub gap_timeout: Duration,
    /// How many events are processed in parallel, each with its own database connection. The default is 1.
    pub workers: usize,
    /// How many times the handler is tried for one event. The default is 5.
    pub attempts: u32,
    /// The pause after an event's first failure, which doubles after each further one. The default is 100 ms.
    pub backoff: Duration,
    /// The longest pause between two attempts. The default is 10 s.
    pub max_backoff: Duration,
    /// The topic for events that fail on their last attempt, which must exist. With `None`, the default, such
    /// a failure stops the processor.
    pub dead_letter_topic: Option<String>,
    /// Reading pauses while this many records are read but not finished. The default is 1,000.
    pub max_in_flight: usize,
    /// Reading pauses while the unfinished records have this many bytes. The default is 64 MiB.
    pub max_in_flight_bytes: usize,
    /// The processor stops if it would park more events than this. The default is 100,000.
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
    /// Returns the pause before the next attempt at an event that has failed `failures` times.
    pub fn pause_after(&self, failures: u32) -> Duration {
        let doublings = failures.saturating_sub(1).min(30);
        self.backoff.saturating_mul(1 << doublings).min(self.max_backoff)
    }

    pub(super) fn needs_database(&self) -> bool {
        self.inbox || self.guard || self.dead_letter_topic.is_some()
    }

    pub(super) fn validate(&self, topics: &[String]) -> Result<(), String> {
        let counts = [
            ("workers", self.workers == 0),
            ("attempts", self.attempts == 0),
            ("max_in_flight", self.max_in_flight == 0),
            ("max_in_flight_bytes", self.max_in_flight_bytes == 0),
            ("max_parked", self.max_parked == 0),
        ];
        if let Some((name, _)) = counts.into_iter().find(|(_, is_zero)| *is_zero) {
            Err(format!("{name} must be at least 1."))
        } else if self.gap_timeout.max(self.max_backoff) > Duration::from_secs(1_000_000_000) {
            Err("gap_timeout and max_backoff must be at most 1,000,000,000 seconds.".into())
        } else if self.replays && !self.inbox {
            Err("the replays option needs the inbox. Enable the inbox too.".into())
        } else if self.dead_letter_topic.as_ref().is_some_and(|topic| topics.contains(topic)) {
            Err("the consumer reads its own dead-letter topic. Use a separate topic.".into())
        } else {
            Ok(())
        }
    }
}
