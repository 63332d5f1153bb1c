//! The route map's snapshots, and the rule that finds a record's owner in one.
//!
//! A partition's *seal* is an end offset that the route map has recorded. A claim starts and ends only at the
//! current seal, and the seal only rises. The owner of a record below the seal can therefore never change.
//! All versions of a service agree on that owner, however old their snapshots are.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

/// An offset for each topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, Offset>>;

/// A Kafka offset. It is a string in JSON, because JavaScript's numbers are exact only up to 2^53.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Offset(pub i64);

/// A service's seals and claims at one moment, as `GET /v1/services/S/snapshot` returns them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub service: String,
    /// An id that changes when the service is reset. Snapshots with an earlier id are then invalid.
    pub store: String,
    /// The seal of each partition.
    pub sealed: Offsets,
    /// The claims, oldest first.
    pub claims: Vec<Claim>,
}

/// Assigns the records with one routing key, within a range of offsets, to a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The routing key.
    pub key: String,
    /// The sandbox's id.
    pub sandbox: String,
    /// The first offset of the range in each partition. The claim covers only the topics that are listed
    /// here.
    pub start: Offsets,
    /// The first offset after the range, or `None` while the claim is open.
    pub end: Option<Offsets>,
}

/// The version of a service that must handle a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    /// The record has no routing key, or no claim covers it.
    Baseline,
    /// The sandbox that holds this claim.
    Sandbox(&'a Claim),
    /// The record is at or above the seal, so only a newer snapshot can name its owner.
    NotYetKnown,
}

/// A [`Snapshot`] whose claims are indexed by routing key.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    sealed: Offsets,
    claims: HashMap<String, Vec<Claim>>,
}

impl TryFrom<String> for Offset {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Offset, Self::Error> {
        text.parse().map(Offset)
    }
}

impl From<Offset> for String {
    fn from(offset: Offset) -> String {
        offset.0.to_string()
    }
}

/// Returns a partition's offset. A partition that is not listed did not exist yet, so its offset is 0.
pub fn offset_in(offsets: &Offsets, topic: &str, partition: i32) -> i64 {
    offsets.get(topic).and_then(|partitions| partitions.get(&partition)).map_or(0, |offset| offset.0)
}

impl Snapshot {
    /// Parses the route map's reply. Returns `None` unless it is a complete snapshot of this service and
    /// topic.
    pub fn parse(reply: &[u8], service: &str, topic: &str) -> Option<Snapshot> {
        let snapshot: Snapshot = serde_json::from_slice(reply).ok()?;
        let is_requested = snapshot.service == service && snapshot.sealed.contains_key(topic);
        is_requested.then_some(snapshot)
    }
}

impl Claim {
    /// Whether the offset is within the claim's range. The caller must compare the routing key.
    pub fn covers(&self, topic: &str, partition: i32, offset: i64) -> bool {
        self.start.contains_key(topic)
            && offset >= offset_in(&self.start, topic, partition)
            && self.end.as_ref().is_none_or(|end| offset < offset_in(end, topic, partition))
    }
}

impl From<Snapshot> for Routes {
    fn from(snapshot: Snapshot) -> Routes {
        let mut claims = HashMap::<_, Vec<_>>::new();
        // Put the newest claim first, because most lookups are for recent records.
        for claim in snapshot.claims.into_iter().rev() {
            claims.entry(claim.key.clone()).or_default().push(claim);
        }
        Routes { sealed: snapshot.sealed, claims }
    }
}

impl Routes {
    /// Whether the offset is below its partition's seal, so that its owner is final.
    pub fn is_sealed(&self, topic: &str, partition: i32, offset: i64) -> bool {
        offset < offset_in(&self.sealed, topic, partition)
    }

    /// Returns the owner of a record. `key` is the record's routing key.
    pub fn owner(&self, topic: &str, partition: i32, offset: i64, key: Option<&str>) -> Owner<'_> {
        let Some(key) = key else { return Owner::Baseline };
        if !self.is_sealed(topic, partition, offset) {
            return Owner::NotYetKnown;
        }
        let mut claims = self.claims.get(key).into_iter().flatten();
        match claims.find(|claim| claim.covers(topic, partition, offset)) {
            Some(claim) => Owner::Sandbox(claim),
            None => Owner::Baseline,
        }
    }
}
