//! The names that Debezium Server gives to Kafka Connect's options. Messages about its files use those names.

use super::connect_config::{ConnectConfig, PARTS, without_salt};

/// Every config from Debezium Server has this key, and no other config does.
pub const SINK_TYPE: &str = "debezium.sink.type";
pub const SOURCE: &str = "debezium.source.";
pub const FORMAT: &str = "debezium.format.";
/// The start of a property, and the start of its option. The first entry that fits an option gives it its name in messages.
pub const PREFIXES: [(&str, &str); 4] = [
    ("debezium.transforms", "transforms"),
    ("debezium.predicates", "predicates"),
    ("debezium.sink.kafka.producer.", "producer.override."),
    (SOURCE, ""),
];

pub fn is_from_server(config: &ConnectConfig) -> bool {
    config.contains_key(SINK_TYPE)
}

/// Returns the name that an option has in the server's file.
fn property_name(key: &str) -> String {
    if key == SINK_TYPE {
        return key.to_owned();
    }
    if let Some((part, rest)) = key.split_once(".converter").filter(|(part, _)| PARTS.contains(part)) {
        return format!("{FORMAT}{part}{rest}");
    }
    let renamed =
        |(start, option_start): (&str, &str)| Some(format!("{start}{}", key.strip_prefix(option_start)?));
    PREFIXES.into_iter().find_map(renamed).unwrap_or_default()
}

/// Returns what the user's file calls an option, without any salt.
pub fn name_in_file(config: &ConnectConfig, key: &str) -> String {
    let key = without_salt(key);
    if is_from_server(config) && !key.is_empty() { property_name(key) } else { key.to_owned() }
}
