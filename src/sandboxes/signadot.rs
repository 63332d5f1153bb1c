//! Mirrors the rules of Signadot's route server into claims.
//!
//! Those rules say who has a key now, and have no history. Here each change becomes a boundary at the
//! seal, so the gates agree on it however late it was seen. Only a whole, good reply changes anything,
//! and one replica mirrors at a time, so that an older reply cannot undo a newer one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault};
use serde::Deserialize;

use super::ledger::{Sandbox, State};
use super::reaper::Complaints;
use super::remote::RouteServerClient;
use super::request::{Creation, Release, require_service};
use super::route_map::{RouteMap, now};

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
pub const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Signadot {
    pub server: RouteServerClient,
    /// Workloads with their services. If there are none, a workload's name is its service's.
    pub services: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    routing_rules: Option<Vec<Rule>>,
    /// An error that comes with status 200 must not pass for an empty list.
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    routing_key: String,
    baseline: Named,
    destination_sandbox: Named,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    #[serde(default)]
    namespace: String,
}

/// Keys, by service and sandbox.
type Wanted = BTreeMap<(String, String), BTreeSet<String>>;

/// For each sandbox that could not be made: since when, and when it is tried next. Each try may leave an
/// ended sandbox in the ledger for a week, so the pauses double.
type Setbacks = BTreeMap<(String, String), (Instant, Instant)>;

impl Signadot {
    /// Never ends.
    pub async fn mirror(self, map: Arc<RouteMap>) {
        let (mut complaints, mut setbacks) = (Complaints::default(), Setbacks::new());
        loop {
            complaints.note(&map, self.round(&map, &mut setbacks).await);
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn round(&self, map: &RouteMap, setbacks: &mut Setbacks) -> Result<(), Fault> {
        let Some(_lead) = map.store.lead().await? else { return Ok(()) };
        let reply: Reply = self.server.call("/api/v1/workloads/routing-rules".into(), None).await?;
        if reply.routing_rules.is_none() && !reply.rest.is_empty() {
            return Err(Fault::new(
                Code::RouteMapUnavailable,
                "Signadot's reply holds no routing rules",
                "Check --signadot.",
            ));
        }
        let (mut wanted, mut outcome) = (self.wanted(reply.routing_rules.unwrap_or_default()), Ok(()));
        let mut live = map.list(None, false).await?;
        live.retain(|sandbox| sandbox.is_mirrored && sandbox.state == State::Open);
        for old in live {
            let step = match wanted.remove(&(old.service.clone(), old.name.clone())) {
                None => map.release(&old.service, &old.id, &Release { drain_seconds: None }).await.map(drop),
                Some(keys) => follow(map, &old, keys).await,
            };
            outcome = outcome.and(step);
        }
        setbacks.retain(|which, _| wanted.contains_key(which));
        let known = map.store.services(None).await?;
        for ((service, name), keys) in wanted.into_iter().filter(|((service, _), _)| known.contains(service))
        {
            let which = (service.clone(), name.clone());
            if setbacks.get(&which).is_some_and(|(_, next)| Instant::now() < *next) {
                continue;
            }
            let create = async {
                let topics: BTreeSet<_> = map.ledger(&service).await?.seals.into_keys().collect();
                if !topics.is_empty() {
                    map.establish(&Creation { name, topics, keys, ttl_seconds: None }.sandbox(
                        &service,
                        true,
                        now(),
                    )?)
                    .await?;
                }
                Ok(())
            };
            let created: Result<(), Fault> = create.await;
            if created.as_ref().is_err_and(|fault| fault.code != Code::Claim) {
                let (since, next) = setbacks.entry(which).or_insert((Instant::now(), Instant::now()));
                *next = Instant::now() + since.elapsed().min(LONGEST_PAUSE);
            }
            outcome = outcome.and(created);
        }
        outcome
    }

    fn wanted(&self, rules: Vec<Rule>) -> Wanted {
        let mut wanted = Wanted::new();
        for Rule { routing_key, baseline: Named { name, namespace }, destination_sandbox } in rules {
            let listed = self
                .services
                .iter()
                .filter(|(workload, _)| *workload == name || *workload == format!("{namespace}/{name}"));
            let services =
                listed.map(|(_, service)| service).chain(self.services.is_empty().then_some(&name));
            for service in services.filter(|service| require_service(service).is_ok()) {
                wanted
                    .entry((service.clone(), destination_sandbox.name.clone()))
                    .or_default()
                    .insert(routing_key.clone());
            }
        }
        wanted
    }
}

/// Brings a sandbox up to its present keys, on all the topics that its service reads by now.
async fn follow(map: &RouteMap, old: &Sandbox, keys: BTreeSet<String>) -> Result<(), Fault> {
    let topics = map.ledger(&old.service).await?.seals.into_keys().collect();
    let new = Creation { name: old.name.clone(), topics, keys, ttl_seconds: None }.sandbox(
        &old.service,
        true,
        now(),
    )?;
    // It gives keys up first, so that two sandboxes can swap theirs.
    if !old.keys.is_subset(&new.keys) {
        map.reclaim(&old.id, &Sandbox { keys: &old.keys & &new.keys, ..new.clone() }).await?;
    }
    if !new.keys.is_subset(&old.keys) || new.topics != old.topics {
        map.reclaim(&old.id, &new).await?;
    }
    Ok(())
}
