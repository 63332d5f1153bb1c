//! librdkafka's settings: the ones that Outfall depends on, and the ones that a user may add.
//!
//! No message here shows a value, since any of them may be a secret.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::text::{nearest, quoted};
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

use super::consumer::Isolation;
use super::security;
use super::settings::{Delivery, Settings};
use crate::support::credentials::ReloadingSecret;

/// Settings that have passed [`check`], under the names that it returned.
pub type Properties = BTreeMap<String, ReloadingSecret>;

/// Another name, and the name that is used here.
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

/// A commit cuts this short, so it adds no latency.
const LINGER_MS: usize = 500;

/// Defaults that a user may change.
const PRODUCER_DEFAULTS: [(&str, &str); 8] = [
    ("compression.type", "lz4"),
    ("batch.size", "524288"),
    ("message.max.bytes", "8388608"),
    ("max.in.flight", "5"),
    ("transaction.timeout.ms", "30000"),
    ("queue.buffering.max.kbytes", "65536"),
    ("allow.auto.create.topics", "false"),
    ("sticky.partitioning.linger.ms", "0"),
];

const COMMON: &str = "client.id compression.type compression.level linger.ms batch.size batch.num.messages \
    message.max.bytes message.timeout.ms request.timeout.ms transaction.timeout.ms socket.timeout.ms security.protocol \
    sasl.mechanism sasl.username sasl.password ssl.ca.location ssl.certificate.location ssl.key.location ssl.key.password \
    acks max.in.flight enable.idempotence retries retry.backoff.ms allow.auto.create.topics";

/// Returns the setting's one name, or why it is refused and what to do.
pub fn check(key: &str, value: &str) -> Result<String, (String, String)> {
    let typed = key.trim().to_ascii_lowercase();
    // librdkafka takes a topic's settings with this prefix too.
    let bare = typed.strip_prefix("topic.").filter(|bare| !is_unknown(bare)).unwrap_or(&typed);
    let name = ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, name)| name);
    let (shown, lower) = (quoted(key), value.trim().to_ascii_lowercase());
    let weakens = |harm: &str, needed: &str| {
        Err((format!("{shown} is set so that {harm}"), format!("Remove it. Outfall needs {needed}.")))
    };
    let ours = |fix: &str| {
        Err((format!("{shown} is a setting that Outfall makes itself"), format!("Remove it{fix}.")))
    };
    if let Some(fix) = security::instead_of(name) {
        return Err((
            format!("{shown} is a setting of Kafka's Java client, and not of librdkafka"),
            fix.into(),
        ));
    }
    match name {
        "acks" if !matches!(&*lower, "all" | "-1") => {
            weakens("an event could be lost with a broker", "acks=all")
        }
        "max.in.flight" if !matches!(lower.parse(), Ok(1..=5)) => {
            weakens("events could be repeated or reordered", "at most 5 requests in flight")
        }
        "enable.idempotence" if !matches!(&*lower, "true" | "t" | "1") => {
            weakens("events could be repeated or reordered", "enable.idempotence=true")
        }
        "retries" if !matches!(lower.parse::<u32>(), Ok(1..)) => {
            weakens("idempotence would be off", "retries")
        }
        "sasl.mechanism" if lower == "aws_msk_iam" => {
            Err((format!("{shown} names the mechanism of Amazon's Java library"), security::USE_IAM.into()))
        }
        "bootstrap.servers" => ours(", and set `kafka.brokers`"),
        "transactional.id" => ours(", and set `kafka.transactional_id`"),
        "partitioner" => ours(". Outfall always chooses the partition that a Java producer would"),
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
        | "test.mock.num.brokers" => ours(""),
        _ if is_unknown(name) => {
            let hint = nearest(name, COMMON.split(' '))
                .map_or(String::new(), |near| format!("Did you mean \"{near}\"? "));
            Err((
                format!("{shown} is not a librdkafka setting"),
                format!("{hint}librdkafka's CONFIGURATION.md lists them all."),
            ))
        }
        _ if ClientConfig::new().set(name, value).create_native_config().is_err() => Err((
            format!("librdkafka does not accept the value of {shown}"),
            "librdkafka's CONFIGURATION.md gives its range.".into(),
        )),
        _ => Ok(name.to_owned()),
    }
}

fn is_unknown(name: &str) -> bool {
    matches!(
        ClientConfig::new().set(name, "").create_native_config(),
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..) | KafkaError::Nul(_))
    )
}

impl Settings {
    fn number(&self, name: &str) -> usize {
        let default = PRODUCER_DEFAULTS.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
        let typed = self.properties.get(name).and_then(|value| value.first().trim().parse().ok());
        typed.or_else(|| default?.parse().ok()).unwrap_or_default()
    }

    /// Whether a missing topic gets made, by the connector or by the broker.
    pub fn has_topics_made(&self) -> bool {
        self.create_topics.is_some() || self.broker_creates_topics()
    }

    pub fn broker_creates_topics(&self) -> bool {
        self.properties
            .get("allow.auto.create.topics")
            .is_some_and(|value| matches!(&*value.first().trim().to_ascii_lowercase(), "true" | "t" | "1"))
    }

    pub fn max_event_bytes(&self) -> usize {
        self.number("message.max.bytes")
    }

    pub fn batch_bytes(&self) -> usize {
        self.number("batch.size").min(self.max_event_bytes())
    }

    /// Also the limit on any one wait for Kafka while publishing.
    pub fn transaction_timeout(&self) -> Duration {
        Duration::from_millis(self.number("transaction.timeout.ms") as u64)
    }

    pub(super) fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.brokers)
            .set("client.id", "outfall")
            .set_log_level(RDKafkaLogLevel::Debug);
        config.set("socket.keepalive.enable", "true").set("socket.nagle.disable", "true");
        config
            .set("reconnect.backoff.ms", "20")
            .set("reconnect.backoff.max.ms", "1000")
            .set("retry.backoff.ms", "20");
        config.set("socket.connection.setup.timeout.ms", "5000").set("enable.metrics.push", "false");
        for (name, value) in security::IAM_DEFAULTS.into_iter().filter(|_| self.signer.is_some()) {
            config.set(name, value);
        }
        for (name, value) in &self.properties {
            match &**name {
                "sasl.mechanism" => config.set(name, value.first().trim().to_ascii_uppercase()),
                _ => config.set(name, value.get().expose()),
            };
        }
        config
    }

    pub(super) fn producer_config(&self, batch_bytes: usize) -> ClientConfig {
        let mut config = self.client_config();
        let timeout_ms = self.transaction_timeout().as_millis().to_string();
        // librdkafka wants it below the messages' time-out, of which zero means none.
        let limit = Some(self.number("message.timeout.ms")).filter(|ms| *ms > 0);
        let linger_ms = LINGER_MS.min(limit.unwrap_or(self.number("transaction.timeout.ms")) / 2).to_string();
        let derived = [("message.timeout.ms", &*timeout_ms), ("linger.ms", &*linger_ms)];
        for (name, value) in PRODUCER_DEFAULTS.into_iter().chain(derived) {
            if config.get(name).is_none() {
                config.set(name, value);
            }
        }
        config.set("enable.idempotence", "true").set("acks", "all").set("delivery.report.only.error", "true");
        config.set("batch.size", batch_bytes.to_string());
        match self.delivery {
            Delivery::ExactlyOnce => config.set("transactional.id", &self.transactional_id),
            // No transaction hides what follows a refused event, so nothing may follow it.
            Delivery::AtLeastOnce => config.set("enable.gapless.guarantee", "true"),
        };
        config
    }

    pub(super) fn consumer_config(&self, isolation: Isolation) -> ClientConfig {
        let mut config = self.client_config();
        // The group is never joined, but librdkafka assigns no partition without one.
        config.set("group.id", &self.transactional_id).set("enable.auto.commit", "false");
        config.set("auto.offset.reset", "error").set("allow.auto.create.topics", "false");
        config
            .set("queued.max.messages.kbytes", "8192")
            .set("fetch.queue.backoff.ms", "10")
            .set("fetch.error.backoff.ms", "50");
        let level = if isolation == Isolation::Committed { "read_committed" } else { "read_uncommitted" };
        config.set("isolation.level", level).set("fetch.wait.max.ms", "100");
        config
    }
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
