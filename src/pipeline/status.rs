//! A connector's state and counters. Its runs write them, and the health checks, the metrics and `outfall status`
//! read them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::Fault;
use serde::{Deserialize, Serialize};

use super::checkpoint_store::Durable;
use super::decoder::Blockage;
use super::event_counts::EventCounts;
use super::traffic::HotKey;
use crate::kafka::effective_settings::EffectiveSettings;
use crate::postgres::blockers::Blockers;
use crate::postgres::catalog::slot;

/// A connector is not ready once it has been inactive for this long. Postgres is asked for a keepalive every 2 s,
/// so even an idle connector is active more often.
const READY_SILENCE: Duration = Duration::from_secs(10);
/// A streaming connector counts as stuck once it has been inactive for this long. Every timeout is shorter.
const STUCK_SILENCE: Duration = Duration::from_secs(20 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    /// Another worker holds the slot, or the connector is left to other workers.
    Standby,
    Backfilling,
    Streaming,
    /// The last run ended with a fault that should clear by itself.
    Retrying,
    /// The last run ended with a fault that an operator must fix.
    Failed,
    /// The connector was paused or stopped through the API.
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
    /// The fault that ended the last run. It stays until a run gets past it.
    pub fault: Option<Fault>,
    /// How many faults there have been, by the name of their code.
    pub fault_counts: BTreeMap<&'static str, u64>,
    pub events_published: u64,
    pub bytes_published: u64,
    pub commits: u64,
    /// The rate over the last few seconds.
    pub events_per_second: f64,
    /// The same for the old rows of a backfill or a snapshot.
    pub old_rows_per_second: f64,
    pub event_counts: EventCounts,
    /// The open transactions that the connector is waiting for.
    pub blockers: Blockers,
    /// How many rows of the backfill's work table are published.
    pub backfill_done: u64,
    /// How many old rows are left. For table snapshots this is an estimate.
    pub backfill_remaining: u64,
    /// The last checkpoint that was saved.
    pub durable: Option<Durable>,
    /// Whether the current run has taken over the dead-letter tables.
    pub uses_dead_letters: bool,
    /// How many dead letters are waiting, including the events that are held behind bad ones.
    pub dead_letters: u64,
    /// How many WAL messages were skipped for lack of a valid signature.
    pub unsigned_messages: u64,
    /// Why the watch's last check could not be done. `None` while the checks work.
    pub watch_failure: Option<String>,
    /// Why a change to a contract's files is not in force.
    pub contract_problems: Vec<Fault>,
    /// Why a change to the connector's own file is not in force.
    pub file_problems: Vec<Fault>,
    /// The ordinary tables that the file selects, and that the current run goes without, each with the cause.
    pub waiting_tables: BTreeMap<String, Fault>,
    /// Why the last resync of a stale table has failed, by the table's name.
    pub resync_failures: BTreeMap<String, Fault>,
    /// The tables that the current run has found blocked, by OID.
    pub blockages: BTreeMap<u32, Blockage>,
    pub rows_cleaned: u64,
    pub is_cleanup_failing: bool,
    pub hot_keys: Vec<HotKey>,
    /// Each topic's [`skew`](super::traffic::skew).
    pub skews: Vec<(String, f64)>,
    /// The topics that the connector has published to since the worker last collected them.
    pub topics: BTreeSet<String>,
    pub slot: Option<slot::SlotState>,
    /// The settings of the latest run's producer.
    pub kafka_settings: Option<Arc<EffectiveSettings>>,
    /// When the connector last handled a batch, committed, or entered a state.
    pub active_at: Instant,
    /// Everything that was committed before this time is published. `None` if no such time is known.
    pub published_through: Option<SystemTime>,
    /// Whether everything that Postgres had to send is committed to Kafka.
    pub is_caught_up: bool,
}

impl Status {
    /// Whether the connector is working, standing by, or paused on purpose.
    pub fn is_ready(&self) -> bool {
        let is_active = self.state.is_publishing() || self.state == State::Standby;
        self.state == State::Paused || (is_active && self.active_at.elapsed() < READY_SILENCE)
    }

    /// Returns `false` only if a restart of the process might help.
    pub fn is_live(&self) -> bool {
        self.state != State::Streaming || self.active_at.elapsed() < STUCK_SILENCE
    }

    /// How far publishing is behind the database. `None` on a standby worker, or if it is unknown.
    pub fn lag(&self) -> Option<Duration> {
        if self.state == State::Standby {
            return None;
        }
        if self.is_caught_up && self.is_ready() {
            return Some(Duration::ZERO);
        }
        Some(self.published_through?.elapsed().unwrap_or_default())
    }

    /// The last checkpoint that was saved, unless another worker may have saved later ones.
    pub fn own_checkpoint(&self) -> Option<&Checkpoint> {
        self.durable.as_ref().filter(|_| self.state != State::Standby).map(AsRef::as_ref)
    }

    /// Changes the state, and resets the figures that do not apply in the new state.
    pub fn enter(&mut self, state: State) {
        if state.is_publishing() || matches!(state, State::Standby | State::Paused) {
            self.fault = None;
        }
        if matches!(state, State::Standby | State::Paused) {
            // A paused connector falls behind from the last moment at which it had caught up, or else from now.
            self.published_through =
                (state == State::Paused).then(|| self.published_through.unwrap_or_else(SystemTime::now));
            self.dead_letters = 0;
            self.is_cleanup_failing = false;
            self.watch_failure = None;
            self.resync_failures.clear();
            self.blockages.clear();
            self.hot_keys = Vec::new();
            self.skews = Vec::new();
        }
        self.state = state;
        self.active_at = Instant::now();
        self.is_caught_up = false;
        if !state.is_publishing() {
            self.events_per_second = 0.0;
            self.old_rows_per_second = 0.0;
        }
    }

    /// Records the fault that has ended a run.
    pub fn fail(&mut self, state: State, fault: Fault) {
        self.enter(state);
        *self.fault_counts.entry(fault.code.name()).or_default() += 1;
        self.fault = Some(fault);
    }

    pub fn update_backfill_progress(&mut self, checkpoint: &Checkpoint) {
        self.backfill_done = checkpoint.backfill.done;
        self.backfill_remaining = checkpoint.old_rows_left();
    }
}

/// A handle to one connector's [`Status`], for use from any thread.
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
            old_rows_per_second: 0.0,
            event_counts: EventCounts::default(),
            blockers: Blockers::default(),
            backfill_done: 0,
            backfill_remaining: 0,
            durable: None,
            uses_dead_letters: false,
            dead_letters: 0,
            unsigned_messages: 0,
            watch_failure: None,
            contract_problems: Vec::new(),
            file_problems: Vec::new(),
            waiting_tables: BTreeMap::new(),
            resync_failures: BTreeMap::new(),
            blockages: BTreeMap::new(),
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
    /// Calls `access` with the status locked, so `access` must not block.
    pub fn with<R>(&self, access: impl FnOnce(&mut Status) -> R) -> R {
        access(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns a copy of the status.
    pub fn get(&self) -> Status {
        self.with(|status| status.clone())
    }
}
