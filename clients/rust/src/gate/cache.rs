//! The snapshots that a gate decides from, and the background thread that fetches them.
//!
//! A failed fetch changes no cached snapshot. The thread retries it with a growing pause.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::client::RouteMapClient;
use super::settings::SetupError;
use crate::snapshot::Routes;

/// How often a sandbox asks whether it has been released.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// How long a record waits for a snapshot before its partition is paused. A healthy route map answers well
/// within this time, and waiting is cheaper than pausing.
const SNAPSHOT_WAIT: Duration = Duration::from_millis(100);

/// The latest snapshot of each topic. Dropping the cache ends its thread.
pub struct SnapshotCache {
    shared: Arc<Shared>,
    wake_thread: SyncSender<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    fetch_finished: Notify,
    /// Whether the last fetch failed or took longer than [`SNAPSHOT_WAIT`].
    is_slow: AtomicBool,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The `store` of the cached snapshots. A new value means that the service was reset.
    store: String,
    routes: HashMap<String, Routes>,
    topics_to_fetch: BTreeSet<String>,
}

impl SnapshotCache {
    /// Starts the thread. If `sandbox` is set, the thread also watches for the end of that sandbox.
    pub fn start(client: RouteMapClient, sandbox: Option<String>) -> Result<SnapshotCache, SetupError> {
        let shared = Arc::new(Shared::default());
        let (wake_thread, wakeups) = mpsc::sync_channel(1);
        let thread_shared = shared.clone();
        std::thread::Builder::new()
            .name("outfall-gate".into())
            .spawn(move || thread_shared.refresh_loop(client, sandbox.as_deref(), &wakeups))
            .map_err(|error| SetupError(format!("could not start the gate's thread: {error}")))?;
        Ok(SnapshotCache { shared, wake_thread })
    }

    pub fn has_sandbox_ended(&self) -> bool {
        self.shared.has_ended.load(SeqCst)
    }

    /// Asks the thread to fetch a new snapshot of the topic.
    pub fn request(&self, topic: &str) {
        self.shared.state().topics_to_fetch.insert(topic.to_owned());
        let _ = self.wake_thread.try_send(());
    }

    /// Calls `read` under the lock. Returns `None` if the topic has no snapshot yet.
    pub fn with_routes<R>(&self, topic: &str, read: impl FnOnce(&Routes) -> R) -> Option<R> {
        self.shared.state().routes.get(topic).map(read)
    }

    /// Waits up to [`SNAPSHOT_WAIT`] for a snapshot that seals the offset, unless the route map is slow.
    pub async fn wait_for_seal(&self, topic: &str, partition: i32, offset: i64) {
        let wait = async {
            loop {
                let fetch_finished = self.shared.fetch_finished.notified();
                let is_sealed = self.with_routes(topic, |routes| routes.is_sealed(topic, partition, offset));
                if is_sealed == Some(true) || self.shared.is_slow.load(SeqCst) {
                    return;
                }
                fetch_finished.await;
            }
        };
        if tokio::time::timeout(SNAPSHOT_WAIT, wait).await.is_err() {
            self.shared.is_slow.store(true, SeqCst);
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fetches the requested snapshots until the cache is dropped.
    fn refresh_loop(&self, mut client: RouteMapClient, sandbox: Option<&str>, wakeups: &Receiver<()>) {
        let mut backoff = Duration::ZERO;
        let mut checked_at = Instant::now();
        loop {
            let is_retrying = !backoff.is_zero();
            let idle_timeout = if is_retrying { Duration::ZERO } else { CHECK_INTERVAL };
            if wakeups.recv_timeout(idle_timeout) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
            if let Some(id) = sandbox
                && checked_at.elapsed() >= CHECK_INTERVAL
            {
                if client.sandbox(id).is_ok_and(|found| found.has_ended()) {
                    self.has_ended.store(true, SeqCst);
                }
                checked_at = Instant::now();
            }

            let topics = std::mem::take(&mut self.state().topics_to_fetch);
            let failures: Vec<_> =
                topics.into_iter().filter_map(|topic| self.refresh(&mut client, topic).err()).collect();
            if let Some(reason) = failures.first() {
                if !is_retrying {
                    tracing::warn!(
                        "records with a routing key must wait, because the route map returned no snapshot: {reason}"
                    );
                }
                backoff = (backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
                std::thread::sleep(backoff);
            } else if is_retrying {
                tracing::info!("the route map is available again");
                backoff = Duration::ZERO;
            }
        }
    }

    /// Fetches one topic's snapshot. After a failure, the topic is requested again.
    fn refresh(&self, client: &mut RouteMapClient, topic: String) -> Result<(), String> {
        let started_at = Instant::now();
        let fetched = client.snapshot(&topic);
        self.is_slow.store(fetched.is_err() || started_at.elapsed() > SNAPSHOT_WAIT, SeqCst);
        // Index the claims before taking the lock, which every decision needs.
        let indexed = fetched.map(|snapshot| (snapshot.store.clone(), Routes::from(snapshot)));

        let mut state = self.state();
        let outcome = match indexed {
            Ok((store, routes)) => {
                if state.store != store {
                    state.store = store;
                    state.routes.clear();
                }
                state.routes.insert(topic, routes);
                Ok(())
            }
            Err(error) => {
                state.topics_to_fetch.insert(topic);
                Err(error.to_string())
            }
        };
        self.fetch_finished.notify_waiters();
        outcome
    }
}
