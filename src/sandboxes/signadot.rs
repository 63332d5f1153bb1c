//! Mirrors the routing rules of Signadot's route server as sandboxes and claims.
//!
//! Those rules say who has a key now, and have no history. The mirror turns each change into the start or end of
//! a claim at the current seal, so all gates agree on it, however late the mirror saw it.
//!
//! Only a complete, valid reply changes anything. One instance mirrors at a time, so that an older reply cannot
//! undo a newer one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use serde::Deserialize;

use super::fault_log::FaultLog;
use super::ledger::{Sandbox, State};
use super::remote::RouteServerClient;
use super::request::{CreateRequest, ReleaseRequest, validate_service};
use super::route_map::{RouteMap, now};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(600);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SignadotMirror {
    client: RouteServerClient,
    /// If this is empty, each workload maps to the service with the same name.
    mappings: Vec<WorkloadMapping>,
    backoffs: BTreeMap<SandboxName, Backoff>,
}

/// One `--signadot-service` flag.
#[derive(Clone)]
pub struct WorkloadMapping {
    /// `NAME` or `NAMESPACE/NAME`.
    pub workload: String,
    pub service: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    /// A reply of `{}` means that there are no rules.
    routing_rules: Option<Vec<Rule>>,
    /// Kept so that an error with status 200 is not mistaken for an empty list of rules.
    #[serde(flatten)]
    other_fields: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    routing_key: String,
    /// The workload whose requests are rerouted.
    baseline: Resource,
    destination_sandbox: Resource,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    #[serde(default)]
    namespace: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SandboxName {
    service: String,
    name: String,
}

type KeysBySandbox = BTreeMap<SandboxName, BTreeSet<String>>;

/// Delays the next attempt to create a sandbox. Each failed attempt can leave a released sandbox in the ledger for
/// a week, so the pauses double.
struct Backoff {
    first_failure_at: Instant,
    next_attempt_at: Instant,
}

impl SignadotMirror {
    pub fn new(client: RouteServerClient, mappings: Vec<WorkloadMapping>) -> SignadotMirror {
        SignadotMirror { client, mappings, backoffs: BTreeMap::new() }
    }

    /// Never returns.
    pub async fn run(mut self, map: Arc<RouteMap>) {
        let mut faults = FaultLog::default();
        loop {
            if let Err(fault) = self.mirror_once(&map).await {
                faults.report(&map, fault);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Makes the mirrored sandboxes match the current rules. A fault with one sandbox does not keep the others from
    /// being updated, and the first such fault is returned.
    async fn mirror_once(&mut self, map: &RouteMap) -> Result<(), Fault> {
        let Some(_lock) = map.store.try_lock_mirror().await? else { return Ok(()) };
        let mut wanted = self.keys_by_sandbox(self.fetch_rules().await?);
        let mut outcome = Ok(());

        for existing in map.list(None).await? {
            if !existing.is_mirrored || existing.state != State::Open {
                continue;
            }
            let name = SandboxName { service: existing.service.clone(), name: existing.name.clone() };
            let updated = match wanted.remove(&name) {
                Some(keys) => update_sandbox(map, &existing, &name, keys).await,
                None => {
                    let request = ReleaseRequest { drain_seconds: None };
                    map.release(&existing.service, &existing.id, &request).await.map(drop)
                }
            };
            outcome = outcome.and(updated);
        }

        // The sandboxes that remain in `wanted` do not exist yet.
        self.backoffs.retain(|name, _| wanted.contains_key(name));
        let known_services = map.store.services().await?;
        for (name, keys) in wanted {
            let must_wait =
                self.backoffs.get(&name).is_some_and(|backoff| Instant::now() < backoff.next_attempt_at);
            if must_wait || !known_services.contains(&name.service) {
                continue;
            }
            let created = create_sandbox(map, &name, keys).await;
            // A conflict over a key is found before the sandbox is stored, so retrying it at once leaves nothing
            // behind.
            if created.as_ref().is_err_and(|fault| fault.code != Code::Claim) {
                self.back_off(name);
            }
            outcome = outcome.and(created);
        }
        outcome
    }

    async fn fetch_rules(&self) -> Result<Vec<Rule>, Fault> {
        let reply: Reply = self.client.call("/api/v1/workloads/routing-rules".into(), None).await?;
        if reply.routing_rules.is_none() && !reply.other_fields.is_empty() {
            return Err(Fault::new(
                Code::RouteMapUnavailable,
                "Signadot's reply holds no routing rules",
                "Check --signadot.",
            ));
        }
        Ok(reply.routing_rules.unwrap_or_default())
    }

    fn keys_by_sandbox(&self, rules: Vec<Rule>) -> KeysBySandbox {
        let mut keys = KeysBySandbox::new();
        for rule in rules {
            for service in self.services_of(&rule.baseline) {
                if validate_service(&service).is_ok() {
                    let name = SandboxName { service, name: rule.destination_sandbox.name.clone() };
                    keys.entry(name).or_default().insert(rule.routing_key.clone());
                }
            }
        }
        keys
    }

    fn services_of(&self, workload: &Resource) -> Vec<String> {
        if self.mappings.is_empty() {
            return vec![workload.name.clone()];
        }
        let full_name = format!("{}/{}", workload.namespace, workload.name);
        self.mappings
            .iter()
            .filter(|mapping| mapping.workload == workload.name || mapping.workload == full_name)
            .map(|mapping| mapping.service.clone())
            .collect()
    }

    /// Waits as long again as the sandbox has been failing, which doubles the pause each time.
    fn back_off(&mut self, name: SandboxName) {
        let now = Instant::now();
        let backoff =
            self.backoffs.entry(name).or_insert(Backoff { first_failure_at: now, next_attempt_at: now });
        backoff.next_attempt_at = now + backoff.first_failure_at.elapsed().min(MAX_BACKOFF);
    }
}

/// Creates a mirrored sandbox, unless the service has no known topics yet.
async fn create_sandbox(map: &RouteMap, name: &SandboxName, keys: BTreeSet<String>) -> Result<(), Fault> {
    let topics = topics_of(map, &name.service).await?;
    if !topics.is_empty() {
        map.create_sandbox(&mirrored_sandbox(name, topics, keys)?).await?;
    }
    Ok(())
}

/// Gives an existing sandbox the keys that it now has in Signadot, on all the topics that its service now reads.
async fn update_sandbox(
    map: &RouteMap,
    existing: &Sandbox,
    name: &SandboxName,
    keys: BTreeSet<String>,
) -> Result<(), Fault> {
    let wanted = mirrored_sandbox(name, topics_of(map, &name.service).await?, keys)?;
    // Keys are given up in a separate step. Otherwise two sandboxes that swap keys would block each other forever.
    if !existing.keys.is_subset(&wanted.keys) {
        let kept_keys = &existing.keys & &wanted.keys;
        map.set_claims(&existing.id, &Sandbox { keys: kept_keys, ..wanted.clone() }).await?;
    }
    if !wanted.keys.is_subset(&existing.keys) || wanted.topics != existing.topics {
        map.set_claims(&existing.id, &wanted).await?;
    }
    Ok(())
}

/// Every topic that the route map has sealed for the service.
async fn topics_of(map: &RouteMap, service: &str) -> Result<BTreeSet<String>, Fault> {
    Ok(map.ledger(service).await?.seals.into_keys().collect())
}

/// A sandbox that does not expire. The mirror releases it when its rules are gone.
fn mirrored_sandbox(
    name: &SandboxName,
    topics: BTreeSet<String>,
    keys: BTreeSet<String>,
) -> Result<Sandbox, Fault> {
    let request = CreateRequest { name: name.name.clone(), topics, keys, ttl_seconds: None };
    Ok(Sandbox { is_mirrored: true, until: None, ..request.to_sandbox(&name.service, now())? })
}
