//! Expiry, the drain, and the end of a sandbox's group.
//!
//! Every replica does all of this. Each step only moves a sandbox forward and can be repeated, so two
//! may take the same one, and a crash leaves nothing that the next round does not find.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outfall_core::fault::Fault;
use outfall_core::text::{counted, quoted};
use outfall_kit::snapshot::{Offset, Offsets};
use tokio::task::JoinHandle;

use super::ledger::{DEFAULT_DRAIN_SECONDS, Sandbox, State};
use super::route_map::{RouteMap, encode, now};
use crate::kafka;

const INTERVAL: Duration = Duration::from_secs(1);
const BUSY_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// Of sweeps.
const PRUNE_EVERY: u32 = 60;
const MAX_AT_ONCE: usize = 8;
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// Never ends.
pub async fn keep_tidy(map: Arc<RouteMap>) {
    tokio::join!(follow_sandboxes(&map), sweep(&map));
}

/// Counts each fault, and logs one now and then.
#[derive(Default)]
pub struct Complaints(Option<Instant>);

impl Complaints {
    pub fn note(&mut self, map: &RouteMap, outcome: Result<(), Fault>) {
        let Err(fault) = outcome.map_err(|fault| fault.without_file(super::route_map::RIGHTS)) else {
            return;
        };
        map.counts.failed_chores.fetch_add(1, Relaxed);
        if self.0.is_none_or(|at| at.elapsed() >= REMINDER_INTERVAL) {
            tracing::warn!(code = fault.code.name(), "retrying: {fault}");
            self.0 = Some(Instant::now());
        }
    }
}

async fn follow_sandboxes(map: &Arc<RouteMap>) {
    let (mut running, mut complaints) =
        (HashMap::<String, JoinHandle<Result<(), Fault>>>::new(), Complaints::default());
    loop {
        for (_, step) in running.extract_if(|_, step| step.is_finished()).collect::<Vec<_>>() {
            complaints.note(map, step.await.unwrap_or_else(|_| Err(Fault::internal("a sandbox's release"))));
        }
        let mut due = Vec::new();
        complaints.note(map, map.due().await.map(|found| due = found));
        // So that those that are stuck cannot starve the rest.
        fastrand::shuffle(&mut due);
        for sandbox in due {
            if running.len() < MAX_AT_ONCE && !running.contains_key(&sandbox.id) {
                let map = map.clone();
                running.insert(sandbox.id.clone(), tokio::spawn(async move { map.step(&sandbox).await }));
            }
        }
        let _ = tokio::time::timeout(
            if running.is_empty() { INTERVAL } else { BUSY_INTERVAL },
            map.has_work.notified(),
        )
        .await;
    }
}

async fn sweep(map: &RouteMap) {
    let mut complaints = Complaints::default();
    for round in (0..PRUNE_EVERY).cycle() {
        complaints.note(map, map.delete_revenants().await);
        if round == 0 {
            complaints.note(map, map.prune().await);
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

impl RouteMap {
    async fn due(&self) -> Result<Vec<Sandbox>, Fault> {
        let (mut due, now) = (Vec::new(), now());
        for service in self.store.services(Some(now)).await? {
            due.extend(
                self.ledger(&service)
                    .await?
                    .book
                    .sandboxes
                    .iter()
                    .filter(|sandbox| sandbox.due_at().is_some_and(|at| at <= now))
                    .cloned(),
            );
        }
        Ok(due)
    }

    async fn step(&self, sandbox: &Sandbox) -> Result<(), Fault> {
        let Sandbox { id, service, state, .. } = sandbox;
        if *state <= State::Open {
            return self.expire(sandbox).await;
        }
        let claims: Vec<_> = self
            .ledger(service)
            .await?
            .book
            .claims
            .iter()
            .filter(|claim| claim.sandbox == *id)
            .cloned()
            .collect();
        let is_patient = *state == State::Draining && sandbox.until > Some(now());
        let mut left = self.standing(service, id).await?.leftovers;
        if *state == State::Draining || left.size() > 0 {
            left = self.leftovers(sandbox, &claims, if is_patient { 1 } else { u64::MAX }).await?;
            if is_patient && left.abandoned_count > 0 {
                return Ok(());
            }
            self.store.save_abandoned(service, id, left.size(), &encode(&left)).await?;
            self.change(service, |ledger| {
                ledger.advance(id, State::Closing, now());
                Ok(())
            })
            .await?;
        }
        if kafka::admin::delete_groups(&self.kafka, &[&sandbox.group]).await? == [true] {
            let release = |ledger: &mut super::ledger::Ledger| {
                let is_first = ledger.find(id)?.state != State::Released;
                ledger.advance(id, State::Released, now());
                Ok(is_first)
            };
            if self.change(service, release).await? {
                let count = self.standing(service, id).await?.leftovers.abandoned_count;
                self.counts.abandoned_records.fetch_add(count, Relaxed);
                tracing::info!(
                    "released the sandbox {} of {}, with {} abandoned",
                    quoted(id),
                    quoted(service),
                    counted(count, "record")
                );
            }
        }
        Ok(())
    }

    /// It looks again, since the sandbox may have been renewed meanwhile.
    async fn expire(&self, sandbox: &Sandbox) -> Result<(), Fault> {
        let ends = self.ends(&sandbox.topics).await?;
        self.change(&sandbox.service, |ledger| {
            if ledger.find(&sandbox.id)? == sandbox {
                ledger.seal(&ends)?;
                ledger.release(&sandbox.id, now() + DEFAULT_DRAIN_SECONDS);
            }
            Ok(())
        })
        .await
    }

    /// A consumer that was cut off while its sandbox ended makes the group again when it is back.
    async fn delete_revenants(&self) -> Result<(), Fault> {
        let all = self.list(None, true).await?;
        let ended: BTreeSet<_> = all
            .iter()
            .filter(|sandbox| sandbox.state == State::Released)
            .map(|sandbox| &*sandbox.group)
            .collect();
        let groups = if ended.is_empty() { Vec::new() } else { kafka::admin::groups(&self.kafka).await? };
        let revenants: Vec<_> =
            groups.iter().map(|group| &**group).filter(|group| ended.contains(group)).collect();
        if !revenants.is_empty() {
            kafka::admin::delete_groups(&self.kafka, &revenants).await?;
        }
        Ok(())
    }

    async fn prune(&self) -> Result<(), Fault> {
        for service in self.store.services(None).await? {
            let (book, mut starts) = (self.ledger(&service).await?.book, Offsets::new());
            for topic in BTreeSet::from_iter(
                book.claims.iter().filter_map(|claim| claim.end.as_ref()).flat_map(Offsets::keys),
            ) {
                let ranges = self.with_metadata_client(async |scout| scout.ranges(topic).await).await?;
                starts.insert(
                    topic.clone(),
                    ranges.iter().map(|range| (range.partition, Offset(range.start))).collect(),
                );
            }
            for id in self.change(&service, |ledger| Ok(ledger.prune(&starts, now()))).await? {
                self.store.forget_abandoned(&service, &id).await?;
            }
        }
        Ok(())
    }
}
