//! Translates `producer.override.*`, which are settings of Kafka's Java producer, into librdkafka's settings
//! in `[kafka.properties]`.

use super::option_reader::OptionReader;
use super::providers::is_single_reference;
use super::toml_builder::SectionBuilder;
use crate::config::references::escape_references;

const PREFIX: &str = "producer.override.";

/// The settings that have the same name in librdkafka.
const SAME_NAME: &[&str] = &[
    "acks",
    "batch.size",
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
    "sasl.mechanism",
    "security.protocol",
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
    "sasl.client.callback.handler.class",
    "ssl.enabled.protocols",
    "ssl.protocol",
    "ssl.truststore.password",
    "ssl.truststore.type",
    "ssl.keystore.type",
];

/// How the connector logs in to Kafka.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KafkaLogin {
    Properties,
    /// `auth = "msk-iam"`, which needs no `sasl.*` properties.
    MskIam,
}

pub fn write(reader: &mut OptionReader<'_>, properties: &mut SectionBuilder, login: KafkaLogin) {
    for name in reader.names_under(PREFIX) {
        write_override(reader, properties, &name, login);
    }
}

fn write_override(
    reader: &mut OptionReader<'_>,
    properties: &mut SectionBuilder,
    name: &str,
    login: KafkaLogin,
) {
    let key = format!("{PREFIX}{name}");
    let truststore_type = store_type(reader, "truststore");
    let keystore_type = store_type(reader, "keystore");
    let value = reader.get(&key);
    let librdkafka_names: &[&str] = match name {
        // These two have become `brokers` and `auth`.
        "bootstrap.servers" => return,
        "sasl.mechanism" if login == KafkaLogin::MskIam => return,
        "sasl.jaas.config" => return write_jaas(reader, properties, &key, &value.unwrap_or_default(), login),
        // Java turns off the check of the host name with an empty value, and librdkafka with "none".
        "ssl.endpoint.identification.algorithm" => {
            return properties.set_literal(name, value.as_deref().unwrap_or("none"), &key);
        }
        _ if IGNORED.contains(&name) => return,
        _ if SAME_NAME.contains(&name) => &[name],
        "max.request.size" => &["message.max.bytes"],
        "ssl.truststore.location" if truststore_type == "PEM" => &["ssl.ca.location"],
        "ssl.truststore.certificates" => &["ssl.ca.pem"],
        "ssl.keystore.location" if keystore_type == "PEM" => {
            &["ssl.certificate.location", "ssl.key.location"]
        }
        "ssl.keystore.location" if keystore_type == "PKCS12" => &[name],
        "ssl.keystore.certificate.chain" => &["ssl.certificate.pem"],
        "ssl.keystore.key" => &["ssl.key.pem"],
        "ssl.keystore.password" | "ssl.key.password" => &[name],
        "ssl.truststore.location" | "ssl.keystore.location" => {
            return reader.refuse(
                &key,
                "is a Java store, which Outfall cannot read",
                "Convert it to PEM (`keytool -list -rfc` prints certificates), and set its type to PEM.",
            );
        }
        _ => return reader.refuse(&key, "is a producer setting that Outfall does not support", "Remove it."),
    };
    if let Some(path) = value
        && name.ends_with(".location")
    {
        reader.check_file_access(&key, &path);
    }
    if let Some(text) = reader.get_for_file(&key, secret_variable(name), str::to_owned) {
        for librdkafka_name in librdkafka_names {
            properties.set(librdkafka_name, &text, &key);
        }
    }
}

/// Returns the type of the `truststore` or the `keystore` in upper case, or an empty string.
fn store_type(reader: &mut OptionReader<'_>, store: &str) -> String {
    reader.get(&format!("{PREFIX}ssl.{store}.type")).unwrap_or_default().to_ascii_uppercase()
}

/// For a setting that is a secret, returns the variable that replaces it when secrets are hidden.
fn secret_variable(name: &str) -> Option<&'static str> {
    match name {
        "ssl.keystore.key" => Some("KAFKA_KEY"),
        "ssl.keystore.password" => Some("KAFKA_KEYSTORE_PASSWORD"),
        "ssl.key.password" => Some("KAFKA_KEY_PASSWORD"),
        _ => None,
    }
}

/// Writes `sasl.username` and `sasl.password` from a JAAS entry, whose references have been resolved.
fn write_jaas(
    reader: &mut OptionReader<'_>,
    properties: &mut SectionBuilder,
    key: &str,
    entry: &str,
    login: KafkaLogin,
) {
    if login == KafkaLogin::MskIam {
        if entry.contains('=') {
            reader.refuse(
                key,
                "has options for the IAM login",
                "Remove them, and set the role or the profile under [aws] in the file that --logins names.",
            );
        }
        return;
    }
    for (option, secret_variable) in [("username", None), ("password", Some("KAFKA_PASSWORD"))] {
        let Some(value) = jaas_option(entry, option) else {
            let fix = "Outfall logs in with PLAIN, SCRAM or MSK's IAM.";
            return reader.refuse(key, "has no username and password", fix);
        };
        // An option that was written as one reference stays a reference.
        let reference = jaas_option(reader.raw(key), option)
            .filter(|unresolved| is_single_reference(unresolved))
            .and_then(|unresolved| reader.rewrite_references(key, &unresolved));
        let text = match (reference, secret_variable) {
            (Some(reference), _) => reference,
            (None, Some(variable)) => reader.secret_for_file(&value, variable),
            (None, None) => escape_references(&value),
        };
        properties.set(&format!("sasl.{option}"), text, key);
    }
}

/// Returns one option of a JAAS entry such as `a.LoginModule required username="u" password="p";`.
fn jaas_option(entry: &str, wanted: &str) -> Option<String> {
    let mut rest = entry;
    loop {
        let (before, after) = rest.split_once('=')?;
        let (value, after_value) = split_jaas_value(after.trim_start())?;
        if before.split_whitespace().next_back() == Some(wanted) {
            return Some(value);
        }
        rest = after_value;
    }
}

/// Returns the value at the start of `text`, without its quotes and escapes, and the text after it.
fn split_jaas_value(text: &str) -> Option<(String, &str)> {
    let quote = text.chars().next().filter(|c| matches!(c, '"' | '\''));
    let is_end = |c: char| match quote {
        Some(quote) => c == quote,
        None => c == ';' || c.is_whitespace(),
    };
    let mut characters = text.chars();
    if quote.is_some() {
        characters.next();
    }
    let mut value = String::new();
    while let Some(c) = characters.next()
        && !is_end(c)
    {
        value.push(if c == '\\' { characters.next()? } else { c });
    }
    Some((value, characters.as_str()))
}
