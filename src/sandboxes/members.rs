//! What the members of a service's consumer groups show: whether the baseline has gates, and whether a sandbox is
//! reading.
//!
//! A gate announces itself in its consumer's client id, which contains `-outfall-gate[SERVICE]`. Kafka lists the
//! client id of every member of a group, so the route map needs no heartbeats and no list of its own.

use std::collections::BTreeSet;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, quoted};
use serde::{Deserialize, Serialize};

use super::ledger::{Sandbox, State};
use super::request::validate_service;
use super::route_map::RouteMap;
use crate::kafka::GroupMember;

pub const HOW_TO_ADD_GATES: &str = "Run every consumer of the baseline with a current kit, with OUTFALL_ROUTES_URL \
    set, and with the same OUTFALL_SERVICE as the sandbox. docs/sandboxes.md says what your own poll loop needs.";
const MAX_NAMED_MEMBERS: usize = 5;
const MAX_CLIENT_ID_BYTES: usize = 200;

/// Whether a sandbox's consumers have started. The API returns this.
#[derive(Serialize, Deserialize)]
pub struct Readers {
    pub members: usize,
    /// The members whose kit does not announce a gate. Such a kit does not report its dead letters either.
    pub ungated_members: Vec<String>,
    /// The sandbox's topics that have a partition which is assigned to no member.
    pub unread_topics: BTreeSet<String>,
}

/// Describes each member that has no gate for this service, as in `"rdkafka" at 10.0.0.7`.
fn describe_ungated(members: &[GroupMember], service: &str) -> Vec<String> {
    let marker = format!("-outfall-gate[{service}]");
    let describe = |member: &GroupMember| {
        let client_id = member.client_id.as_bytes();
        let host = printable(member.host.trim_start_matches('/').as_bytes());
        format!("{} at {host}", quoted(&client_id[..client_id.len().min(MAX_CLIENT_ID_BYTES)]))
    };
    members.iter().filter(|member| !member.client_id.contains(&marker)).map(describe).collect()
}

impl RouteMap {
    async fn members_of(&self, group: &str) -> Result<Vec<GroupMember>, Fault> {
        self.with_metadata_client(async |client| client.group_members(group).await).await
    }

    /// Fails if the baseline's group has a member without a gate. That member would handle a sandbox's records too.
    pub(super) async fn require_gates(&self, service: &str, baseline_group: &str) -> Result<(), Fault> {
        let ungated = describe_ungated(&self.members_of(baseline_group).await?, service);
        if ungated.is_empty() {
            return Ok(());
        }
        let cause = format!(
            "the baseline would handle the sandbox's records too, because the group {} has {} without a gate for the service {}: {}",
            quoted(baseline_group),
            counted(ungated.len() as u64, "member"),
            quoted(service),
            ungated[..ungated.len().min(MAX_NAMED_MEMBERS)].join(", ")
        );
        Err(Fault::new(Code::Claim, cause, HOW_TO_ADD_GATES))
    }

    /// Checks the group that a starting sandbox names as its baseline's, and keeps it for later checks. The route map
    /// cannot otherwise know a group whose name differs from the service's.
    pub(super) async fn adopt_baseline_group(
        &self,
        service: &str,
        name: &str,
        group: &str,
    ) -> Result<(), Fault> {
        validate_service(group)?;
        let sandbox = self.ledger(service).await?.find(name)?.clone();
        // The gate itself reports a sandbox that has ended, and a consumer that was given the sandbox's own group.
        if sandbox.state > State::Open || group == sandbox.group {
            return Ok(());
        }
        self.change(service, |ledger| {
            ledger.findings_mut(&sandbox.id)?.baseline_group = (group != service).then(|| group.to_owned());
            Ok(())
        })
        .await?;
        self.require_gates(service, group).await
    }

    /// Records the members without a gate that have joined the baseline since the claim, so that the release can
    /// report them. A failure of this check does not prevent a renewal or a release.
    pub(super) async fn note_ungated_members(&self, sandbox: &Sandbox) {
        if sandbox.state != State::Open || !sandbox.findings.ungated_members.is_empty() {
            return;
        }
        let check = async {
            let members = self.members_of(sandbox.baseline_group()).await?;
            let mut ungated = describe_ungated(&members, &sandbox.service);
            ungated.truncate(MAX_NAMED_MEMBERS);
            self.change(&sandbox.service, |ledger| {
                if !ungated.is_empty() {
                    ledger.findings_mut(&sandbox.id)?.ungated_members = ungated.clone();
                }
                Ok(())
            })
            .await
        };
        if let Err(fault) = check.await {
            tracing::warn!("could not check the gates of {}: {fault}", quoted(&sandbox.service));
        }
    }

    pub(super) async fn readers(&self, service: &str, name: &str) -> Result<Readers, Fault> {
        let sandbox = self.ledger(service).await?.find(name)?.clone();
        let members = self.members_of(&sandbox.group).await?;
        let assigned: BTreeSet<_> = members.iter().flat_map(|member| &member.partitions).collect();
        let mut unread_topics = BTreeSet::new();
        for (topic, ends) in self.end_offsets(&sandbox.topics).await? {
            if ends.keys().any(|partition| !assigned.contains(&(topic.clone(), *partition))) {
                unread_topics.insert(topic);
            }
        }
        Ok(Readers {
            members: members.len(),
            ungated_members: describe_ungated(&members, service),
            unread_topics,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_marker_of_this_service_counts_as_a_gate() {
        for (client_id, has_gate) in [
            ("rdkafka-outfall-gate[billing]", true),
            ("api-outfall-gate[billing]-0", true),
            ("rdkafka", false),
            ("rdkafka-outfall-gate[billing-v2]", false),
            ("rdkafka-outfall-gate[]", false),
        ] {
            let member =
                GroupMember { client_id: client_id.into(), host: "/10.0.0.7".into(), partitions: vec![] };
            assert_eq!(describe_ungated(&[member], "billing").is_empty(), has_gate, "{client_id}");
        }
    }
}
