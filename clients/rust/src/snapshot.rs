//! Who owns a record.
//!
//! The route map places the ends of a claim only at its seal, and the seal only rises. So what a snapshot
//! says of an offset below its seal is final, and all versions agree, however old their snapshots are.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

/// By topic and partition.
pub type Offsets = BTreeMap<String, BTreeMap<i32, Offset>>;

/// In JSON it is text, since JavaScript's numbers end at 2^53.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Offset(pub i64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub service: String,
    /// It changes when the service is reset.
    pub store: String,
    pub sealed: Offsets,
    pub claims: Vec<Claim>,
}

/// The records with `key` from `start` up to `end`, on the topics of `start`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub key: String,
    pub sandbox: String,
    pub start: Offsets,
    pub end: Option<Offsets>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    Baseline,
    Sandbox(&'a Claim),
    /// The record is at or beyond the seal. A newer snapshot will tell.
    NotYetKnown,
}

/// A snapshot that is ready for look-ups.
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

/// A partition that is not listed did not exist yet, so it stood at zero.
pub fn offset_in(offsets: &Offsets, topic: &str, partition: i32) -> i64 {
    offsets.get(topic).and_then(|partitions| partitions.get(&partition)).map_or(0, |offset| offset.0)
}

impl Snapshot {
    /// `None`: the reply is no snapshot of this service and topic.
    pub fn parse(reply: &[u8], service: &str, topic: &str) -> Option<Snapshot> {
        let snapshot: Snapshot = serde_json::from_slice(reply).ok()?;
        (snapshot.service == service && snapshot.sealed.contains_key(topic)).then_some(snapshot)
    }
}

impl Claim {
    pub fn covers(&self, topic: &str, partition: i32, offset: i64) -> bool {
        self.start.contains_key(topic)
            && offset >= offset_in(&self.start, topic, partition)
            && self.end.as_ref().is_none_or(|end| offset < offset_in(end, topic, partition))
    }
}

impl From<Snapshot> for Routes {
    fn from(snapshot: Snapshot) -> Routes {
        let mut claims = HashMap::<_, Vec<_>>::new();
        // The newest first, since most records are new.
        for claim in snapshot.claims.into_iter().rev() {
            claims.entry(claim.key.clone()).or_default().push(claim);
        }
        Routes { sealed: snapshot.sealed, claims }
    }
}

impl Routes {
    pub fn is_sealed(&self, topic: &str, partition: i32, offset: i64) -> bool {
        offset < offset_in(&self.sealed, topic, partition)
    }

    pub fn owner(&self, topic: &str, partition: i32, offset: i64, key: Option<&str>) -> Owner<'_> {
        let Some(key) = key else { return Owner::Baseline };
        if !self.is_sealed(topic, partition, offset) {
            return Owner::NotYetKnown;
        }
        let mut claims = self.claims.get(key).into_iter().flatten();
        claims.find(|claim| claim.covers(topic, partition, offset)).map_or(Owner::Baseline, Owner::Sandbox)
    }
}
