//! The operations on a sandbox that a client asks for. `reaper.rs` has the steps that happen by themselves.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};
use outfall_kit::snapshot::Offsets;
use serde::{Deserialize, Serialize};

use super::abandoned::AbandonedRecords;
use super::ledger::{Ledger, ParkedReport, Sandbox, State};
use super::request::{CreateRequest, ReleaseRequest, RenewRequest};
use super::route_map::{RouteMap, from_json, new_store_id, now};
use crate::kafka::Range;
use crate::kafka::groups::Group;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SandboxStatus {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Empty until the drain has ended.
    #[serde(flatten)]
    pub abandoned: AbandonedRecords,
}

impl RouteMap {
    /// Creates a sandbox. If an identical one is open, this renews that one instead.
    pub async fn create(&self, service: &str, request: &CreateRequest) -> Result<Sandbox, Fault> {
        self.create_sandbox(&request.to_sandbox(service, now())?).await
    }

    /// Stores the sandbox, creates its group, and then starts its claims.
    ///
    /// The group's offsets are sealed before the claims start, so they are not above the claims' start. The group
    /// therefore reads every record that the sandbox owns.
    pub(super) async fn create_sandbox(&self, wanted: &Sandbox) -> Result<Sandbox, Fault> {
        let service = &wanted.service;
        // `require_same_history` needs these two to be read in this order.
        let earlier_ledger = self.ledger(service).await?;
        let ends = self.end_offsets(&wanted.topics).await?;
        // A mirrored sandbox covers every topic that the service's gates have asked about, even one that does not
        // exist.
        if !wanted.is_mirrored
            && let Some((topic, _)) = ends.iter().find(|(_, partitions)| partitions.is_empty())
        {
            return Err(self.no_such_topic(topic).await);
        }
        earlier_ledger.require_same_history(&ends)?;
        self.require_gates(service, wanted.baseline_group()).await?;
        let sandbox = self
            .change(service, |ledger| {
                ledger.seal(&ends)?;
                ledger.begin_creation(wanted, now())
            })
            .await?;

        let finish = async {
            if sandbox.state == State::Pinning {
                let group = Group::open(&self.kafka, sandbox.group.clone()).await?;
                group.start_at_ends(&ranges_up_to(&ends)).await?;
            }
            self.set_claims(&sandbox.id, wanted).await
        };
        let outcome = finish.await;
        let is_new = sandbox.id == wanted.id;
        if outcome.is_err() && is_new {
            // If this fails too, the reaper releases the sandbox when it expires.
            let release = |ledger: &mut Ledger| {
                ledger.release(&sandbox.id, 0);
                Ok(())
            };
            let _ = self.change(service, release).await;
        }
        outcome
    }

    /// Gives the sandbox `id` the keys, topics and expiry of `wanted`, from the topics' current end offsets on.
    pub(super) async fn set_claims(&self, id: &str, wanted: &Sandbox) -> Result<Sandbox, Fault> {
        let ends = self.end_offsets(&wanted.topics).await?;
        self.change(&wanted.service, |ledger| {
            ledger.seal(&ends)?;
            ledger.open(id, wanted)?;
            ledger.find(id).cloned()
        })
        .await
    }

    /// Sets a new expiry, and fails if the sandbox has been released. A sandbox that is mirrored, or is still being
    /// created, stays as it is.
    pub async fn renew(&self, service: &str, name: &str, request: &RenewRequest) -> Result<Sandbox, Fault> {
        let expires_at = request.expires_at(now())?;
        self.note_ungated_members(self.ledger(service).await?.find(name)?).await;
        self.change(service, |ledger| {
            let mut renewed = ledger.find(name)?.clone();
            if renewed.state != State::Pinning {
                if renewed.until.is_some() {
                    renewed.until = Some(expires_at);
                }
                ledger.open(&renewed.id, &renewed)?;
            }
            ledger.find(&renewed.id).cloned()
        })
        .await
    }

    /// Ends the claims and returns. The reaper then waits for the drain, and deletes the group.
    pub async fn release(
        &self,
        service: &str,
        name: &str,
        request: &ReleaseRequest,
    ) -> Result<Sandbox, Fault> {
        let drain_until = request.drain_until(now())?;
        let sandbox = self.ledger(service).await?.find(name)?.clone();
        self.note_ungated_members(&sandbox).await;
        let ends = self.end_offsets(&sandbox.topics).await?;
        let released = self
            .change(service, |ledger| {
                ledger.seal(&ends)?;
                ledger.release(&sandbox.id, drain_until);
                ledger.find(&sandbox.id).cloned()
            })
            .await?;
        self.wake_reaper.notify_one();
        Ok(released)
    }

    /// Stores a processor's count of the sandbox's parked events, unless a later count is already stored.
    pub async fn report_parked(
        &self,
        service: &str,
        name: &str,
        report: ParkedReport,
    ) -> Result<Sandbox, Fault> {
        self.change(service, |ledger| {
            let parked = &mut ledger.findings_mut(name)?.parked;
            if parked.is_none_or(|stored| stored.as_of <= report.as_of) {
                *parked = Some(report);
            }
            ledger.find(name).cloned()
        })
        .await
    }

    pub async fn status(&self, service: &str, name: &str) -> Result<SandboxStatus, Fault> {
        let sandbox = self.ledger(service).await?.find(name)?.clone();
        let mut abandoned = AbandonedRecords::default();
        if sandbox.state >= State::Closing
            && let Some(json) = self.store.read_abandoned(service, &sandbox.id).await?
        {
            abandoned = from_json(service, &json)?;
        }
        Ok(SandboxStatus { sandbox, abandoned })
    }

    /// The sandboxes of one service, or of every service, including the released ones.
    pub async fn list(&self, only_service: Option<&str>) -> Result<Vec<Sandbox>, Fault> {
        let mut sandboxes = Vec::new();
        for service in self.store.services().await? {
            if only_service.is_none_or(|only| only == service) {
                sandboxes.extend_from_slice(&self.ledger(&service).await?.book.sandboxes);
            }
        }
        Ok(sandboxes)
    }

    /// Deletes the service's seals, claims and sandboxes. Every sandbox must have been released.
    pub async fn reset(&self, service: &str) -> Result<(), Fault> {
        let old_book = self
            .change(service, |ledger| {
                let old_book = ledger.book.clone();
                ledger.reset(new_store_id())?;
                Ok(old_book)
            })
            .await?;
        for sandbox in &old_book.sandboxes {
            self.store.delete_abandoned(service, &sandbox.id).await?;
        }
        tracing::warn!("the service {} has been reset", quoted(service));
        Ok(())
    }

    async fn no_such_topic(&self, topic: &str) -> Fault {
        let topics =
            self.with_metadata_client(async |client| client.topics().await).await.unwrap_or_default();
        let fix = match closest_match(topic, topics.iter().map(|(name, _)| name.as_str())) {
            Some(similar) => format!("Did you mean {}?", quoted(similar)),
            None => "Create it first.".into(),
        };
        Fault::new(Code::NotFound, format!("the topic {} does not exist", quoted(topic)), fix)
    }
}

/// For each partition, the range from offset 0 to its end offset.
fn ranges_up_to(ends: &Offsets) -> Vec<Range> {
    let mut ranges = Vec::new();
    for (topic, partitions) in ends {
        for (&partition, end) in partitions {
            ranges.push(Range { topic: topic.clone(), partition, start: 0, end: end.0 });
        }
    }
    ranges
}
