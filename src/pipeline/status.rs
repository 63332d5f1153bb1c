//! What a connector is doing. A run writes this one value, and health, metrics and `status` read it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;
use serde::{Deserialize, Serialize};

use super::checkpoint_store::Durable;
use super::traffic::HotKey;
use crate::kafka::effective_settings::EffectiveSettings;
use crate::postgres::catalog::slot;

/// Postgres is asked for a sign of life every 2 s.
const READY_SILENCE: Duration = Duration::from_secs(10);
/// Longer than any wait that has a time-out.
const WEDGED_SILENCE: Duration = Duration::from_secs(20 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    /// Another instance holds the slot.
    Standby,
    Backfilling,
    Streaming,
    /// A fault that should pass ended the last run.
    Retrying,
    /// A fault that needs a person did.
    Failed,
    /// It was paused or stopped through the API.
    Paused,
    Stopped,
}

impl State {
    pub const ALL: [State; 8] = [
        State::Starting,
        State::Standby,
        State::Backfilling,
        State::Streaming,
        State::Retrying,
        State::Failed,
        State::Paused,
        State::Stopped,
    ];

    pub fn name(self) -> &'static str {
        match self {
            State::Starting => "starting",
            State::Standby => "standby",
            State::Backfilling => "backfilling",
            State::Streaming => "streaming",
            State::Retrying => "retrying",
            State::Failed => "failed",
            State::Paused => "paused",
            State::Stopped => "stopped",
        }
    }

    pub fn is_publishing(self) -> bool {
        matches!(self, State::Backfilling | State::Streaming)
    }
}

#[derive(Clone, Debug)]
pub struct Status {
    pub state: State,
    /// It stays until a run gets past it.
    pub fault: Option<Fault>,
    /// By the name of the fault's code.
    pub fault_counts: BTreeMap<&'static str, u64>,
    pub events_published: u64,
    pub bytes_published: u64,
    pub commits: u64,
    /// Over the last few seconds.
    pub events_per_second: f64,
    pub backfill_done: u64,
    pub backfill_remaining: u64,
    pub durable: Option<Durable>,
    /// This run has taken the tables of dead letters over.
    pub uses_letters: bool,
    /// The events that wait there, bad and held.
    pub dead_letters: u64,
    pub unsigned_messages: u64,
    /// Why the watch cannot look at Postgres, while it cannot.
    pub watch_failure: Option<String>,
    pub rows_cleaned: u64,
    pub is_cleanup_failing: bool,
    pub hot_keys: Vec<HotKey>,
    /// By topic.
    pub skews: Vec<(String, f64)>,
    /// Those that it has published to since the worker last took note.
    pub topics: BTreeSet<String>,
    pub slot: Option<slot::SlotState>,
    /// Of the latest run's producer.
    pub kafka_settings: Option<Arc<EffectiveSettings>>,
    /// When something from Postgres was last dealt with.
    pub active_at: Instant,
    /// All that was committed before this time is published. `None`: not known.
    pub published_through: Option<SystemTime>,
    pub is_caught_up: bool,
}

impl Status {
    pub fn is_ready(&self) -> bool {
        let is_active = self.state.is_publishing() || self.state == State::Standby;
        self.state == State::Paused || (is_active && self.active_at.elapsed() < READY_SILENCE)
    }

    /// False only where a restart of the process might help.
    pub fn is_live(&self) -> bool {
        self.state != State::Streaming || self.active_at.elapsed() < WEDGED_SILENCE
    }

    pub fn lag(&self) -> Option<Duration> {
        match self.published_through {
            _ if self.state == State::Standby => None,
            _ if self.is_caught_up && self.is_ready() => Some(Duration::ZERO),
            through => Some(through?.elapsed().unwrap_or_default()),
        }
    }

    pub fn enter(&mut self, state: State) {
        if state.is_publishing() || matches!(state, State::Standby | State::Paused) {
            self.fault = None;
        }
        if matches!(state, State::Standby | State::Paused) {
            (self.published_through, self.dead_letters, self.is_cleanup_failing) = (None, 0, false);
            self.watch_failure = None;
            (self.hot_keys, self.skews) = Default::default();
        }
        (self.state, self.active_at, self.is_caught_up, self.events_per_second) =
            (state, Instant::now(), false, 0.0);
    }

    pub fn fail(&mut self, state: State, fault: Fault) {
        self.enter(state);
        *self.fault_counts.entry(fault.code.name()).or_default() += 1;
        self.fault = Some(fault);
    }

    pub fn follow_backfill(&mut self, checkpoint: &Checkpoint) {
        (self.backfill_done, self.backfill_remaining) =
            (checkpoint.backfill.done, checkpoint.old_rows_left());
    }
}

#[derive(Clone, Debug)]
pub struct SharedStatus(Arc<Mutex<Status>>);

impl Default for SharedStatus {
    fn default() -> SharedStatus {
        SharedStatus(Arc::new(Mutex::new(Status {
            state: State::Starting,
            fault: None,
            fault_counts: BTreeMap::new(),
            events_published: 0,
            bytes_published: 0,
            commits: 0,
            events_per_second: 0.0,
            backfill_done: 0,
            backfill_remaining: 0,
            durable: None,
            uses_letters: false,
            dead_letters: 0,
            unsigned_messages: 0,
            watch_failure: None,
            rows_cleaned: 0,
            is_cleanup_failing: false,
            hot_keys: Vec::new(),
            skews: Vec::new(),
            topics: BTreeSet::new(),
            slot: None,
            kafka_settings: None,
            active_at: Instant::now(),
            published_through: None,
            is_caught_up: false,
        })))
    }
}

impl SharedStatus {
    pub fn with<R>(&self, access: impl FnOnce(&mut Status) -> R) -> R {
        access(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn get(&self) -> Status {
        self.with(|status| status.clone())
    }
}
