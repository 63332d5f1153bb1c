//! What a connector's newest records say about the worker that runs it, whose settings its API does not show.

use std::collections::BTreeSet;

use outfall_core::capture::header;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};

use super::connect_client::ConnectClient;
use crate::config::{Connector, WorkerDefaults};
use crate::debezium::config::{ConnectConfig, Converter};
use crate::kafka::{Consumer, Isolation, Range, Record};
use crate::pipeline::topics::event_topics;

const MAX_TOPICS: usize = 20;
const OFFSETS_PER_PARTITION: i64 = 20;
const MAX_RECORDS: usize = 200;

/// Fills in the converters that are not known, and returns what a user should hear.
pub async fn from_topics(
    connect: &ConnectClient,
    config: &ConnectConfig,
    connector: &Connector,
    defaults: &mut WorkerDefaults,
) -> Result<Vec<String>, Fault> {
    let (records, mut findings) = (sample(connect, connector).await?, Vec::new());
    let is_structured = connector
        .outbox_sections()
        .any(|outbox| outbox.layout.expand.is_some() || !outbox.layout.envelope.is_empty())
        || connector.has_tables();
    for (part, known) in [("key", &mut defaults.key_converter), ("value", &mut defaults.value_converter)] {
        if known.is_some() || !Converter::is_inherited(config, part) {
            continue;
        }
        let samples = Vec::from_iter(records.iter().filter_map(|record| {
            if part == "key" { record.key.as_deref() } else { record.value.as_deref() }
        }));
        let converter = *known.insert(converter(&samples, (part == "value" && is_structured) || connector.outbox_sections().next().is_none()).ok_or_else(|| {
            let cause = format!("the connector leaves its {part} converter to the worker, and its topics have no records that show which it is");
            Fault::new(Code::File, cause, format!("Give --{part}-converter: string, bytes, json or json-with-schema."))
        })?);
        findings.push(format!(
            "The worker's {part} converter is taken to be {}, from {}.",
            converter.name(),
            counted(samples.len() as u64, "record")
        ));
    }
    let is_ours = |name: &[u8]| {
        connector.outbox_sections().any(|outbox| {
            let names = outbox
                .headers
                .iter()
                .map(|(name, _)| name)
                .chain(outbox.layout.fixed_headers.iter().map(|(name, _)| name));
            names.map(String::as_str).chain([header::ID]).any(|own| own.as_bytes() == name)
                || outbox.metadata.is_some()
        }) || (connector.has_tables() && name.starts_with(b"__"))
    };
    let others = BTreeSet::from_iter(
        records.iter().flat_map(|record| &record.headers).map(|(name, _)| name).filter(|name| !is_ours(name)),
    );
    for name in others.into_iter().take(MAX_TOPICS) {
        findings.push(format!("Recent records have the header {}, which this file does not write. For trace headers, set `metadata` to the column of the span's context.", quoted(name)));
    }
    Ok(findings)
}

async fn sample(connect: &ConnectClient, connector: &Connector) -> Result<Vec<Record>, Fault> {
    let (consumer, mut topics) =
        (Consumer::connect(&connector.kafka, Isolation::Committed).await?, connect.topics().await);
    if topics.is_empty() {
        topics.extend(event_topics(connector, &consumer, &[]).await?.into_iter().map(|(topic, _)| topic));
    }
    let (mut ranges, mut records) = (Vec::new(), Vec::new());
    for topic in topics.iter().filter(|topic| !topic.starts_with("__")).take(MAX_TOPICS) {
        let tail =
            |range: Range| Range { start: range.start.max(range.end - OFFSETS_PER_PARTITION), ..range };
        ranges.extend(consumer.ranges(topic).await?.into_iter().map(tail));
    }
    let mut scan = consumer.scan(ranges).await?;
    while records.len() < MAX_RECORDS
        && let Some(record) = scan.next().await?
    {
        records.extend(record.header(header::ID).is_some().then_some(record));
    }
    Ok(records)
}

/// An unexpanded payload is a string to JSON, so an object shows that it was passed through.
fn converter(samples: &[&[u8]], is_structured: bool) -> Option<Converter> {
    let parse = |bytes: &&[u8]| serde_json::from_slice::<serde_json::Value>(bytes).ok();
    let values: Option<Vec<_>> = samples.iter().map(parse).collect();
    let has_schema = |value: &serde_json::Value| {
        value
            .as_object()
            .is_some_and(|it| it.len() == 2 && it.contains_key("schema") && it.contains_key("payload"))
    };
    Some(match values {
        _ if samples.is_empty() => return None,
        Some(values) if values.iter().all(has_schema) => Converter::JsonWithSchema,
        Some(values)
            if values.iter().all(|value| {
                value.is_string() || value.is_null() || (is_structured && value.is_object())
            }) =>
        {
            Converter::Json
        }
        _ => Converter::String,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_converter_is_told_by_what_all_its_records_look_like() {
        for (samples, is_structured, expected) in [
            (&[][..], false, None),
            (&["42", "\"quoted\""], false, Some(Converter::String)),
            (&["\"42\"", "null"], false, Some(Converter::Json)),
            (&["{\"a\": 1}"], false, Some(Converter::String)),
            (&["{\"a\":1}", "\"[1]\""], true, Some(Converter::Json)),
            (&["Struct{a=1}"], true, Some(Converter::String)),
            (&["{\"schema\":{},\"payload\":1}"], true, Some(Converter::JsonWithSchema)),
        ] {
            assert_eq!(
                converter(&Vec::from_iter(samples.iter().map(|text: &&str| text.as_bytes())), is_structured),
                expected,
                "{samples:?}"
            );
        }
    }
}
