//! `outfall tail`: shows a connector's committed records as a consumer sees them. The console uses it too.
//! `command` has the arguments and the output.

pub mod command;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use outfall_contract::Contracts;
use outfall_core::capture::derived::Part;
use outfall_core::capture::header;
use outfall_core::fault::Fault;
use outfall_core::text::counted;

use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range, Record, Scan};
use crate::pipeline::topics::readable_topics;
use crate::registry::{Decoded, SchemaCache, value_subject};

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// How soon a new topic or partition is noticed.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);
/// How long the registry is left alone after it has failed.
const REGISTRY_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Request {
    pub key: Option<String>,
    pub routing_key: Option<String>,
    /// Start about this many offsets before the end, summed over all partitions.
    pub look_back: i64,
    /// Stop after the records that existed at the start.
    pub until_end: bool,
}

impl Request {
    fn matches(&self, record: &Record, routing_header: &str) -> bool {
        let matches = |wanted: &Option<String>, found: Option<&[u8]>| {
            wanted.as_ref().is_none_or(|wanted| found == Some(wanted.as_bytes()))
        };
        matches(&self.key, record.key.as_deref()) && matches(&self.routing_key, record.header(routing_header))
    }
}

/// Calls `show` with each matching record, until it returns `false`. An encoded value is replaced with its JSON,
/// and `show` then also gets the schema's id.
///
/// While this follows the topics, it calls `report_health` every few seconds: with a fault if Kafka does not
/// answer, and otherwise with `None`.
pub async fn tail(
    connector: &Connector,
    request: &Request,
    mut show: impl FnMut(&Record, Option<u32>) -> bool,
    mut report_health: impl FnMut(Option<Fault>),
) -> Result<(), Fault> {
    let schema_cache = connector.registry.as_ref().map(SchemaCache::new).transpose()?;
    let mut decoder = ValueDecoder { schema_cache, contracts: connector.contracts.clone(), failed_at: None };
    // Returns whether to continue.
    let mut handle = |mut record: Record| {
        if connector.derived_schemas.is_some() {
            decoder.decode_key(&mut record);
        }
        if !request.matches(&record, &connector.routing.header) {
            return true;
        }
        let schema_id = decoder.decode(&mut record);
        show(&record, schema_id)
    };
    let mut metadata_client = connect(connector).await?;
    let mut partition_counts = HashMap::new();
    let mut new_ranges = discover(connector, &metadata_client, &mut partition_counts).await?;
    let per_partition = (request.look_back as u64).div_ceil(new_ranges.len().max(1) as u64) as i64;
    for range in &mut new_ranges {
        range.start = range.start.max(range.end - per_partition);
    }
    let mut scan = connect(connector).await?.scan(Vec::new()).await?;
    if request.until_end {
        scan.add(new_ranges).await?;
        while let Some(record) = scan.next().await? {
            if !handle(record) {
                break;
            }
        }
        return Ok(());
    }
    tracing::info!("following {}", counted(partition_counts.len() as u64, "topic"));
    loop {
        scan.add(new_ranges.drain(..).map(|range| Range { end: i64::MAX, ..range }).collect()).await?;
        let discovered_at = Instant::now();
        while discovered_at.elapsed() < DISCOVERY_INTERVAL {
            if let Some(record) = scan.poll(POLL_TIMEOUT).await?
                && !handle(record)
            {
                return Ok(());
            }
        }
        match discover(connector, &metadata_client, &mut partition_counts).await {
            Ok(ranges) => {
                report_health(None);
                new_ranges = ranges;
            }
            Err(fault) => {
                report_health(Some(fault.for_file(&connector.file)));
                // The credentials may have been rotated, and only a new client reads them again.
                if let Ok(clients) = reconnect(connector, &scan).await {
                    (metadata_client, scan) = clients;
                }
            }
        }
    }
}

/// Decodes values with the registry's schemas, for as long as the registry answers.
struct ValueDecoder {
    schema_cache: Option<SchemaCache>,
    contracts: Contracts,
    failed_at: Option<Instant>,
}

impl ValueDecoder {
    /// If the record's value is encoded, replaces it with its JSON and returns the schema's id.
    fn decode(&mut self, record: &mut Record) -> Option<u32> {
        let subject = value_subject(&self.contracts, record.topic.as_bytes(), record.header(header::TYPE));
        let Decoded { id, json, .. } = self.try_decode(&subject, record, Part::Value)?;
        record.value = Some(json.into());
        Some(id)
    }

    /// If the record's key is encoded, replaces it with its JSON. A string loses its quotes, so that `--key` finds it.
    fn decode_key(&mut self, record: &mut Record) {
        let subject = format!("{}-key", record.topic);
        if let Some(Decoded { json, .. }) = self.try_decode(&subject, record, Part::Key) {
            record.key = Some(serde_json::from_str::<String>(&json).unwrap_or(json).into());
        }
    }

    fn try_decode(&mut self, subject: &str, record: &Record, part: Part) -> Option<Decoded> {
        let bytes = if part == Part::Key { &record.key } else { &record.value };
        if self.failed_at.is_some_and(|at| at.elapsed() < REGISTRY_PAUSE) {
            return None;
        }
        self.schema_cache
            .as_mut()?
            .decode_part(subject, part, bytes.as_deref()?, |name| record.header(name))
            .unwrap_or_else(|fault| {
                tracing::warn!("showing values as bytes for now: {fault}");
                self.failed_at = Some(Instant::now());
                None
            })
    }
}

async fn connect(connector: &Connector) -> Result<Consumer, Fault> {
    Consumer::connect(&connector.kafka, Isolation::Committed).await
}

/// Returns a new metadata client, and a new scan that continues where `scan` is.
async fn reconnect(connector: &Connector, scan: &Scan) -> Result<(Consumer, Scan), Fault> {
    let metadata_client = connect(connector).await?;
    let scan = connect(connector).await?.scan(scan.remaining()).await?;
    Ok((metadata_client, scan))
}

/// Returns the partitions that `partition_counts` does not include yet, and updates the counts.
async fn discover(
    connector: &Connector,
    metadata_client: &Consumer,
    partition_counts: &mut HashMap<String, i32>,
) -> Result<Vec<Range>, Fault> {
    let topics = readable_topics(connector, metadata_client, &[]).await?;
    let mut ranges = Vec::new();
    for (topic, count) in &topics {
        let known = partition_counts.get(topic).copied().unwrap_or(0);
        for partition in known..*count {
            ranges.push(metadata_client.range(topic, partition).await?);
        }
    }
    partition_counts.extend(topics);
    Ok(ranges)
}
