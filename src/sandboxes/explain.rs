//! Who owns one record, and why.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Claim, Owner, Routes, offset_in};
use serde::{Deserialize, Serialize};

use super::leftovers::members;
use super::route_map::RouteMap;
use crate::kafka::{Consumer, Isolation, Range};

#[derive(Clone, Debug, Deserialize)]
pub struct Place {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// `baseline`, or a sandbox's id.
    pub owner: String,
    pub key: Option<String>,
    pub claim: Option<Claim>,
    pub reason: String,
}

impl RouteMap {
    /// It blocks its thread while it reads the record.
    pub async fn explain(
        &self,
        service: &str,
        Place { topic, partition, offset }: Place,
    ) -> Result<Explanation, Fault> {
        let absent = |why: String| {
            let cause = format!(
                "there is no record at offset {offset} of partition {partition} of {}: {why}",
                quoted(&topic)
            );
            Fault::new(Code::NotFound, cause, "`outfall tail` shows each record's partition and offset.")
        };
        let consumer = Consumer::connect(&self.kafka, Isolation::Committed).await?;
        let held = match consumer.partition_count(&topic).await? {
            Some(count) if (0..count).contains(&partition) => consumer.range(&topic, partition).await?,
            Some(count) => return Err(absent(format!("the topic has {count} partitions"))),
            None => return Err(absent("the topic does not exist".into())),
        };
        if !(held.start..held.end).contains(&offset) {
            return Err(absent(format!(
                "its committed offsets start at {} and end before {}",
                held.start, held.end
            )));
        }
        let record =
            consumer.scan(vec![Range { start: offset, end: offset + 1, ..held }]).await?.next().await?;
        let record = record
            .ok_or_else(|| absent("it is a transaction's marker, or was aborted or compacted".into()))?;
        let (key, snapshot) = (
            members(&record).routing_key().map(str::to_owned),
            self.snapshot(service, &[topic.clone()].into()).await?,
        );
        let span = |claim: &Claim| {
            let start = offset_in(&claim.start, &topic, partition);
            let end = claim
                .end
                .as_ref()
                .map_or("on".into(), |end| format!("to before {}", offset_in(end, &topic, partition)));
            format!("the sandbox {} has it from offset {start} {end}", quoted(&claim.sandbox))
        };
        let latest = snapshot.claims.iter().rfind(|claim| Some(&claim.key) == key.as_ref()).map(span);
        let (routes, shown) = (Routes::from(snapshot), quoted(key.as_deref().unwrap_or_default()));
        let (claim, reason) = match (routes.owner(&topic, partition, offset, key.as_deref()), latest) {
            _ if key.is_none() => (None, "it has no routing key".into()),
            (Owner::Sandbox(claim), _) => {
                (Some(claim.clone()), format!("its key is {shown}, and {}", span(claim)))
            }
            (Owner::Baseline, Some(latest)) => {
                (None, format!("no claim on its key {shown} covers it; {latest}"))
            }
            (Owner::Baseline, None) => {
                (None, format!("no sandbox of this service has claimed its key {shown} on this topic"))
            }
            (Owner::NotYetKnown, _) => {
                return Err(Fault::new(
                    Code::RouteMapUnavailable,
                    "the record is not sealed yet",
                    "Try again.",
                ));
            }
        };
        Ok(Explanation {
            owner: claim.as_ref().map_or("baseline".into(), |claim| claim.sandbox.clone()),
            key,
            claim,
            reason,
        })
    }
}
