//! Reads Debezium Server's `application.properties`.
//!
//! | Debezium Server | Kafka Connect |
//! |---|---|
//! | `debezium.source.X` | `X` |
//! | `debezium.transforms.X`, `debezium.predicates.X` | `transforms.X`, `predicates.X` |
//! | `debezium.sink.kafka.producer.X` | `producer.override.X` |
//! | `debezium.format.key.X`, `debezium.format.X` | `key.converter.X`, and likewise for the value and the headers |

use std::collections::BTreeSet;

use outfall_core::text::quoted;

use super::error::FormError;
use super::expressions::{Expander, Variables, variable_for};
use crate::debezium::config::connect_config::{ConnectConfig, PARTS, server_name, without_salt};
use crate::debezium::config::option_reader::OptionReader;
use crate::debezium::config::server_names::{FORMAT, PREFIXES, SINK_TYPE, SOURCE};

/// The server runs with the profile `prod`. Its lines win over those without a profile.
const PRODUCTION_PROFILE: &str = "%prod.";
/// The options that only say where the server keeps its own state, and those that only Kafka Connect acts on.
const WITHOUT_EFFECT: [&str; 4] = ["offset.storage", "offset.flush.", "schema.history.", "topic.creation."];
/// The server has already converted each record, and these serializers pass it on.
const PLAIN_SERIALIZERS: [&str; 2] = [".StringSerializer", ".ByteArraySerializer"];

pub(super) fn is_for_server(properties: &ConnectConfig) -> bool {
    properties.keys().any(|key| key.trim_start_matches(PRODUCTION_PROFILE).starts_with(SOURCE))
}

pub(super) fn config_of(
    mut properties: ConnectConfig,
    variables: &Variables,
) -> Result<ConnectConfig, FormError> {
    let for_production = properties
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(PRODUCTION_PROFILE)?.to_owned(), value.clone())));
    properties.extend(Vec::from_iter(for_production));
    let properties = expand_all(&properties, variables)?;

    let mut config = ConnectConfig::new();
    for (start, option_start) in PREFIXES.into_iter().rev() {
        config
            .extend(under(&properties, start).map(|(rest, value)| (format!("{option_start}{rest}"), value)));
    }
    config.retain(|key, value| {
        let passes_records_on = key.ends_with(".serializer")
            && key.starts_with("producer.override.")
            && PLAIN_SERIALIZERS.iter().any(|class| value.trim().ends_with(class));
        !passes_records_on && !WITHOUT_EFFECT.iter().any(|start| key.starts_with(start))
    });
    for part in PARTS {
        add_converter(&mut config, &properties, part, variables);
    }
    config.retain(|key, _| !key.starts_with("converter."));
    config.insert(SINK_TYPE.into(), properties.get(SINK_TYPE).cloned().unwrap_or_default());
    // Nearly every such file is called application.properties, so its name would not tell two connectors apart.
    if let Some(name) = server_name(&config).map(str::to_owned) {
        config.entry("name".into()).or_insert(name);
    }
    Ok(config)
}

/// Returns Debezium's own properties, with their expressions expanded. A variable can also set one that the file lacks.
fn expand_all(properties: &ConnectConfig, variables: &Variables) -> Result<ConnectConfig, FormError> {
    let mut names = BTreeSet::from_iter(properties.keys().cloned());
    let overriding = BTreeSet::from_iter(names.iter().filter_map(|name| variable_for(name, variables)));
    let adding = variables.keys().filter(|variable| !overriding.contains(*variable));
    names.extend(adding.map(|variable| variable.replace('_', ".").to_ascii_lowercase()));
    names.retain(|name| name.starts_with("debezium."));
    let mut expander = Expander::new(properties, variables);
    let mut expanded = ConnectConfig::new();
    for name in names {
        let value = expander
            .value(&name)
            .map_err(|why| format!("sets {}, which {why}", quoted(without_salt(&name))))?;
        expanded.extend(value.map(|value| (name, value)));
    }
    Ok(expanded)
}

/// Returns the properties that start with `start`, without it.
fn under<'a>(properties: &'a ConnectConfig, start: &'a str) -> impl Iterator<Item = (&'a str, String)> {
    properties.iter().filter_map(move |(key, value)| Some((key.strip_prefix(start)?, value.clone())))
}

/// Sets the converter of one part of the records, and its options.
fn add_converter(config: &mut ConnectConfig, properties: &ConnectConfig, part: &str, variables: &Variables) {
    let key = format!("{part}.converter");
    let is_for_all_parts =
        |(name, _): &(&str, String)| !PARTS.contains(&name.split('.').next().unwrap_or(name));
    let source_options_for_all = format!("{SOURCE}converter.");
    let for_all_parts = under(properties, FORMAT).filter(is_for_all_parts);
    for (name, value) in for_all_parts.chain(under(properties, &source_options_for_all)) {
        config.entry(format!("{key}.{name}")).or_insert(value);
    }
    for (name, value) in under(properties, &format!("{FORMAT}{part}.")) {
        config.insert(format!("{key}.{name}"), value);
    }

    let format = properties.get(&format!("{FORMAT}{part}")).map_or("json", |format| format.trim());
    let variable = format.strip_prefix("${env:").and_then(|rest| rest.strip_suffix('}'));
    let format = variable.and_then(|name| variables.get(name)).map_or(format, String::as_str);
    let uses_apicurio = part != "header" && config.contains_key(&format!("{key}.apicurio.registry.url"));
    let class = match (&*format.to_ascii_lowercase(), uses_apicurio) {
        ("json" | "jsonbytearray", false) => "org.apache.kafka.connect.json.JsonConverter",
        ("avro", false) => "io.confluent.connect.avro.AvroConverter",
        ("avro", true) => "io.apicurio.registry.utils.converter.AvroConverter",
        ("binary", _) => "io.debezium.converters.BinaryDataConverter",
        ("simplestring", _) => "org.apache.kafka.connect.storage.StringConverter",
        // This is no class, so the translation refuses it.
        _ => &format!("{FORMAT}{format}"),
    };
    let class = config.remove(&format!("{key}.class")).unwrap_or_else(|| class.to_owned());
    config.insert(key, class);
}

pub(in crate::debezium::config) fn check_sink(reader: &mut OptionReader<'_>) {
    if reader.is_present(SINK_TYPE)
        && reader.get(SINK_TYPE).is_none_or(|sink| !sink.eq_ignore_ascii_case("kafka"))
    {
        reader.refuse(
            SINK_TYPE,
            "is not kafka",
            "Outfall publishes only to Kafka. Keep Debezium Server for other sinks.",
        );
    }
}
