//! Finds the records that a sandbox owns and has not committed. Once its drain has ended, they are abandoned.
//!
//! The search reads the records, because offsets alone cannot give the answer. Most records in a claim's range
//! belong to other versions. Transaction markers also have offsets, so a group's offset can stay below the end of
//! the range forever.

use outfall_core::capture::header;
use outfall_core::fault::Fault;
use outfall_core::text::printable;
use outfall_kit::headers::BaggageMembers;
use outfall_kit::snapshot::{Claim, Offset, offset_in};
use serde::{Deserialize, Serialize};

use super::ledger::Sandbox;
use super::route_map::RouteMap;
use crate::kafka::groups::Group;
use crate::kafka::{Consumer, Isolation, Range, Record};

const MAX_LISTED: usize = 10_000;
const MAX_ID_BYTES: usize = 200;

/// The JSON of this type is stored in `outfall.abandoned`, and returned by the API.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AbandonedRecords {
    #[serde(rename = "abandoned_count")]
    pub count: u64,
    /// The first [`MAX_LISTED`] records that were found.
    #[serde(rename = "abandoned")]
    pub listed: Vec<AbandonedRecord>,
    /// How many offsets in the claims' range Kafka deleted before the group committed them. The sandbox may have
    /// owned any of those records.
    pub expired_offsets: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AbandonedRecord {
    pub topic: String,
    pub partition: i32,
    pub offset: Offset,
    /// The routing key.
    pub key: String,
    /// The `id` header, cut to [`MAX_ID_BYTES`].
    pub id: Option<String>,
}

impl AbandonedRecords {
    /// The records that were abandoned, plus those that may have been.
    pub fn total(&self) -> u64 {
        self.count + self.expired_offsets
    }
}

/// Reads the headers that can hold the record's routing key, in the same way as a gate.
pub fn baggage_of(record: &Record) -> BaggageMembers<'_> {
    BaggageMembers::read(record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())))
}

impl RouteMap {
    /// Finds up to `limit` records that `claims` cover and the sandbox's group has not committed. The claims must be
    /// the sandbox's, and must have ended.
    pub(super) async fn find_uncommitted(
        &self,
        sandbox: &Sandbox,
        claims: &[Claim],
        limit: u64,
    ) -> Result<AbandonedRecords, Fault> {
        let mut found = AbandonedRecords::default();
        if claims.is_empty() {
            return Ok(found);
        }
        let mut retained_ranges = Vec::new();
        for topic in &sandbox.topics {
            retained_ranges
                .extend(self.with_metadata_client(async |client| client.ranges(topic).await).await?);
        }
        if retained_ranges.is_empty() {
            return Ok(found);
        }
        let committed_offsets =
            Group::open(&self.kafka, sandbox.group.clone()).await?.offsets(&retained_ranges).await?;

        let mut to_read = Vec::new();
        for (retained, committed) in retained_ranges.into_iter().zip(committed_offsets) {
            let std::ops::Range { start, end } =
                uncommitted_offsets(claims, &retained.topic, retained.partition, committed);
            found.expired_offsets += (retained.start.min(end) - start).max(0) as u64;
            to_read.push(Range { start: start.max(retained.start), end: end.min(retained.end), ..retained });
        }
        if to_read.iter().all(|range| range.start >= range.end) {
            return Ok(found);
        }

        let mut scan = Consumer::connect(&self.kafka, Isolation::Committed).await?.scan(to_read).await?;
        while found.count < limit
            && let Some(record) = scan.next().await?
        {
            let Some(claim) = claim_covering(&record, claims) else { continue };
            found.count += 1;
            if found.listed.len() < MAX_LISTED {
                found.listed.push(AbandonedRecord {
                    topic: record.topic.clone(),
                    partition: record.partition,
                    offset: Offset(record.offset),
                    key: claim.key.clone(),
                    id: record.header(header::ID).map(|id| printable(&id[..id.len().min(MAX_ID_BYTES)])),
                });
            }
        }
        found
            .listed
            .sort_by(|a, b| (&a.topic, a.partition, a.offset).cmp(&(&b.topic, b.partition, b.offset)));
        Ok(found)
    }
}

/// The offsets of one partition from the start of the first claim to the end of the last, without those that the
/// group has committed.
fn uncommitted_offsets(
    claims: &[Claim],
    topic: &str,
    partition: i32,
    committed: Option<i64>,
) -> std::ops::Range<i64> {
    let on_topic = || claims.iter().filter(|claim| claim.start.contains_key(topic));
    let first_start = on_topic().map(|claim| offset_in(&claim.start, topic, partition)).min();
    let last_end =
        on_topic().filter_map(|claim| claim.end.as_ref()).map(|end| offset_in(end, topic, partition)).max();
    first_start.max(committed).unwrap_or(0)..last_end.unwrap_or(0)
}

fn claim_covering<'a>(record: &Record, claims: &'a [Claim]) -> Option<&'a Claim> {
    let baggage = baggage_of(record);
    let key = baggage.routing_key()?;
    claims
        .iter()
        .find(|claim| claim.key == key && claim.covers(&record.topic, record.partition, record.offset))
}
