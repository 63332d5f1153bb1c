//! `outfall tail`: a connector's committed records, as a consumer sees them.

pub mod command;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range, Record, Scan};
use crate::pipeline::topics::readable_topics;
use crate::registry::{Decoded, SchemaCache};

const POLL: Duration = Duration::from_millis(50);
/// How soon a new topic or partition is noticed.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);
const REGISTRY_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Request {
    pub key: Option<String>,
    pub routing_key: Option<String>,
    /// It starts about this many offsets before the end, over all partitions together.
    pub look_back: i64,
    /// Ends at the records that were there at the start.
    pub until_end: bool,
}

/// Goes on until `show` returns false. An encoded value is shown as JSON, with its schema's id.
/// While it follows, `heed` hears every few seconds whether Kafka answers.
pub async fn tail(
    connector: &Connector,
    request: &Request,
    mut show: impl FnMut(&Record, Option<u32>) -> bool,
    mut heed: impl FnMut(Option<Fault>),
) -> Result<(), Fault> {
    let matches = |wanted: &Option<String>, found: Option<&[u8]>| {
        wanted.as_ref().is_none_or(|wanted| found == Some(wanted.as_bytes()))
    };
    let (mut catalog, mut failed_at) =
        (connector.registry.as_ref().map(SchemaCache::new).transpose()?, None::<Instant>);
    let mut offer = |mut record: Record| {
        if !(matches(&request.key, record.key.as_deref())
            && matches(&request.routing_key, record.header(&connector.routing.header)))
        {
            return true;
        }
        let catalog = catalog.as_mut().filter(|_| failed_at.is_none_or(|at| at.elapsed() >= REGISTRY_PAUSE));
        let decoded =
            catalog.zip(record.value.as_deref()).map_or(Ok(None), |(catalog, value)| catalog.decode(value));
        match decoded {
            Ok(Some(Decoded { id, json, .. })) => {
                record.value = Some(json.into());
                return show(&record, Some(id));
            }
            Ok(None) => {}
            Err(fault) => {
                tracing::warn!("showing values as bytes for now: {fault}");
                failed_at = Some(Instant::now());
            }
        }
        show(&record, None)
    };
    let (mut scout, mut known) =
        (Consumer::connect(&connector.kafka, Isolation::Committed).await?, HashMap::new());
    let mut ranges = discover(connector, &scout, &mut known).await?;
    let each = (request.look_back as u64).div_ceil(ranges.len().max(1) as u64) as i64;
    ranges.iter_mut().for_each(|range| range.start = range.start.max(range.end - each));
    let mut scan = Consumer::connect(&connector.kafka, Isolation::Committed).await?.scan(Vec::new()).await?;
    if request.until_end {
        scan.add(ranges).await?;
        while scan.next().await?.is_some_and(&mut offer) {}
        return Ok(());
    }
    tracing::info!("following {}", outfall_core::text::counted(known.len() as u64, "topic"));
    loop {
        scan.add(ranges.into_iter().map(|range| Range { end: i64::MAX, ..range }).collect()).await?;
        let since = Instant::now();
        while since.elapsed() < DISCOVERY_INTERVAL {
            if !scan.poll(POLL).await?.is_none_or(&mut offer) {
                return Ok(());
            }
        }
        ranges = match discover(connector, &scout, &mut known).await {
            Ok(ranges) => {
                heed(None);
                ranges
            }
            Err(fault) => {
                heed(Some(fault.for_file(&connector.file)));
                // Only a new client has the secrets as they are now.
                if let Ok(renewed) = renew(connector, &scan).await {
                    (scout, scan) = renewed;
                }
                Vec::new()
            }
        };
    }
}

async fn renew(connector: &Connector, scan: &Scan) -> Result<(Consumer, Scan), Fault> {
    let connect = || Consumer::connect(&connector.kafka, Isolation::Committed);
    Ok((connect().await?, connect().await?.scan(scan.remaining()).await?))
}

/// The partitions that `known` does not count yet.
async fn discover(
    connector: &Connector,
    scout: &Consumer,
    known: &mut HashMap<String, i32>,
) -> Result<Vec<Range>, Fault> {
    let (topics, mut ranges) = (readable_topics(connector, scout, &[]).await?, Vec::new());
    for (topic, count) in &topics {
        for partition in known.get(topic).copied().unwrap_or(0)..*count {
            ranges.push(scout.range(topic, partition).await?);
        }
    }
    known.extend(topics);
    Ok(ranges)
}
