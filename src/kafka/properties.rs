//! Validates the librdkafka settings that a user puts under `[kafka.properties]`.
//!
//! No message here shows a value, because any value may be a secret.

use outfall_core::text::closest_match;
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

pub use super::settings::Properties;
use super::{java_stores, oauth_settings, security};

/// Each pair is an alias, and the canonical name that Outfall uses for the same setting.
const ALIASES: [(&str, &str); 11] = [
    ("request.required.acks", "acks"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("compression.codec", "compression.type"),
    ("message.send.max.retries", "retries"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("max.partition.fetch.bytes", "fetch.message.max.bytes"),
    ("sasl.oauthbearer.client.credentials.client.id", oauth_settings::CLIENT_ID),
    ("sasl.oauthbearer.client.credentials.client.secret", oauth_settings::CLIENT_SECRET),
];

/// The settings that are suggested when a name is misspelled.
const COMMON_SETTINGS: &str = "client.id compression.type compression.level linger.ms batch.size batch.num.messages \
    message.max.bytes message.timeout.ms request.timeout.ms transaction.timeout.ms socket.timeout.ms security.protocol \
    sasl.mechanism sasl.username sasl.password ssl.ca.location ssl.certificate.location ssl.key.location ssl.key.password \
    acks max.in.flight enable.idempotence retries retry.backoff.ms allow.auto.create.topics";

/// Returns the setting's canonical name. If the setting is refused, the error is the cause and the fix.
///
/// `label` is what messages call the setting.
pub fn check(key: &str, label: &str, value: &str) -> Result<String, (String, String)> {
    let lowercase_key = key.trim().to_ascii_lowercase();
    let name = canonical_name(&lowercase_key);
    let lowercase_value = value.trim().to_ascii_lowercase();
    let weakens = |harm: &str, needed: &str| {
        Err((format!("{label} is set so that {harm}"), format!("Remove it. Outfall needs {needed}.")))
    };
    let reserved = |advice: &str| {
        Err((format!("{label} is a setting that Outfall manages itself"), format!("Remove it{advice}.")))
    };
    if let Some(fix) = security::java_setting_advice(name) {
        return Err((
            format!("{label} is a setting of Kafka's Java client, and not of librdkafka"),
            fix.into(),
        ));
    }
    if security::is_applied_by_outfall(name) {
        oauth_settings::check_value(name, value)
            .and(java_stores::check_value(name, value))
            .map_err(|(cause, fix)| (format!("{label} {cause}"), fix.to_owned()))?;
        return Ok(name.to_owned());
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
        "sasl.mechanism" if lowercase_value == "aws_msk_iam" => {
            Err((format!("{label} names the mechanism of Amazon's Java library"), security::USE_IAM.into()))
        }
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
        | "enable.sasl.oauthbearer.unsecure.jwt"
        | "log.queue"
        | "test.mock.num.brokers" => reserved(""),
        _ if is_unknown(name) => {
            let known = COMMON_SETTINGS.split(' ').chain(oauth_settings::NAMES).chain(java_stores::NAMES);
            let hint =
                closest_match(name, known).map_or(String::new(), |near| format!("Did you mean \"{near}\"? "));
            Err((
                format!("{label} is not a librdkafka setting"),
                format!("{hint}librdkafka's CONFIGURATION.md lists them all."),
            ))
        }
        _ if name.starts_with("sasl.oauthbearer.") => Err((
            format!("{label} is not supported"),
            format!("Remove it. {}", oauth_settings::ONLY_CLIENT_CREDENTIALS),
        )),
        _ if ClientConfig::new().set(name, value).create_native_config().is_err() => Err((
            format!("librdkafka does not accept the value of {label}"),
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
    fn check(key: &str, value: &str) -> Result<String, (String, String)> {
        super::check(key, key, value)
    }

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
            ("sasl.oauthbearer.client.credentials.client.id", "me", "sasl.oauthbearer.client.id"),
            ("ssl.truststore.type", "jks", "ssl.truststore.type"),
            ("compression.codec", "zstd", "compression.type"),
            ("topic.metadata.refresh.interval.ms", "1000", "topic.metadata.refresh.interval.ms"),
        ];
        for (key, value, name) in passed {
            assert_eq!(check(key, value).as_deref(), Ok(name));
        }
    }

    #[test]
    fn a_login_that_outfall_cannot_make_is_refused_by_name() {
        for (key, value, words) in [
            ("sasl.oauthbearer.token.endpoint.url", "file:///hunter2", "not an HTTP or HTTPS URL"),
            ("sasl.oauthbearer.token.endpoint.url", "https://me:hunter2@issuer/token", "has a login"),
            ("sasl.oauthbearer.extensions", "hunter2", "not a list"),
            ("sasl.oauthbearer.extensions", "auth=hunter2", "not a list"),
            ("sasl.oauthbearer.extensions", "a=hunter2\u{1}b=c", "not a list"),
            ("sasl.oauthbearer.method", "default", "id and secret"),
            ("sasl.oauthbearer.assertion.file", "hunter2", "id and secret"),
            ("sasl.oauthbearer.client.secert", "hunter2", "sasl.oauthbearer.client.secret"),
            ("ssl.keystore.type", "JCEKS", "keytool"),
        ] {
            let (cause, fix) = check(key, value).unwrap_err();
            let message = format!("{cause}. {fix}");
            assert!(
                cause.contains(key) && message.contains(words) && !message.contains("hunter2"),
                "{message}"
            );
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
