//! Says which version of a service owns one record, and why. This is the server's side of `sandbox explain`.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Claim, Owner, Routes, offset_in};
use serde::{Deserialize, Serialize};

use super::abandoned::baggage_of;
use super::route_map::RouteMap;
use crate::kafka::{Consumer, Isolation, Range, Record};

#[derive(Clone, Debug, Deserialize)]
pub struct RecordLocation {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// `baseline`, or a sandbox's id.
    pub owner: String,
    /// The record's routing key.
    pub key: Option<String>,
    /// The claim that covers the record, if a sandbox owns it.
    pub claim: Option<Claim>,
    pub reason: String,
}

impl Explanation {
    fn baseline(key: Option<String>, reason: String) -> Explanation {
        Explanation { owner: "baseline".into(), key, claim: None, reason }
    }
}

impl RouteMap {
    pub async fn explain(&self, service: &str, location: &RecordLocation) -> Result<Explanation, Fault> {
        let record = self.read_record(location).await?;
        let snapshot = self.snapshot(service, &[location.topic.clone()].into()).await?;
        let Some(key) = baggage_of(&record).routing_key().map(str::to_owned) else {
            return Ok(Explanation::baseline(None, "it has no routing key".into()));
        };
        let quoted_key = quoted(&key);
        let latest_claim = snapshot.claims.iter().rfind(|claim| claim.key == key).cloned();
        let routes = Routes::from(snapshot);
        match routes.owner(&location.topic, location.partition, location.offset, Some(&key)) {
            Owner::Sandbox(claim) => Ok(Explanation {
                owner: claim.sandbox.clone(),
                claim: Some(claim.clone()),
                reason: format!("its key is {quoted_key}, and {}", describe_claim(claim, location)),
                key: Some(key),
            }),
            Owner::Baseline => {
                let reason = match latest_claim {
                    Some(claim) => format!(
                        "no claim on its key {quoted_key} covers it; {}",
                        describe_claim(&claim, location)
                    ),
                    None => {
                        format!("no sandbox of this service has claimed its key {quoted_key} on this topic")
                    }
                };
                Ok(Explanation::baseline(Some(key), reason))
            }
            Owner::NotYetKnown => {
                Err(Fault::new(Code::RouteMapUnavailable, "the record is not sealed yet", "Try again."))
            }
        }
    }

    async fn read_record(&self, location: &RecordLocation) -> Result<Record, Fault> {
        let &RecordLocation { ref topic, partition, offset } = location;
        let no_record = |why: &str| {
            let cause = format!(
                "there is no record at offset {offset} of partition {partition} of {}: {why}",
                quoted(topic)
            );
            Fault::new(Code::NotFound, cause, "`outfall tail` shows each record's partition and offset.")
        };
        let consumer = Consumer::connect(&self.kafka, Isolation::Committed).await?;
        let retained = match consumer.partition_count(topic).await? {
            Some(count) if (0..count).contains(&partition) => consumer.range(topic, partition).await?,
            Some(count) => return Err(no_record(&format!("the topic has {count} partitions"))),
            None => return Err(no_record("the topic does not exist")),
        };
        let Range { start, end, .. } = retained;
        if !(start..end).contains(&offset) {
            return Err(no_record(&format!("its committed offsets start at {start} and end before {end}")));
        }
        let mut scan = consumer.scan(vec![Range { start: offset, end: offset + 1, ..retained }]).await?;
        scan.next()
            .await?
            .ok_or_else(|| no_record("it is a transaction's marker, or was aborted or compacted"))
    }
}

/// Says which offsets the claim covers in the record's partition.
fn describe_claim(claim: &Claim, RecordLocation { topic, partition, .. }: &RecordLocation) -> String {
    let start = offset_in(&claim.start, topic, *partition);
    let end = match &claim.end {
        Some(end) => format!("to before {}", offset_in(end, topic, *partition)),
        None => "on".into(),
    };
    format!("the sandbox {} claims that key from offset {start} {end}", quoted(&claim.sandbox))
}
