//! One instance of the route map: its connections, and the one way in which it changes a ledger.
//!
//! An operation first reads the topics' end offsets from Kafka, and then changes the service's [`Ledger`] with
//! one compare-and-set in Postgres. No reply holds anything that is not committed there. Instances therefore
//! share nothing but the database, and any of them can finish what another began.
//!
//! `lifecycle.rs`, `reaper.rs`, `abandoned.rs` and `explain.rs` add the other operations to [`RouteMap`].

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Offset, Offsets, Snapshot};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::ledger::Ledger;
use super::metrics::Metrics;
use super::store::{RouteStore, ServiceRow};
use crate::kafka::{self, Consumer, Isolation};
use crate::postgres::Conninfo;

/// Ends the fix of a fault about a missing permission.
pub const PERMISSIONS: &str = "`outfall policy FILE --route-map SERVICE --format postgres` prints the route map's permissions, and so do the formats acl and iam.";
const MAX_SERVICES: usize = 10_000;
/// How many times a change is tried while other instances keep changing the same ledger.
const MAX_CHANGE_ATTEMPTS: usize = 50;

pub struct RouteMap {
    pub(super) store: RouteStore,
    pub(super) kafka: kafka::Settings,
    /// Looks up topics and offsets. It is dropped after a fault, so that the next client reads its credentials again.
    metadata_client: tokio::sync::Mutex<Option<Arc<Consumer>>>,
    caches: Mutex<HashMap<String, Arc<ServiceCache>>>,
    /// Makes the reaper look for work before its next round is due.
    pub(super) wake_reaper: Notify,
    pub(super) metrics: Metrics,
}

/// What this instance remembers about one service.
#[derive(Default)]
struct ServiceCache {
    /// The ledger as it was last read or written. The lock also makes this instance's changes take turns.
    ledger: tokio::sync::Mutex<Option<StoredLedger>>,
    last_refresh: tokio::sync::Mutex<Option<Refresh>>,
}

struct StoredLedger {
    revision: i64,
    ledger: Ledger,
}

/// One attempt to seal some topics and take a snapshot of them.
struct Refresh {
    started_at: Instant,
    topics: BTreeSet<String>,
    outcome: Result<Snapshot, Fault>,
}

/// The current time in Unix seconds.
pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// A random id for a new or reset ledger.
pub fn new_store_id() -> String {
    uuid::Uuid::from_u128(fastrand::u128(..)).simple().to_string()
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map has strings or numbers as keys")
}

/// Parses JSON from one of the service's rows.
pub fn from_json<T: DeserializeOwned>(service: &str, text: &str) -> Result<T, Fault> {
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
            metadata_client: Default::default(),
            caches: Mutex::default(),
            wake_reaper: Notify::new(),
            metrics: Metrics::new(),
        }
    }

    /// Checks that Postgres and Kafka both answer. This creates the tables if they do not exist.
    pub async fn check(&self) -> Result<(), Fault> {
        self.store.services_due_by(0).await?;
        self.with_metadata_client(async |client| client.topics().await).await?;
        Ok(())
    }

    /// Seals the topics at their current end offsets, and returns their seals and claims.
    ///
    /// A service has one refresh at a time. The calls that queue up during a refresh share the next one, because it
    /// starts after all of them and so covers every record that they have seen.
    pub async fn snapshot(&self, service: &str, topics: &BTreeSet<String>) -> Result<Snapshot, Fault> {
        let asked_at = Instant::now();
        let cache = self.cache_of(service)?;
        let mut last_refresh = cache.last_refresh.lock().await;
        if let Some(refresh) = &*last_refresh
            && refresh.started_at >= asked_at
            && refresh.topics == *topics
        {
            return refresh.outcome.clone();
        }
        let started_at = Instant::now();
        let outcome = self.refresh(service, topics).await;
        *last_refresh = Some(Refresh { started_at, topics: topics.clone(), outcome: outcome.clone() });
        outcome
    }

    async fn refresh(&self, service: &str, topics: &BTreeSet<String>) -> Result<Snapshot, Fault> {
        let ends = self.end_offsets(topics).await?;
        self.change(service, |ledger| {
            ledger.seal(&ends)?;
            Ok(ledger.snapshot(service, topics))
        })
        .await
    }

    fn cache_of(&self, service: &str) -> Result<Arc<ServiceCache>, Fault> {
        let mut caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner);
        if caches.len() >= MAX_SERVICES && !caches.contains_key(service) {
            let cause = format!("the route map has been asked about {MAX_SERVICES} services");
            return Err(Fault::new(
                Code::Claim,
                cause,
                "Give consumers a fixed OUTFALL_SERVICE, delete the unused rows of outfall.services, and restart the route map.",
            ));
        }
        Ok(caches.entry(service.to_owned()).or_default().clone())
    }

    /// Runs `request` on the shared Kafka client, and connects one first if there is none.
    pub(super) async fn with_metadata_client<T>(
        &self,
        request: impl AsyncFnOnce(&Consumer) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let connected = self.metadata_client.lock().await.clone();
        let client = match connected {
            Some(client) => client,
            None => Arc::new(Consumer::connect(&self.kafka, Isolation::Uncommitted).await?),
        };
        let outcome = request(&client).await;
        *self.metadata_client.lock().await = outcome.is_ok().then_some(client);
        outcome
    }

    /// The end offset of each partition. A topic that does not exist is included, without partitions.
    pub(super) async fn end_offsets(&self, topics: &BTreeSet<String>) -> Result<Offsets, Fault> {
        let mut offsets = Offsets::new();
        for topic in topics {
            let ends = self.with_metadata_client(async |client| client.ends(topic).await).await?;
            offsets.insert(topic.clone(), (0..).zip(ends.into_iter().map(Offset)).collect());
        }
        Ok(offsets)
    }

    /// The service's current ledger, which is empty for an unknown service.
    pub(super) async fn ledger(&self, service: &str) -> Result<Ledger, Fault> {
        self.change(service, |ledger| Ok(ledger.clone())).await
    }

    /// Applies `change` to the service's current ledger, and commits the result. If `change` fails or changes
    /// nothing, nothing is written.
    ///
    /// If another instance commits first, `change` is called again on the newer ledger.
    pub(super) async fn change<T>(
        &self,
        service: &str,
        change: impl Fn(&mut Ledger) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let cache = self.cache_of(service)?;
        let mut cached = cache.ledger.lock().await;
        for _ in 0..MAX_CHANGE_ATTEMPTS {
            self.reload(service, &mut cached).await?;
            let old_revision = cached.as_ref().map(|stored| stored.revision);
            let before = match &*cached {
                Some(stored) => stored.ledger.clone(),
                None => Ledger::new(new_store_id()),
            };
            let mut after = before.clone();
            let outcome = change(&mut after)?;
            if after == before {
                return Ok(outcome);
            }
            let must_write_book = old_revision.is_none() || after.book != before.book;
            let row = ServiceRow {
                revision: fastrand::i64(1..),
                seals: to_json(&after.seals),
                book: must_write_book.then(|| to_json(&*after.book)),
                due_at: after.due_at(),
            };
            if self.store.compare_and_set(service, old_revision, &row).await? {
                *cached = Some(StoredLedger { revision: row.revision, ledger: after });
                return Ok(outcome);
            }
        }
        Err(Fault::new(
            Code::RouteMapUnavailable,
            format!("other instances of the route map keep changing the service {}", quoted(service)),
            "Try again.",
        ))
    }

    /// Brings `cached` up to date with Postgres. It becomes `None` if the service has no row.
    async fn reload(&self, service: &str, cached: &mut Option<StoredLedger>) -> Result<(), Fault> {
        // No row has revision 0.
        let cached_revision = cached.as_ref().map_or(0, |stored| stored.revision);
        let row = self.store.read(service, cached_revision).await?;
        let previous = cached.take();
        *cached = match row {
            None => None,
            Some(ServiceRow { book: None, .. }) => previous,
            Some(ServiceRow { revision, seals, book: Some(book), .. }) => {
                let ledger =
                    Ledger { seals: from_json(service, &seals)?, book: Arc::new(from_json(service, &book)?) };
                Some(StoredLedger { revision, ledger })
            }
        };
        Ok(())
    }
}
