//! Looks for an event in Kafka. For each record that it finds, it asks which groups have passed it, and which sandboxes own it.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::header;
use outfall_core::fault::Fault;
use outfall_core::text::printable;

use super::report::Request;
use super::report::{
    EventLocation, GroupProgress, MAX_LISTED, PublishedRecord, Report, SandboxOwner, Sighting, Wanted,
};
use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Record, groups};
use crate::ops::record_json;
use crate::ops::tail::{self, Update};
use crate::sandboxes::explain::Explanation;
use crate::sandboxes::ledger::Sandbox;
use crate::sandboxes::remote::RouteServerClient;
use crate::support::urls::escape;

pub async fn search(
    connector: &Connector,
    request: &Request,
    likely_key: Option<Vec<u8>>,
    report: &mut Report,
) -> Result<(), Fault> {
    let (id, key) = match &request.wanted {
        Wanted::Id(id) => (Some(id.clone()), None),
        Wanted::Key(key) => (None, Some(key.clone())),
    };
    let tail_request =
        tail::Request { id, key, likely_key, start: request.start, until_end: true, ..Default::default() };
    let mut newest = BTreeMap::new();
    let collect = |update: Update<'_>| {
        match update {
            Update::Record(record, _) => {
                let order = (record.timestamp_ms, record.topic.clone(), record.partition, record.offset);
                newest.insert(order, sighting_of(record, &connector.routing.header));
                if newest.len() > MAX_LISTED {
                    newest.pop_first();
                }
            }
            Update::CaughtUp(reach) => {
                report.has_read_whole_topics = reach.is_whole;
                report.notes.push(reach.to_string());
            }
            Update::Undecoded(fault) if connector.derived_schemas.is_some() => {
                report.note_failure(connector, "encoded keys", Err(fault));
            }
            Update::Undecoded(_) | Update::Health(_) => {}
        }
        true
    };
    tail::tail(connector, &tail_request, collect).await?;

    let mut sightings = Vec::from_iter(newest.into_values());
    let mut records = Vec::from_iter(sightings.iter_mut().filter_map(|sighting| sighting.record.as_mut()));
    let outcome = add_groups(connector, &mut records).await;
    report.note_failure(connector, "the consumer groups", outcome);
    records.retain(|record| record.routing_key.is_some());
    match &request.route_map {
        _ if records.is_empty() => {}
        Some(route_map) => {
            let outcome = add_sandboxes(route_map, &mut records).await;
            report.note_failure(connector, "the sandboxes", outcome);
        }
        None => report.notes.push(
            "A record has a routing key. To learn whether a sandbox owns it, give --routes-url.".into(),
        ),
    }
    report.sightings.extend(sightings);
    Ok(())
}

fn sighting_of(record: &Record, routing_header: &str) -> Sighting {
    let Record { topic, partition, offset, .. } = record;
    let time =
        record_json::timestamp(record).map(|time| format!(", with the timestamp {time}")).unwrap_or_default();
    let subject = if record.header(header::REPLAY_ID).is_some() { "A replay of it" } else { "It" };
    let text = format!("{subject} is in {topic}, partition {partition}, at offset {offset}{time}.");
    let published = PublishedRecord {
        topic: topic.clone(),
        partition: *partition,
        offset: *offset,
        routing_key: record.header(routing_header).map(printable),
        ..PublishedRecord::default()
    };
    let sighting =
        Sighting::new(EventLocation::Published, record.header(header::ID), record.key.as_deref(), text);
    Sighting { record: Some(published), ..sighting }
}

async fn add_groups(connector: &Connector, records: &mut [&mut PublishedRecord]) -> Result<(), Fault> {
    for topic in BTreeSet::from_iter(records.iter().map(|record| record.topic.clone())) {
        let ranges = Consumer::connect(&connector.kafka, Isolation::Committed).await?.ranges(&topic).await?;
        for group in groups::readers(&connector.kafka, &ranges).await? {
            let offsets = group.offsets(&ranges).await?;
            for record in records.iter_mut().filter(|record| record.topic == topic) {
                let committed = offsets.get(record.partition as usize).copied().flatten();
                let has_passed = committed.is_some_and(|next| next > record.offset);
                record.groups.push(GroupProgress { group: printable(group.name.as_bytes()), has_passed });
            }
        }
    }
    Ok(())
}

async fn add_sandboxes(
    route_map: &RouteServerClient,
    records: &mut [&mut PublishedRecord],
) -> Result<(), Fault> {
    let sandboxes: Vec<Sandbox> = route_map.call("/v1/sandboxes?all=true".into(), None).await?;
    for record in records {
        let has_claimed = |sandbox: &&Sandbox| {
            sandbox.topics.contains(&record.topic)
                && record.routing_key.as_ref().is_some_and(|key| sandbox.keys.contains(key))
        };
        for service in
            BTreeSet::from_iter(sandboxes.iter().filter(has_claimed).map(|sandbox| &sandbox.service))
        {
            let PublishedRecord { topic, partition, offset, .. } = &**record;
            let path = format!(
                "/v1/services/{}/explain?topic={}&partition={partition}&offset={offset}",
                escape(service),
                escape(topic)
            );
            if let Explanation { claim: Some(claim), .. } = route_map.call(path, None).await? {
                let name =
                    sandboxes.iter().find(|it| it.id == claim.sandbox).map_or(&claim.sandbox, |it| &it.name);
                record.sandboxes.push(SandboxOwner {
                    service: printable(service.as_bytes()),
                    sandbox: printable(name.as_bytes()),
                });
            }
        }
    }
    Ok(())
}
