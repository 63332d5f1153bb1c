//! The route map's background tasks. They expire sandboxes, end their drains, delete their groups, and prune
//! old claims.
//!
//! Every instance runs all of them. Each step only moves a sandbox forward and can be repeated, so two instances
//! may take the same step, and the next round finds whatever a crash left unfinished.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::Fault;
use outfall_core::text::{counted, quoted};
use outfall_kit::snapshot::{Offset, Offsets};
use tokio::task::JoinHandle;

use super::fault_log::FaultLog;
use super::ledger::{DEFAULT_DRAIN_SECONDS, Sandbox, State};
use super::route_map::{RouteMap, now, to_json};
use crate::kafka;

/// How often the reaper looks for sandboxes that are due, while no step is running.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often it looks while a step is running.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_STEPS: usize = 8;
/// How often the reaper looks for groups of released sandboxes.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SWEEPS_PER_PRUNE: u32 = 60;

/// Never returns.
pub async fn run(map: Arc<RouteMap>) {
    tokio::join!(advance_due_sandboxes(&map), sweep(&map));
}

/// Keeps taking the next step for each sandbox that is due. Each step has its own task, because it can wait long
/// for Kafka.
async fn advance_due_sandboxes(map: &Arc<RouteMap>) {
    let mut steps_by_sandbox: HashMap<String, JoinHandle<Result<(), Fault>>> = HashMap::new();
    let mut faults = FaultLog::default();
    loop {
        let finished: Vec<_> = steps_by_sandbox.extract_if(|_, step| step.is_finished()).collect();
        for (_, step) in finished {
            if let Err(fault) = step.await.unwrap_or_else(|_| Err(Fault::internal("a sandbox's release"))) {
                faults.report(map, fault);
            }
        }
        let mut due = map.due_sandboxes().await.unwrap_or_else(|fault| {
            faults.report(map, fault);
            Vec::new()
        });
        // In a fixed order, sandboxes that are stuck could keep the others from ever getting a turn.
        fastrand::shuffle(&mut due);
        for sandbox in due {
            if steps_by_sandbox.len() < MAX_CONCURRENT_STEPS && !steps_by_sandbox.contains_key(&sandbox.id) {
                let map = map.clone();
                steps_by_sandbox
                    .insert(sandbox.id.clone(), tokio::spawn(async move { map.take_step(&sandbox).await }));
            }
        }
        let interval = if steps_by_sandbox.is_empty() { IDLE_INTERVAL } else { BUSY_INTERVAL };
        let _ = tokio::time::timeout(interval, map.wake_reaper.notified()).await;
    }
}

/// Keeps cleaning up after released sandboxes.
async fn sweep(map: &RouteMap) {
    let mut faults = FaultLog::default();
    for round in (0..SWEEPS_PER_PRUNE).cycle() {
        if let Err(fault) = map.delete_recreated_groups().await {
            faults.report(map, fault);
        }
        if round == 0
            && let Err(fault) = map.prune().await
        {
            faults.report(map, fault);
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

impl RouteMap {
    async fn due_sandboxes(&self) -> Result<Vec<Sandbox>, Fault> {
        let now = now();
        let is_due = |sandbox: &&Sandbox| sandbox.due_at().is_some_and(|time| time <= now);
        let mut due = Vec::new();
        for service in self.store.services_due_by(now).await? {
            let book = self.ledger(&service).await?.book;
            due.extend(book.sandboxes.iter().filter(is_due).cloned());
        }
        Ok(due)
    }

    /// Moves a sandbox that is due as far towards [`State::Released`] as it can go at the moment.
    async fn take_step(&self, sandbox: &Sandbox) -> Result<(), Fault> {
        let Sandbox { id, service, state, .. } = sandbox;
        if *state <= State::Open {
            return self.expire(sandbox).await;
        }
        let book = self.ledger(service).await?.book;
        let claims: Vec<_> = book.claims.iter().filter(|claim| claim.sandbox == *id).cloned().collect();
        let has_time_left = *state == State::Draining && sandbox.until > Some(now());
        let saved = self.status(service, id).await?.abandoned;
        // A closing sandbox is searched again, because its consumers can still commit as they leave.
        if *state == State::Draining || saved.total() > 0 {
            // While there is time left, one uncommitted record is enough to know that the drain continues.
            let limit = if has_time_left { 1 } else { u64::MAX };
            let found = self.find_uncommitted(sandbox, &claims, limit).await?;
            if has_time_left && found.count > 0 {
                return Ok(());
            }
            self.store.save_abandoned(service, id, found.total(), &to_json(&found)).await?;
            self.change(service, |ledger| {
                ledger.advance(id, State::Closing, now());
                Ok(())
            })
            .await?;
        }
        // Kafka does not delete a group that still has a member. A later round then tries again.
        let is_deleted = kafka::admin::delete_groups(&self.kafka, &[&sandbox.group]).await? == [true];
        if is_deleted {
            self.mark_released(service, id).await?;
        }
        Ok(())
    }

    /// Only the instance that makes this change logs the release, and counts the abandoned records.
    async fn mark_released(&self, service: &str, id: &str) -> Result<(), Fault> {
        let was_released = self
            .change(service, |ledger| {
                let was_released = ledger.find(id)?.state == State::Released;
                ledger.advance(id, State::Released, now());
                Ok(was_released)
            })
            .await?;
        if !was_released {
            let count = self.status(service, id).await?.abandoned.count;
            self.metrics.abandoned_records.inc_by(count);
            tracing::info!(
                "released the sandbox {} of {}, with {} abandoned",
                quoted(id),
                quoted(service),
                counted(count, "record")
            );
        }
        Ok(())
    }

    /// Releases an expired sandbox, unless it has been renewed or otherwise changed since it was read.
    async fn expire(&self, sandbox: &Sandbox) -> Result<(), Fault> {
        let ends = self.end_offsets(&sandbox.topics).await?;
        self.change(&sandbox.service, |ledger| {
            if ledger.find(&sandbox.id)? == sandbox {
                ledger.seal(&ends)?;
                ledger.release(&sandbox.id, now() + DEFAULT_DRAIN_SECONDS);
            }
            Ok(())
        })
        .await
    }

    /// Deletes the groups of released sandboxes that exist again. A consumer that was disconnected while its sandbox
    /// ended recreates the group when it reconnects.
    async fn delete_recreated_groups(&self) -> Result<(), Fault> {
        let sandboxes = self.list(None).await?;
        let released_groups: BTreeSet<&str> = sandboxes
            .iter()
            .filter(|sandbox| sandbox.state == State::Released)
            .map(|sandbox| sandbox.group.as_str())
            .collect();
        if released_groups.is_empty() {
            return Ok(());
        }
        let groups = kafka::admin::groups(&self.kafka).await?;
        let recreated_groups: Vec<&str> =
            groups.iter().map(String::as_str).filter(|group| released_groups.contains(group)).collect();
        if !recreated_groups.is_empty() {
            kafka::admin::delete_groups(&self.kafka, &recreated_groups).await?;
        }
        Ok(())
    }

    /// Removes old claims and sandboxes from every ledger, and the lists of those sandboxes' abandoned records.
    async fn prune(&self) -> Result<(), Fault> {
        for service in self.store.services().await? {
            let book = self.ledger(&service).await?.book;
            let topics_of_ended_claims: BTreeSet<&String> =
                book.claims.iter().filter_map(|claim| claim.end.as_ref()).flat_map(Offsets::keys).collect();
            let mut starts = Offsets::new();
            for topic in topics_of_ended_claims {
                let ranges = self.with_metadata_client(async |client| client.ranges(topic).await).await?;
                let by_partition =
                    ranges.iter().map(|range| (range.partition, Offset(range.start))).collect();
                starts.insert(topic.clone(), by_partition);
            }
            let removed_ids = self.change(&service, |ledger| Ok(ledger.prune(&starts, now()))).await?;
            for id in removed_ids {
                self.store.delete_abandoned(&service, &id).await?;
            }
        }
        Ok(())
    }
}
