//! The records that a sandbox owns and has not committed.
//!
//! They are looked for, and not counted from offsets: most records in a range are other versions', and a
//! group's offset may stay below the end for good, since transaction markers take offsets too.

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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Leftovers {
    pub abandoned_count: u64,
    /// The first [`MAX_LISTED`].
    pub abandoned: Vec<Abandoned>,
    /// Offsets that it had not passed and that Kafka no longer holds. Any of them may have been its own.
    pub expired_offsets: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abandoned {
    pub topic: String,
    pub partition: i32,
    pub offset: Offset,
    pub key: String,
    /// The header `id`.
    pub id: Option<String>,
}

impl Leftovers {
    pub fn size(&self) -> u64 {
        self.abandoned_count + self.expired_offsets
    }
}

pub fn members(record: &Record) -> BaggageMembers<'_> {
    BaggageMembers::read(record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())))
}

impl RouteMap {
    /// `claims` are the sandbox's, and have ended. It stops after `most` records.
    pub(super) async fn leftovers(
        &self,
        sandbox: &Sandbox,
        claims: &[Claim],
        most: u64,
    ) -> Result<Leftovers, Fault> {
        let (mut found, mut unread, mut held) = (Leftovers::default(), Vec::new(), Vec::new());
        if claims.is_empty() {
            return Ok(found);
        }
        for topic in &sandbox.topics {
            held.extend(self.with_metadata_client(async |scout| scout.ranges(topic).await).await?);
        }
        let committed = if held.is_empty() {
            Vec::new()
        } else {
            Group::open(&self.kafka, sandbox.group.clone()).await?.offsets(&held).await?
        };
        for (held, committed) in held.into_iter().zip(committed) {
            let at = |offsets| offset_in(offsets, &held.topic, held.partition);
            let own = || claims.iter().filter(|claim| claim.start.contains_key(&held.topic));
            let start = own().map(|claim| at(&claim.start)).min().max(committed).unwrap_or(0);
            let end = own().filter_map(|claim| claim.end.as_ref().map(at)).max().unwrap_or(0);
            found.expired_offsets += (held.start.min(end) - start).max(0) as u64;
            unread.push(Range { start: start.max(held.start), end: end.min(held.end), ..held });
        }
        if unread.iter().all(|range| range.start >= range.end) {
            return Ok(found);
        }
        let mut scan = Consumer::connect(&self.kafka, Isolation::Committed).await?.scan(unread).await?;
        while found.abandoned_count < most
            && let Some(record) = scan.next().await?
        {
            let (members, Record { topic, partition, offset, .. }) = (members(&record), &record);
            let owns = |claim: &&Claim| {
                members.routing_key() == Some(&claim.key) && claim.covers(topic, *partition, *offset)
            };
            let Some(claim) = claims.iter().find(owns) else { continue };
            found.abandoned_count += 1;
            if found.abandoned.len() < MAX_LISTED {
                let id = record.header(header::ID).map(|id| printable(&id[..id.len().min(MAX_ID_BYTES)]));
                found.abandoned.push(Abandoned {
                    topic: topic.clone(),
                    partition: *partition,
                    offset: Offset(*offset),
                    key: claim.key.clone(),
                    id,
                });
            }
        }
        found
            .abandoned
            .sort_by(|a, b| (&a.topic, a.partition, a.offset).cmp(&(&b.topic, b.partition, b.offset)));
        Ok(found)
    }
}
