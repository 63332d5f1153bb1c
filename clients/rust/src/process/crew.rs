//! The window, as the thread that polls and the workers share it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::window::{Job, Lane, Place, Window};
use super::{Options, Stopped};
use crate::Event;

/// How long a rebalance or a stop waits for the handlers that are running.
pub const GRACE: Duration = Duration::from_secs(30);
const LONGEST_NAP: Duration = Duration::from_secs(1);

/// It goes from `Handle` or `Pass` to `Take` once its entity has parked events that may run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Handle,
    Pass,
    /// With the entity.
    Take(i64),
    Sweep,
}

pub struct Task {
    pub kind: Kind,
    /// Under `Take`, the last one taken, and `number` is its number.
    pub event: Event,
    pub number: Option<i64>,
    pub failures: u32,
    pub outages: u32,
    pub cause: String,
}

pub struct Crew {
    state: Mutex<State>,
    has_work: Notify,
    has_finished: Condvar,
    is_stopping: AtomicBool,
}

struct State {
    window: Window<Task>,
    assigned_at: HashMap<Place, Instant>,
    failure: Option<Stopped>,
    /// The workers are gone, so no running job will come back.
    is_deserted: bool,
}

impl Task {
    pub fn new(kind: Kind, event: Event) -> Task {
        Task { kind, event, number: None, failures: 0, outages: 0, cause: String::new() }
    }
}

impl Crew {
    pub fn new(options: &Options) -> Crew {
        let window = Window::new(options.max_in_flight, options.max_in_flight_bytes);
        let state = State { window, assigned_at: HashMap::new(), failure: None, is_deserted: false };
        Crew {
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

    pub fn desert(&self) {
        self.stop();
        self.state().is_deserted = true;
        self.has_finished.notify_all();
    }

    pub fn outcome(&self) -> Result<(), Stopped> {
        self.state().failure.take().map_or(Ok(()), Err)
    }

    pub fn add(&self, kind: Kind, event: Event) {
        let length = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let headers: usize = event.headers.iter().map(|(name, value)| name.len() + length(value)).sum();
        let size = headers + length(&event.key) + length(&event.value);
        let (place, lane) =
            ((event.topic.clone(), event.partition), event.key.clone().map(|key| (event.topic.clone(), key)));
        self.state().window.add(place, Some(event.offset), lane, size, Task::new(kind, event));
        self.has_work.notify_one();
    }

    /// Unless the lane is busy.
    pub fn add_chore(&self, place: Place, lane: Lane, kind: Kind) {
        let window = &mut self.state().window;
        if !window.has_lane(&lane) {
            window.add(place, None, Some(lane), 0, Task::new(kind, Event::default()));
            self.has_work.notify_one();
        }
    }

    pub fn skip(&self, place: Place, offset: i64) {
        self.state().window.skip(place, offset);
    }

    pub fn wait_for_room(&self, timeout: Duration) -> bool {
        self.wait_while(timeout, |state| !state.window.has_room()).window.has_room()
    }

    pub fn offsets(&self) -> BTreeMap<Place, i64> {
        self.state().window.offsets()
    }

    pub fn assign(&self, places: Vec<Place>) {
        self.state().assigned_at.extend(places.into_iter().map(|place| (place, Instant::now())));
    }

    /// Reading is held up, so what is missing may only be late.
    pub fn disturb(&self) {
        self.state().assigned_at.values_mut().for_each(|at| *at = Instant::now());
    }

    /// Those that have been read, undisturbed, for at least so long.
    pub fn places(&self, age: Duration) -> Vec<Place> {
        self.state()
            .assigned_at
            .iter()
            .filter(|(_, at)| at.elapsed() >= age)
            .map(|(place, _)| place.clone())
            .collect()
    }

    /// Waits for their running jobs, and returns the offsets as they then are.
    pub fn revoke(&self, places: &[Place]) -> BTreeMap<Place, i64> {
        self.state().assigned_at.retain(|place, _| !places.contains(place));
        self.state().window.revoke(places);
        self.has_work.notify_waiters();
        let mut state =
            self.wait_while(GRACE, |state| !state.is_deserted && state.window.is_revoked_job_running());
        let offsets = state.window.offsets();
        state.window.forget_revoked();
        offsets
    }

    /// `None`: the crew has stopped.
    pub async fn take(&self) -> Option<Job<Task>> {
        loop {
            let (woken, now) = (self.has_work.notified(), Instant::now());
            if self.is_stopping() {
                return None;
            }
            let wakes_at = {
                let window = &mut self.state().window;
                if let Some(job) = window.take(now) {
                    // Several calls to wake a worker may have merged into one.
                    self.has_work.notify_one();
                    return Some(job);
                }
                window.wakes_at().unwrap_or(now + LONGEST_NAP)
            };
            let _ = tokio::time::timeout_at(wakes_at.into(), woken).await;
        }
    }

    /// With the pause before its next step, or `None` at its end.
    pub fn give_back(&self, job: Job<Task>, pause: Option<Duration>) {
        match pause {
            Some(pause) => self.state().window.delay(job, Instant::now() + pause),
            None => self.state().window.finish(job),
        }
        self.has_finished.notify_all();
    }
}
