//! Infers the converters and the compression of a Kafka Connect worker from a connector's newest records. Connect's API
//! does not show a worker's settings, and a connector inherits these from them unless it has its own.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::derived::IdPlace;
use outfall_core::capture::{OutboxConfig, header};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde_json::Value;

use super::connect_client::ConnectClient;
use crate::config::{Connector, WorkerDefaults};
use crate::debezium::config::{COMPRESSION, ConnectConfig, Converter};
use crate::kafka::{Consumer, Range, Record};
use crate::pipeline::topics::event_topics;

const MAX_TOPICS: usize = 20;
const OFFSETS_PER_PARTITION: i64 = 20;
const MAX_RECORDS: usize = 200;
const MAX_LISTED_HEADERS: usize = 20;

/// The newest records of a connector.
struct Sample {
    records: Vec<Record>,
    /// The compression of each topic whose records are compressed.
    codecs: BTreeMap<String, &'static str>,
}

/// A key or a value.
struct Part<'a> {
    bytes: &'a [u8],
    /// Whether Debezium gave the converter a struct. Otherwise it gave it a string.
    is_structured: bool,
}

/// Sets what `defaults` lacks and the connector inherits. Returns what the user should know: the inferred settings, and any
/// headers in the records that `connector` would not write.
pub async fn infer(
    connect: &ConnectClient,
    config: &ConnectConfig,
    connector: &Connector,
    defaults: &mut WorkerDefaults,
) -> Result<Vec<String>, Fault> {
    let sample = sample(connect, connector).await?;
    let records = &sample.records;
    let has_structured_payload =
        |outbox: &OutboxConfig| outbox.layout.expand.is_some() || !outbox.layout.envelope.is_empty();
    let has_structured_payloads = connector.outbox_sections().any(has_structured_payload);
    let mut keys = Vec::new();
    let mut values = Vec::new();
    for record in records {
        let is_from_table = !is_outbox_event(connector, record);
        keys.extend(record.key.as_deref().map(|bytes| Part { bytes, is_structured: is_from_table }));
        let is_structured = is_from_table || has_structured_payloads;
        values.extend(record.value.as_deref().map(|bytes| Part { bytes, is_structured }));
    }

    let mut findings = Vec::new();
    if defaults.stated_compression().is_none()
        && config.get(COMPRESSION).is_none_or(|codec| codec.trim().is_empty())
    {
        let (codec, finding) = compression(&sample);
        defaults.connect_compression = Some(codec.to_owned());
        findings.push(finding);
    }
    for (part, known, samples) in
        [("key", &mut defaults.key_converter, keys), ("value", &mut defaults.value_converter, values)]
    {
        let is_in_properties = defaults.converter_options.contains_key(&format!("{part}.converter"));
        if known.is_some() || is_in_properties || !Converter::is_inherited(config, part) {
            continue;
        }
        let apicurio_header = format!("apicurio.{part}.encoding");
        if samples.iter().any(|sample| sample.bytes.starts_with(&[0]))
            || records.iter().any(|it| it.header(&apicurio_header).is_some())
        {
            return Err(converter_with_registry(part));
        }
        let converter = converter(&samples).ok_or_else(|| unknown_converter(part))?;
        *known = Some(converter);
        let records = counted(samples.len() as u64, "record");
        findings.push(format!(
            "The worker's {part} converter is taken to be {}, from {records}.",
            converter.name()
        ));
    }
    let header_names = records.iter().flat_map(|record| &record.headers).map(|(name, _)| name);
    let unknown_headers = BTreeSet::from_iter(header_names.filter(|name| !may_write_header(connector, name)));
    for name in unknown_headers.into_iter().take(MAX_LISTED_HEADERS) {
        findings.push(format!(
            "Recent records have the header {}, which this file does not write. \
             For trace headers, set `metadata` to the column of the span's context.",
            quoted(name)
        ));
    }
    Ok(findings)
}

/// Returns the compression that all sampled topics have, or else `none`, which every consumer can read. The second
/// value tells the user.
fn compression(sample: &Sample) -> (&'static str, String) {
    let codec_of = |record: &Record| sample.codecs.get(&record.topic).copied().unwrap_or("none");
    match Vec::from_iter(BTreeSet::from_iter(sample.records.iter().map(codec_of)))[..] {
        [codec] => (codec, format!("The compression is {codec}, as in the topics' newest records.")),
        [] => (
            "none",
            "The compression is none, because the topics have no records that show the worker's.".into(),
        ),
        _ => (
            "none",
            "The compression is none, because the topics' newest records do not all have the same.".into(),
        ),
    }
}

/// The router gives each event an `id` header. A change of an ordinary table has none.
fn is_outbox_event(connector: &Connector, record: &Record) -> bool {
    connector.outbox_sections().next().is_some() && record.header(header::ID).is_some()
}

fn unknown_converter(part: &str) -> Fault {
    let cause = format!(
        "the connector leaves its {part} converter to the worker, and its topics have no records that show which it is"
    );
    Fault::new(
        Code::File,
        cause,
        format!(
            "Give --{part}-converter: string, bytes, json or json-with-schema. Or give the worker's file as --connect-properties."
        ),
    )
}

/// The records do not show the registry's URL, or whether the application has encoded them itself.
fn converter_with_registry(part: &str) -> Fault {
    Fault::new(
        Code::File,
        format!(
            "the connector leaves its {part} converter to the worker, and its records name schemas in a registry"
        ),
        format!(
            "Give the worker's properties file as --connect-properties. \
             If the application encodes them, and the converter only passes them on, give --{part}-converter bytes."
        ),
    )
}

fn may_write_header(connector: &Connector, name: &[u8]) -> bool {
    let outbox_may_write = |outbox: &OutboxConfig| {
        let from_columns = outbox.headers.iter().map(|(name, _)| name.as_str());
        let fixed = outbox.layout.fixed_headers.iter().map(|(name, _)| name.as_str());
        // A metadata column can give a record any header.
        outbox.metadata.is_some()
            || from_columns.chain(fixed).chain([header::ID]).any(|own| own.as_bytes() == name)
    };
    let has_id_headers =
        connector.registry.as_ref().is_some_and(|registry| registry.id_form.place == IdPlace::Header);
    connector.outbox_sections().any(outbox_may_write)
        || (has_id_headers && name.starts_with(b"apicurio."))
        || (connector.has_tables() && name.starts_with(b"__"))
}

async fn sample(connect: &ConnectClient, connector: &Connector) -> Result<Sample, Fault> {
    let consumer = Consumer::connect_noting_codecs(&connector.kafka).await?;
    let mut topics = connect.topics().await;
    if topics.is_empty() {
        topics.extend(event_topics(connector, &consumer, &[]).await?.into_iter().map(|(topic, _)| topic));
    }
    let mut ranges = Vec::new();
    for topic in topics.iter().filter(|topic| !topic.starts_with("__")).take(MAX_TOPICS) {
        let tail =
            |range: Range| Range { start: range.start.max(range.end - OFFSETS_PER_PARTITION), ..range };
        ranges.extend(consumer.ranges(topic).await?.into_iter().map(tail));
    }
    let mut scan = consumer.scan(ranges).await?;
    let mut records = Vec::new();
    while records.len() < MAX_RECORDS
        && let Some(record) = scan.next().await?
    {
        if connector.has_tables() || is_outbox_event(connector, &record) {
            records.push(record);
        }
    }
    Ok(Sample { records, codecs: scan.codecs() })
}

/// Returns the converter that could have written all of `samples`, or `None` if there are none.
///
/// The JSON converter would put a string in quotes. So a bare JSON object where Debezium had no struct shows that the
/// string converter passed a payload through.
fn converter(samples: &[Part<'_>]) -> Option<Converter> {
    if samples.is_empty() {
        return None;
    }
    let parsed: Result<Vec<Value>, _> =
        samples.iter().map(|sample| serde_json::from_slice(sample.bytes)).collect();
    let Ok(values) = parsed else { return Some(Converter::String) };
    let has_schema = |value: &Value| {
        value.as_object().is_some_and(|object| {
            object.len() == 2 && object.contains_key("schema") && object.contains_key("payload")
        })
    };
    let fits_json = |(value, sample): (&Value, &Part<'_>)| {
        value.is_string() || value.is_null() || (sample.is_structured && value.is_object())
    };
    Some(if values.iter().all(has_schema) {
        Converter::JsonWithSchema
    } else if values.iter().zip(samples).all(fits_json) {
        Converter::Json
    } else {
        Converter::String
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_converter_is_inferred_from_what_all_its_records_look_like() {
        for (samples, is_structured, expected) in [
            (&[][..], false, None),
            (&["42", "\"quoted\""], false, Some(Converter::String)),
            (&["\"42\"", "null"], false, Some(Converter::Json)),
            (&["{\"a\": 1}"], false, Some(Converter::String)),
            (&["{\"a\":1}", "\"[1]\""], true, Some(Converter::Json)),
            (&["Struct{a=1}"], true, Some(Converter::String)),
            (&["{\"schema\":{},\"payload\":1}"], true, Some(Converter::JsonWithSchema)),
        ] {
            let parts = samples.iter().map(|text: &&str| Part { bytes: text.as_bytes(), is_structured });
            assert_eq!(converter(&Vec::from_iter(parts)), expected, "{samples:?}");
        }
    }
}
