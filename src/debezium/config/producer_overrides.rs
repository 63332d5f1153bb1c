//! Translates `producer.override.*`, which are settings of Kafka's Java producer, into librdkafka's settings
//! in `[kafka.properties]`. `producer_login.rs` translates those under `sasl.`.

use outfall_core::text::quoted;

use super::option_reader::OptionReader;
use super::toml_builder::SectionBuilder;

const PREFIX: &str = "producer.override.";

/// The settings that have the same name in librdkafka.
const SAME_NAME: &[&str] = &[
    "acks",
    "batch.size",
    "client.dns.lookup",
    "client.id",
    "compression.type",
    "enable.idempotence",
    "linger.ms",
    "max.in.flight.requests.per.connection",
    "metadata.max.age.ms",
    "reconnect.backoff.max.ms",
    "reconnect.backoff.ms",
    "request.timeout.ms",
    "retries",
    "retry.backoff.ms",
    "security.protocol",
    "ssl.key.password",
    "transaction.timeout.ms",
];

/// The settings that get no property, because Outfall sets its own limits or because only Java needs them.
const IGNORED: &[&str] = &[
    "buffer.memory",
    "connections.max.idle.ms",
    "delivery.timeout.ms",
    "max.block.ms",
    "receive.buffer.bytes",
    "send.buffer.bytes",
    "ssl.enabled.protocols",
    "ssl.protocol",
];

/// A setting that starts like this can change the records or the connection's security. Any other only tunes Java's
/// producer, or is unknown to it.
const SIGNIFICANT: &[&str] =
    &["partitioner.", "interceptor.", "key.", "value.", "transaction", "security.", "ssl."];

pub fn write(reader: &mut OptionReader<'_>, properties: &mut SectionBuilder) {
    for name in reader.names_under(PREFIX) {
        if !name.starts_with("sasl.") {
            write_override(reader, properties, &name);
        }
    }
}

fn write_override(reader: &mut OptionReader<'_>, properties: &mut SectionBuilder, name: &str) {
    let key = format!("{PREFIX}{name}");
    let value = reader.get(&key);
    let property = match name {
        // This has become `brokers`.
        "bootstrap.servers" => return,
        // Java turns off the check of the host name with an empty value, and librdkafka with "none".
        "ssl.endpoint.identification.algorithm" => {
            return properties.set_literal(name, value.as_deref().unwrap_or("none"), &key);
        }
        "ssl.truststore.location" | "ssl.keystore.location" => {
            if let Some(path) = value {
                reader.check_file_access(&key, &path);
            }
            name
        }
        "ssl.truststore.password" | "ssl.truststore.type" | "ssl.keystore.password" | "ssl.keystore.type" => {
            // These describe a file, so they mean nothing without one.
            let (store, _) = key.rsplit_once('.').unwrap_or_default();
            if !reader.is_set(&format!("{store}.location")) {
                return;
            }
            name
        }
        _ if IGNORED.contains(&name) => return,
        _ if SAME_NAME.contains(&name) => name,
        "max.request.size" => "message.max.bytes",
        "ssl.truststore.certificates" => "ssl.ca.pem",
        "ssl.keystore.certificate.chain" => "ssl.certificate.pem",
        "ssl.keystore.key" => "ssl.key.pem",
        _ if SIGNIFICANT.iter().any(|start| name.starts_with(start)) => {
            return reader.refuse(&key, "is a producer setting that Outfall does not support", "Remove it.");
        }
        _ => return reader.warn(&format!("{} has no effect.", quoted(reader.name_in_file(&key)))),
    };
    // Kafka removes the spaces around every value, and so around a password too.
    if let Some(text) = reader.get_for_file(&key, secret_variable(name), |text| text.trim().to_owned()) {
        properties.set(property, text, &key);
    }
}

/// For a setting that is a secret, returns the variable that replaces it when secrets are hidden.
fn secret_variable(name: &str) -> Option<&'static str> {
    match name {
        "ssl.keystore.key" => Some("KAFKA_KEY"),
        "ssl.keystore.password" => Some("KAFKA_KEYSTORE_PASSWORD"),
        "ssl.truststore.password" => Some("KAFKA_TRUSTSTORE_PASSWORD"),
        "ssl.key.password" => Some("KAFKA_KEY_PASSWORD"),
        _ => None,
    }
}
