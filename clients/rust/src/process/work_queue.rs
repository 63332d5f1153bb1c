//! Shares the [`Window`] between the dispatcher's thread and the workers, and tells them all when to stop.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::error::Stopped;
use super::options::Options;
use super::window::{Job, Lane, PartitionId, Window};
use crate::event::Event;

/// How long a rebalance or a stop waits for the handlers that are running.
pub const HANDLER_GRACE_PERIOD: Duration = Duration::from_secs(30);
const MAX_IDLE_WAIT: Duration = Duration::from_secs(1);

/// What a worker does in a task's next transaction.
///
/// A `Handle` or `Pass` task becomes a `Take` task if its entity then has parked events that can run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskKind {
    /// Handle a record that this version owns.
    Handle,
    /// Tell the guard the sequence number of a record that another version owns.
    Pass,
    /// Handle the next parked event of the entity with this id.
    Take(i64),
    /// Look for entities that are ready to run, and for gaps that have timed out.
    Sweep,
}

pub struct Task {
    pub kind: TaskKind,
    /// The record from Kafka. In a `Take` task, the parked event that was taken last.
    pub event: Event,
    /// The number in `outfall.parked` of the event that was taken last.
    pub parked_number: Option<i64>,
    /// How many times the handler has failed on this event.
    pub failures: u32,
    /// How many times the step has failed outside the handler. These failures use up no attempts.
    pub outages: u32,
    /// The text of the handler's last error.
    pub cause: String,
    /// A step that has committed, but whose report to the route map has not succeeded yet.
    pub unreported: Option<CommittedStep>,
}

/// What follows from a step whose transaction has committed.
#[derive(Clone, Copy)]
pub struct CommittedStep {
    /// The entity whose parked events the task continues with.
    pub next_entity: Option<i64>,
    /// Whether the step may have changed the number of parked events.
    pub affects_parked: bool,
}

/// What happens to a task after a step.
pub enum NextStep {
    /// The task is finished, so its offset may be committed.
    Finish,
    /// The task keeps its lane, and runs again after this pause.
    RunAfter(Duration),
}

pub struct WorkQueue {
    state: Mutex<State>,
    has_work: Notify,
    has_finished: Condvar,
    is_stopping: AtomicBool,
}

struct State {
    window: Window<Task>,
    /// For each assigned partition, the time since which it has been read without interruption.
    reading_since: HashMap<PartitionId, Instant>,
    /// The first failure that stopped the processor.
    failure: Option<Stopped>,
    /// Whether the workers were dropped, so that no running job will ever be returned.
    are_workers_gone: bool,
}

impl Task {
    pub fn new(kind: TaskKind, event: Event) -> Task {
        Task {
            kind,
            event,
            parked_number: None,
            failures: 0,
            outages: 0,
            cause: String::new(),
            unreported: None,
        }
    }
}

impl WorkQueue {
    pub fn new(options: &Options) -> WorkQueue {
        let window = Window::new(options.max_in_flight, options.max_in_flight_bytes);
        let state = State { window, reading_since: HashMap::new(), failure: None, are_workers_gone: false };
        WorkQueue {
            state: Mutex::new(state),
            has_work: Notify::new(),
            has_finished: Condvar::new(),
            is_stopping: false.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, timeout: Duration, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.has_finished.wait_timeout_while(self.state(), timeout, |state| condition(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.has_work.notify_waiters();
    }

    pub fn fail(&self, failure: Stopped) {
        self.state().failure.get_or_insert(failure);
        self.stop();
    }

    pub fn mark_workers_gone(&self) {
        self.stop();
        self.state().are_workers_gone = true;
        self.has_finished.notify_all();
    }

    pub fn take_failure(&self) -> Option<Stopped> {
        self.state().failure.take()
    }

    /// Queues a record from Kafka in its entity's lane.
    pub fn add(&self, kind: TaskKind, event: Event) {
        let length = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let header_bytes: usize = event.headers.iter().map(|(name, value)| name.len() + length(value)).sum();
        let size = header_bytes + length(&event.key) + length(&event.value);
        let partition_id = (event.topic.clone(), event.partition);
        let lane = event.key.clone().map(|key| (event.topic.clone(), key));
        self.state().window.add(partition_id, Some(event.offset), lane, size, Task::new(kind, event));
        self.has_work.notify_one();
    }

    /// Queues a task that has no Kafka record, unless its lane already has a job.
    pub fn add_if_lane_idle(&self, partition_id: PartitionId, lane: Lane, kind: TaskKind) {
        let window = &mut self.state().window;
        if !window.has_lane(&lane) {
            window.add(partition_id, None, Some(lane), 0, Task::new(kind, Event::default()));
            self.has_work.notify_one();
        }
    }

    pub fn skip(&self, partition_id: PartitionId, offset: i64) {
        self.state().window.skip(partition_id, offset);
    }

    /// Blocks until the window has room for a record. Returns `false` if it is still full after `timeout`.
    pub fn wait_for_room(&self, timeout: Duration) -> bool {
        self.wait_while(timeout, |state| !state.window.has_room()).window.has_room()
    }

    pub fn offsets(&self) -> BTreeMap<PartitionId, i64> {
        self.state().window.offsets()
    }

    pub fn assign(&self, partitions: Vec<PartitionId>) {
        self.state()
            .reading_since
            .extend(partitions.into_iter().map(|partition_id| (partition_id, Instant::now())));
    }

    /// Records that reading was interrupted. A missing event may then only be late, so no gap times out until
    /// a whole gap timeout has passed again.
    pub fn restart_gap_timers(&self) {
        for since in self.state().reading_since.values_mut() {
            *since = Instant::now();
        }
    }

    /// Returns the assigned partitions that have been read without interruption for at least `duration`.
    pub fn partitions_read_for(&self, duration: Duration) -> Vec<PartitionId> {
        let state = self.state();
        let matching = state.reading_since.iter().filter(|(_, since)| since.elapsed() >= duration);
        matching.map(|(partition_id, _)| partition_id.clone()).collect()
    }

    pub fn assigned_partitions(&self) -> Vec<PartitionId> {
        self.partitions_read_for(Duration::ZERO)
    }

    pub fn revoke_all(&self) -> BTreeMap<PartitionId, i64> {
        self.revoke(&self.assigned_partitions())
    }

    /// Drops the partitions' queued jobs, and blocks for up to [`HANDLER_GRACE_PERIOD`] until their running jobs
    /// return. Returns the offsets that may then be committed.
    pub fn revoke(&self, partitions: &[PartitionId]) -> BTreeMap<PartitionId, i64> {
        self.state().reading_since.retain(|partition_id, _| !partitions.contains(partition_id));
        self.state().window.revoke(partitions);
        self.has_work.notify_waiters();
        let mut state = self.wait_while(HANDLER_GRACE_PERIOD, |state| {
            !state.are_workers_gone && state.window.is_revoked_job_running()
        });
        let offsets = state.window.offsets();
        state.window.forget_revoked();
        offsets
    }

    /// Waits for a job that may run. Returns `None` once the queue is stopped.
    pub async fn take(&self) -> Option<Job<Task>> {
        loop {
            let woken = self.has_work.notified();
            let now = Instant::now();
            if self.is_stopping() {
                return None;
            }
            let next_due_at = {
                let window = &mut self.state().window;
                if let Some(job) = window.take(now) {
                    // Several notifications may have merged into one, so wake another worker too.
                    self.has_work.notify_one();
                    return Some(job);
                }
                window.next_due_at().unwrap_or(now + MAX_IDLE_WAIT)
            };
            let _ = tokio::time::timeout_at(next_due_at.into(), woken).await;
        }
    }

    /// Returns a job that [`WorkQueue::take`] handed out.
    pub fn give_back(&self, job: Job<Task>, next: NextStep) {
        match next {
            NextStep::RunAfter(pause) => self.state().window.delay(job, Instant::now() + pause),
            NextStep::Finish => self.state().window.finish(job),
        }
        self.has_finished.notify_all();
    }
}
