//! A service's sandboxes and claims, as they are stored in the column `book` of `outfall.services`.
//!
//! The JSON of these types is a stored format, of which `tests/formats/route-book-v1.json` is a sample. The API
//! also returns a [`Sandbox`] in this form.

use std::collections::BTreeSet;

use outfall_kit::snapshot::Claim;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Book {
    /// A random id that changes when the service is reset. It tells a gate that its older snapshots are invalid.
    pub store: String,
    /// The oldest comes first.
    pub sandboxes: Vec<Sandbox>,
    /// The open claims, and the ended ones whose records Kafka may still hold.
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// The name with a random suffix. A name can be used again after a release, but an id cannot.
    #[serde(rename = "sandbox")]
    pub id: String,
    pub name: String,
    pub service: String,
    /// The sandbox's consumer group.
    pub group: String,
    pub state: State,
    pub topics: BTreeSet<String>,
    /// The routing keys that the sandbox claims.
    pub keys: BTreeSet<String>,
    /// A time in Unix seconds, whose meaning depends on the state:
    ///
    /// - `Pinning` and `Open`: when the sandbox expires. `None` if it lasts for as long as Signadot has it.
    /// - `Draining`: when the drain ends.
    /// - `Closing` and `Released`: when the sandbox entered that state.
    pub until: Option<i64>,
    /// Whether the sandbox mirrors one of Signadot's.
    pub is_mirrored: bool,
    #[serde(flatten)]
    pub findings: Findings,
}

/// What the route map has learned about a sandbox since its creation. The JSON leaves out whatever is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// The baseline's consumer group, if the sandbox's gate has named one that differs from the service's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline_group: Option<String>,
    /// Some members of the baseline's group that had no gate while the claims were open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ungated_members: Vec<String>,
    /// The latest report from the sandbox's processors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parked: Option<ParkedReport>,
}

/// How many of a sandbox's events are parked in its database. Their offsets are committed, so Kafka does not show
/// that they are unhandled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParkedReport {
    pub count: u64,
    /// When the events were counted, in microseconds by that database's clock. Reports can arrive out of order.
    pub as_of: u64,
}

/// The states of a sandbox, in order. A sandbox never returns to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The group is being created, with its offsets at the ends of the topics. The sandbox is stored before that,
    /// so that a crash cannot leave a group that nobody will delete.
    Pinning,
    /// The claims are open.
    Open,
    /// The claims have ended, and the consumers are finishing the records that they own.
    Draining,
    /// The consumers are told to leave the group, so that it can be deleted.
    Closing,
    /// The group has been deleted.
    Released,
}

impl Sandbox {
    pub fn baseline_group(&self) -> &str {
        self.findings.baseline_group.as_deref().unwrap_or(&self.service)
    }

    pub fn parked_count(&self) -> u64 {
        self.findings.parked.map_or(0, |report| report.count)
    }

    /// When the reaper next has work to do for this sandbox, in Unix seconds. 0 means at once, and `None` never.
    pub fn due_at(&self) -> Option<i64> {
        match self.state {
            State::Pinning | State::Open => self.until,
            State::Draining | State::Closing => Some(0),
            State::Released => None,
        }
    }
}
