//! Validates the librdkafka settings that a user puts under `[kafka.properties]`.
//!
//! No message here shows a value, because any value may be a secret.

use outfall_core::text::{closest_match, quoted};
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

use super::security;
pub use super::settings::Properties;

/// Each pair is an alias, and the canonical name that Outfall uses for the same setting.
const ALIASES: [(&str, &str); 9] = [
    ("request.required.acks", "acks"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("compression.codec", "compression.type"),
    ("message.send.max.retries", "retries"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("max.partition.fetch.bytes", "fetch.message.max.bytes"),
];

/// The settings that are suggested when a name is misspelled.
const COMMON_SETTINGS: &str = "client.id compression.type compression.level linger.ms batch.size batch.num.messages \
    message.max.bytes message.timeout.ms request.timeout.ms transaction.timeout.ms socket.timeout.ms security.protocol \
    sasl.mechanism sasl.username sasl.password ssl.ca.location ssl.certificate.location ssl.key.location ssl.key.password \
    acks max.in.flight enable.idempotence retries retry.backoff.ms allow.auto.create.topics";

/// Returns the setting's canonical name. If the setting is refused, the error is the cause and the fix.
pub fn check(key: &str, value: &str) -> Result<String, (String, String)> {
    let lowercase_key = key.trim().to_ascii_lowercase();
    let name = canonical_name(&lowercase_key);
    let quoted_key = quoted(key);
    let lowercase_value = value.trim().to_ascii_lowercase();
    let weakens = |harm: &str, needed: &str| {
        Err((format!("{quoted_key} is set so that {harm}"), format!("Remove it. Outfall needs {needed}.")))
    };
    let reserved = |advice: &str| {
        Err((format!("{quoted_key} is a setting that Outfall manages itself"), format!("Remove it{advice}.")))
    };
    if let Some(fix) = security::java_setting_advice(name) {
        return Err((
            format!("{quoted_key} is a setting of Kafka's Java client, and not of librdkafka"),
            fix.into(),
        ));
    }
    match name {
        "acks" if !matches!(&*lowercase_value, "all" | "-1") => {
            weakens("an event could be lost with a broker", "acks=all")
        }
        "max.in.flight" if !matches!(lowercase_value.parse(), Ok(1..=5)) => {
            weakens("events could be repeated or reordered", "at most 5 requests in flight")
        }
        "enable.idempotence" if !matches!(&*lowercase_value, "true" | "t" | "1") => {
            weakens("events could be repeated or reordered", "enable.idempotence=true")
        }
        "retries" if !matches!(lowercase_value.parse::<u32>(), Ok(1..)) => {
            weakens("idempotence would be off", "retries")
        }
        "sasl.mechanism" if lowercase_value == "aws_msk_iam" => Err((
            format!("{quoted_key} names the mechanism of Amazon's Java library"),
            security::USE_IAM.into(),
        )),
        "bootstrap.servers" => reserved(", and set `kafka.brokers`"),
        "transactional.id" => reserved(", and set `kafka.transactional_id`"),
        "partitioner" => reserved(". Outfall always chooses the partition that a Java producer would"),
        "enable.gapless.guarantee"
        | "delivery.report.only.error"
        | "queuing.strategy"
        | "isolation.level"
        | "group.id"
        | "enable.auto.commit"
        | "auto.offset.reset"
        | "enable.partition.eof"
        | "enabled_events"
        | "log.queue"
        | "test.mock.num.brokers" => reserved(""),
        _ if is_unknown(name) => {
            let hint = closest_match(name, COMMON_SETTINGS.split(' '))
                .map_or(String::new(), |near| format!("Did you mean \"{near}\"? "));
            Err((
                format!("{quoted_key} is not a librdkafka setting"),
                format!("{hint}librdkafka's CONFIGURATION.md lists them all."),
            ))
        }
        _ if ClientConfig::new().set(name, value).create_native_config().is_err() => Err((
            format!("librdkafka does not accept the value of {quoted_key}"),
            "librdkafka's CONFIGURATION.md gives its range.".into(),
        )),
        _ => Ok(name.to_owned()),
    }
}

fn canonical_name(key: &str) -> &str {
    // librdkafka also accepts a topic's settings with the prefix "topic.".
    let bare = key.strip_prefix("topic.").filter(|bare| !is_unknown(bare)).unwrap_or(key);
    ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, name)| name)
}

fn is_unknown(name: &str) -> bool {
    matches!(
        ClientConfig::new().set(name, "").create_native_config(),
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..) | KafkaError::Nul(_))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_weaken_delivery_are_refused_under_every_alias() {
        let refused = [
            ("acks", "1"),
            ("ACKS", "0"),
            ("request.required.acks", "1"),
            ("topic.acks", "1"),
            ("topic.request.required.acks", "0"),
            ("max.in.flight", "6"),
            ("max.in.flight", "0x10"),
            (" max.in.flight.requests.per.connection ", "1000000"),
            ("enable.idempotence", "false"),
            ("message.send.max.retries", "0"),
            ("partitioner", "random"),
            ("transactional.id", "x"),
        ];
        for (key, value) in refused {
            let (cause, fix) = check(key, value).unwrap_err();
            assert!(cause.contains(key) && fix.starts_with("Remove it"), "{key}: {cause}. {fix}");
        }
    }

    #[test]
    fn harmless_settings_pass_under_one_name() {
        let passed = [
            ("request.required.acks", "-1", "acks"),
            ("max.in.flight.requests.per.connection", "1", "max.in.flight"),
            ("compression.codec", "zstd", "compression.type"),
            ("topic.metadata.refresh.interval.ms", "1000", "topic.metadata.refresh.interval.ms"),
        ];
        for (key, value, name) in passed {
            assert_eq!(check(key, value).as_deref(), Ok(name));
        }
    }

    #[test]
    fn a_refusal_suggests_a_name_and_never_shows_the_value() {
        let (cause, fix) = check("sasl.pasword", "hunter2").unwrap_err();
        assert!(fix.contains("\"sasl.password\"") && !cause.contains("hunter2"), "{cause}. {fix}");
        let (cause, fix) = check("compression.type", "hunter2").unwrap_err();
        assert!(!format!("{cause}{fix}").contains("hunter2"));
    }
}
