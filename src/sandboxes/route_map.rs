//! The route map: which version of a service owns which records.
//!
//! Each step first reads the topics' ends from Kafka, and then changes the service's [`Ledger`] by one
//! compare-and-set in Postgres. Nothing is answered that is not committed, so replicas share nothing
//! else, and any of them can finish what another began.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Offset, Offsets, Snapshot};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::ledger::Ledger;
use super::store::{RouteStore, Stored};
use crate::kafka::{self, Consumer, Isolation};
use crate::postgres::Conninfo;

pub const RIGHTS: &str = "docs/sandboxes.md lists the route map's rights.";
const MAX_SERVICES: usize = 10_000;
const MAX_CONFLICTS: usize = 50;

pub struct RouteMap {
    pub(super) store: RouteStore,
    pub(super) kafka: kafka::Settings,
    /// Dropped at its first fault, so that the next has the secrets as they then are.
    scout: tokio::sync::Mutex<Option<Arc<Consumer>>>,
    services: Mutex<HashMap<String, Arc<Service>>>,
    pub(super) has_work: Notify,
    pub counts: Counts,
}

/// What this replica has done.
#[derive(Default)]
pub struct Counts {
    pub snapshots: AtomicU64,
    pub failed_requests: AtomicU64,
    pub failed_chores: AtomicU64,
    pub abandoned_records: AtomicU64,
}

#[derive(Default)]
struct Service {
    /// As last read or written, with its revision.
    known: tokio::sync::Mutex<Option<(i64, Ledger)>>,
    refreshed: tokio::sync::Mutex<Option<Refresh>>,
}

/// When it began, of which topics, and its outcome.
type Refresh = (Instant, BTreeSet<String>, Result<Snapshot, Fault>);

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

pub fn new_store() -> String {
    uuid::Uuid::from_u128(fastrand::u128(..)).simple().to_string()
}

pub fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("its keys are text or numbers")
}

pub fn decode<T: DeserializeOwned>(service: &str, text: &str) -> Result<T, Fault> {
    serde_json::from_str(text).map_err(|_| {
        let cause = format!("the route map's row for the service {} cannot be read", quoted(service));
        Fault::new(
            Code::PostgresSetup,
            cause,
            "Undo what was changed by hand. Or delete the row, and restart the service's consumers.",
        )
    })
}

impl RouteMap {
    pub fn new(database: Conninfo, kafka: kafka::Settings) -> RouteMap {
        RouteMap {
            store: RouteStore::new(database),
            kafka,
            scout: Default::default(),
            services: Mutex::default(),
            has_work: Notify::new(),
            counts: Counts::default(),
        }
    }

    /// Whether both servers answer. It makes the tables if they are absent.
    pub async fn check(&self) -> Result<(), Fault> {
        self.store.services(Some(0)).await?;
        self.with_metadata_client(async |scout| scout.topics().await.map(drop)).await
    }

    /// Seals the topics at their present ends. Calls that wait for one refresh share the next.
    pub async fn snapshot(&self, service: &str, topics: &BTreeSet<String>) -> Result<Snapshot, Fault> {
        let (asked_at, entry) = (Instant::now(), self.service(service)?);
        let mut refreshed = entry.refreshed.lock().await;
        if let Some((_, _, outcome)) =
            refreshed.as_ref().filter(|(began, of, _)| *began >= asked_at && of == topics)
        {
            return outcome.clone();
        }
        let began = Instant::now();
        let refresh = async {
            let ends = self.ends(topics).await?;
            self.change(service, |ledger| ledger.seal(&ends).map(|()| ledger.snapshot(service, topics))).await
        };
        refreshed.insert((began, topics.clone(), refresh.await)).2.clone()
    }

    fn service(&self, name: &str) -> Result<Arc<Service>, Fault> {
        let mut services = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        if services.len() >= MAX_SERVICES && !services.contains_key(name) {
            let cause = format!("the route map has been asked about {MAX_SERVICES} services");
            return Err(Fault::new(
                Code::Claim,
                cause,
                "Give consumers a fixed OUTFALL_SERVICE, delete the unused rows of outfall.services, and restart it.",
            ));
        }
        Ok(services.entry(name.to_owned()).or_default().clone())
    }

    pub(super) async fn with_metadata_client<T>(
        &self,
        ask: impl AsyncFnOnce(&Consumer) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let known = self.scout.lock().await.clone();
        let scout = match known {
            Some(scout) => scout,
            None => Arc::new(Consumer::connect(&self.kafka, Isolation::Uncommitted).await?),
        };
        let outcome = ask(&scout).await;
        *self.scout.lock().await = outcome.is_ok().then_some(scout);
        outcome
    }

    /// A topic that does not exist has no partitions.
    pub(super) async fn ends(&self, topics: &BTreeSet<String>) -> Result<Offsets, Fault> {
        let mut all = Offsets::new();
        for topic in topics {
            let ends = self.with_metadata_client(async |scout| scout.ends(topic).await).await?;
            all.insert(topic.clone(), (0..).zip(ends.into_iter().map(Offset)).collect());
        }
        Ok(all)
    }

    pub(super) async fn ledger(&self, service: &str) -> Result<Ledger, Fault> {
        self.change(service, |ledger| Ok(ledger.clone())).await
    }

    /// `change` may be called more than once. What its last call made of the ledger is committed.
    pub(super) async fn change<T>(
        &self,
        service: &str,
        change: impl Fn(&mut Ledger) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let entry = self.service(service)?;
        let mut known = entry.known.lock().await;
        for _ in 0..MAX_CONFLICTS {
            *known = match (
                self.store.read(service, known.as_ref().map_or(0, |(revision, _)| *revision)).await?,
                known.take(),
            ) {
                (Some(Stored { book: None, .. }), same) => same,
                (Some(Stored { revision, seals, book: Some(book), .. }), _) => Some((
                    revision,
                    Ledger { seals: decode(service, &seals)?, book: Arc::new(decode(service, &book)?) },
                )),
                (None, _) => None,
            };
            let (revision, before) = known.clone().map_or_else(
                || (None, Ledger::new(new_store())),
                |(revision, ledger)| (Some(revision), ledger),
            );
            let mut after = before.clone();
            let outcome = change(&mut after)?;
            if after == before {
                return Ok(outcome);
            }
            let book = (revision.is_none() || after.book != before.book).then(|| encode(&*after.book));
            let new = Stored {
                revision: fastrand::i64(1..),
                seals: encode(&after.seals),
                book,
                due_at: after.due_at(),
            };
            if self.store.replace(service, revision, &new).await? {
                *known = Some((new.revision, after));
                return Ok(outcome);
            }
        }
        Err(Fault::new(
            Code::RouteMapUnavailable,
            format!("other replicas keep changing the service {}", quoted(service)),
            "Try again.",
        ))
    }
}
