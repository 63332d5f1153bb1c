//! Builds librdkafka's configuration for each kind of client, from Outfall's defaults and the user's properties.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

use super::security;
use super::settings::{Delivery, Settings};

/// How long librdkafka waits for a batch to fill. A commit cuts the wait short, so it adds no latency. With many
/// partitions, a shorter wait would send a backlog in many more requests.
const LINGER_MS: usize = 3000;

/// The user's properties override all of these defaults.
const CLIENT_DEFAULTS: [(&str, &str); 8] = [
    ("client.id", "outfall"),
    ("socket.keepalive.enable", "true"),
    ("socket.nagle.disable", "true"),
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "1000"),
    ("retry.backoff.ms", "20"),
    ("socket.connection.setup.timeout.ms", "5000"),
    ("enable.metrics.push", "false"),
];

/// Amazon MSK limits new connections per second, and asks clients to wait between attempts.
const IAM_DEFAULTS: [(&str, &str); 4] = [
    ("security.protocol", "sasl_ssl"),
    ("sasl.mechanism", "OAUTHBEARER"),
    ("reconnect.backoff.ms", "1000"),
    ("reconnect.backoff.max.ms", "5000"),
];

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

/// Whether a consumer sees only committed records, or also those of open and aborted transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

impl Settings {
    /// A numeric property: the user's value, or else the producer's default, or else zero.
    fn number(&self, name: &str) -> usize {
        let configured = self.properties.get(name).and_then(|value| value.initial().trim().parse().ok());
        let default = PRODUCER_DEFAULTS.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
        configured.or_else(|| default?.parse().ok()).unwrap_or_default()
    }

    /// Whether a missing event topic gets created, by the connector or by the broker.
    pub fn creates_missing_topics(&self) -> bool {
        self.create_topics.is_some() || self.broker_creates_topics()
    }

    /// Whether the producer asks the broker to create a missing topic.
    pub fn broker_creates_topics(&self) -> bool {
        self.properties
            .get("allow.auto.create.topics")
            .is_some_and(|value| matches!(&*value.initial().trim().to_ascii_lowercase(), "true" | "t" | "1"))
    }

    pub fn max_event_bytes(&self) -> usize {
        self.number("message.max.bytes")
    }

    pub fn batch_bytes(&self) -> usize {
        self.number("batch.size").min(self.max_event_bytes())
    }

    /// This also limits each wait for Kafka while publishing, even without transactions.
    pub fn transaction_timeout(&self) -> Duration {
        Duration::from_millis(self.number("transaction.timeout.ms") as u64)
    }

    /// The configuration that all clients share. Secrets that come from files are read again here.
    /// `Shared::create` adds the contents of the Java stores.
    pub(super) fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set_log_level(RDKafkaLogLevel::Debug);
        for (name, value) in CLIENT_DEFAULTS {
            config.set(name, value);
        }
        if self.signer().is_some() {
            for (name, value) in IAM_DEFAULTS {
                config.set(name, value);
            }
        }
        for (name, value) in &self.properties {
            match name.as_str() {
                "sasl.mechanism" => config.set(name, value.initial().trim().to_ascii_uppercase()),
                _ if security::is_applied_by_outfall(name) => continue,
                _ => config.set(name, value.get().expose()),
            };
        }
        config
    }

    pub(super) fn producer_config(&self, batch_bytes: usize) -> ClientConfig {
        let mut config = self.client_config();
        let transaction_timeout_ms = self.number("transaction.timeout.ms");
        // A record's time of lingering counts towards message.timeout.ms, where zero means no timeout.
        let message_timeout_ms = match self.number("message.timeout.ms") {
            0 => transaction_timeout_ms,
            configured => configured,
        };
        let linger_ms = LINGER_MS.min(message_timeout_ms / 10).to_string();
        let timeout_ms = transaction_timeout_ms.to_string();
        let derived_defaults = [("message.timeout.ms", &*timeout_ms), ("linger.ms", &*linger_ms)];
        for (name, value) in PRODUCER_DEFAULTS.into_iter().chain(derived_defaults) {
            if config.get(name).is_none() {
                config.set(name, value);
            }
        }
        config
            .set("enable.idempotence", "true")
            .set("acks", "all")
            .set("delivery.report.only.error", "true")
            .set("batch.size", batch_bytes.to_string());
        match self.delivery {
            Delivery::ExactlyOnce => config.set("transactional.id", &self.transactional_id),
            // Without a transaction to abort, a record that was sent after a refused one would be visible.
            // This setting makes the producer stop instead.
            Delivery::AtLeastOnce => config.set("enable.gapless.guarantee", "true"),
        };
        config
    }

    pub(super) fn consumer_config(&self, isolation: Isolation) -> ClientConfig {
        let isolation_level = match isolation {
            Isolation::Committed => "read_committed",
            Isolation::Uncommitted => "read_uncommitted",
        };
        let mut config = self.client_config();
        config
            // The group is never joined, but librdkafka assigns no partition without one.
            .set("group.id", &self.transactional_id)
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "error")
            .set("allow.auto.create.topics", "false")
            // The limit in bytes counts only values, so small records need a limit on their number too.
            .set("queued.max.messages.kbytes", "8192")
            .set("queued.min.messages", "10000")
            .set("fetch.queue.backoff.ms", "10")
            .set("fetch.error.backoff.ms", "50")
            .set("isolation.level", isolation_level)
            .set("fetch.wait.max.ms", "100");
        // A whole fetch is decompressed into the queue, whatever its limits, and a table's records shrink about tenfold.
        // The broker still sends a batch that is larger than this.
        if config.get("fetch.message.max.bytes").is_none() {
            config.set("fetch.message.max.bytes", "131072");
        }
        config
    }
}
