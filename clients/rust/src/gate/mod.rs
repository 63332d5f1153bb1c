//! Answers "is this record mine?" from cached snapshots.
//!
//! No call to [`Gate::decide`] waits for the network. A thread fetches a snapshot whenever a tagged
//! record lies beyond the cached seal, and a failed fetch changes nothing.

mod client;
mod settings;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use client::{Client, Sandbox};
pub use settings::{Settings, SetupError};
use tokio::sync::Notify;

use crate::snapshot::{Owner, Routes};

/// How often a sandbox asks whether it has been released.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A healthy route map answers well within this, which is cheaper than pausing a partition.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Process,
    /// It is another version's. Commit it.
    Skip,
    /// Neither handle nor commit it, nor any later record of its partition. Ask again.
    Wait,
}

pub struct Gate {
    baseline_group: String,
    group: String,
    sandbox: Option<String>,
    /// `None`: there is no route map, and every record passes.
    link: Option<(Arc<Shared>, SyncSender<()>)>,
}

#[derive(Default)]
struct Shared {
    cache: Mutex<Cache>,
    changed: Notify,
    is_slow: AtomicBool,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct Cache {
    store: String,
    routes: HashMap<String, Routes>,
    wanted: BTreeSet<String>,
}

impl Gate {
    /// `group` is the baseline's consumer group. A sandbox blocks until the route map has confirmed it.
    pub fn open(settings: &Settings, group: &str) -> Result<Gate, SetupError> {
        let (service, baseline_group) = (settings.service.as_deref().unwrap_or(group), group.to_owned());
        let Some(mut client) = Client::new(settings, group)? else {
            return Ok(Gate { baseline_group, group: group.to_owned(), sandbox: None, link: None });
        };
        let sandbox = settings
            .sandbox
            .as_deref()
            .map(|name| client.resolve(name, settings.start_timeout))
            .transpose()?;
        let (sandbox, own_group) = sandbox.map(|Sandbox { sandbox, group, .. }| (sandbox, group)).unzip();
        if own_group.as_deref() == Some(group) {
            return Err(SetupError("group.id is the sandbox's own group. Set it to the baseline's.".into()));
        }
        if sandbox.is_some() && service != group {
            tracing::warn!(
                "the service {service:?} is not the group {group:?}. Unless the baseline has the same OUTFALL_SERVICE, it handles this sandbox's records too."
            );
        }
        let (shared, (wake, woken)) = (Arc::new(Shared::default()), mpsc::sync_channel(1));
        let (theirs, id) = (shared.clone(), sandbox.clone());
        std::thread::Builder::new()
            .name("outfall-gate".into())
            .spawn(move || theirs.follow(client, id.as_deref(), &woken))
            .map_err(|error| SetupError(format!("could not start the gate's thread: {error}")))?;
        Ok(Gate {
            baseline_group,
            group: own_group.unwrap_or_else(|| group.to_owned()),
            sandbox,
            link: Some((shared, wake)),
        })
    }

    pub fn baseline_group(&self) -> &str {
        &self.baseline_group
    }

    /// The consumer group that this version must use.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// The sandbox's id, or `None` for the baseline.
    pub fn sandbox(&self) -> Option<&str> {
        self.sandbox.as_deref()
    }

    /// Whether this is a sandbox that has been released and drained. It must leave its group.
    pub fn has_ended(&self) -> bool {
        self.link.as_ref().is_some_and(|(shared, _)| shared.has_ended.load(SeqCst))
    }

    /// Has a snapshot of the topic fetched, which also tells the route map that the service reads it.
    pub fn watch(&self, topic: &str) {
        if let Some((shared, wake)) = &self.link {
            shared.cache().wanted.insert(topic.to_owned());
            let _ = wake.try_send(());
        }
    }

    pub fn decide(&self, topic: &str, partition: i32, offset: i64, key: Option<&str>) -> Decision {
        let Some((shared, _)) = self.link.as_ref().filter(|_| key.is_some()) else {
            return if self.sandbox.is_none() { Decision::Process } else { Decision::Skip };
        };
        let owner = shared.cache().routes.get(topic).and_then(|routes| {
            match routes.owner(topic, partition, offset, key) {
                Owner::NotYetKnown => None,
                Owner::Baseline => Some(self.sandbox.is_none()),
                Owner::Sandbox(claim) => Some(self.sandbox.as_ref() == Some(&claim.sandbox)),
            }
        });
        match owner {
            Some(true) => Decision::Process,
            Some(false) => Decision::Skip,
            None => {
                self.watch(topic);
                Decision::Wait
            }
        }
    }

    /// As [`Gate::decide`], but it gives the route map a moment before it says [`Decision::Wait`].
    pub async fn decide_patiently(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        key: Option<&str>,
    ) -> Decision {
        match self.decide(topic, partition, offset, key) {
            Decision::Wait => self.settle(topic, partition, offset).await,
            decision => return decision,
        }
        self.decide(topic, partition, offset, key)
    }

    /// Whether any record at this offset can be decided. If not, a snapshot is asked for.
    pub fn is_sealed(&self, topic: &str, partition: i32, offset: i64) -> bool {
        self.decide(topic, partition, offset, Some("")) != Decision::Wait
    }

    /// Waits a moment for the offset to be sealed, unless the route map has lately been slow or down.
    pub async fn settle(&self, topic: &str, partition: i32, offset: i64) {
        let Some((shared, _)) = &self.link else { return };
        let wait = async {
            loop {
                let changed = shared.changed.notified();
                let is_sealed = shared
                    .cache()
                    .routes
                    .get(topic)
                    .is_some_and(|routes| routes.is_sealed(topic, partition, offset));
                if is_sealed || shared.is_slow.load(SeqCst) {
                    return;
                }
                changed.await;
            }
        };
        if tokio::time::timeout(PATIENCE, wait).await.is_err() {
            shared.is_slow.store(true, SeqCst);
        }
    }
}

impl Shared {
    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends when the gate is dropped.
    fn follow(&self, mut client: Client, sandbox: Option<&str>, woken: &Receiver<()>) {
        let (mut pause, mut checked_at) = (Duration::ZERO, Instant::now());
        while woken.recv_timeout(if pause.is_zero() { CHECK_INTERVAL } else { Duration::ZERO })
            != Err(RecvTimeoutError::Disconnected)
        {
            if let Some(id) = sandbox.filter(|_| checked_at.elapsed() >= CHECK_INTERVAL) {
                self.has_ended.fetch_or(client.sandbox(id).is_ok_and(|found| found.has_ended()), SeqCst);
                checked_at = Instant::now();
            }
            let wanted = std::mem::take(&mut self.cache().wanted);
            let failures: Vec<_> =
                wanted.into_iter().filter_map(|topic| self.refresh(&mut client, topic).err()).collect();
            match (failures.first(), pause.is_zero()) {
                (Some(why), true) => {
                    tracing::warn!("tagged records wait, since the route map gave no snapshot: {why}")
                }
                (None, false) => tracing::info!("the route map answers again"),
                _ => {}
            }
            pause = if failures.is_empty() {
                Duration::ZERO
            } else {
                (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)
            };
            std::thread::sleep(pause);
        }
    }

    fn refresh(&self, client: &mut Client, topic: String) -> Result<(), String> {
        let (began, outcome) = (Instant::now(), client.snapshot(&topic));
        self.is_slow.store(outcome.is_err() || began.elapsed() > PATIENCE, SeqCst);
        let outcome = outcome.map(|snapshot| (snapshot.store.clone(), Routes::from(snapshot)));
        let mut cache = self.cache();
        let outcome = match outcome {
            Ok((store, routes)) => {
                if std::mem::replace(&mut cache.store, store) != cache.store {
                    cache.routes.clear();
                }
                cache.routes.insert(topic, routes);
                Ok(())
            }
            Err(why) => {
                cache.wanted.insert(topic);
                Err(why)
            }
        };
        self.changed.notify_waiters();
        outcome
    }
}
