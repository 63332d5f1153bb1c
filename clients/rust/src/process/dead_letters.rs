//! Writes dead letters to the dead-letter topic.
//!
//! The record on the topic is only for alerts and other readers. The row in `outfall.parked` is what blocks
//! the entity, and what a retry runs.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

use super::error::{BoxError, Stopped};
use crate::event::Event;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CAUSE_CHARS: usize = 1000;
const HEADER_PREFIX: &str = "dead-letter-";
/// The prefixes of the consumer's settings that the producer needs to reach the brokers and log in.
const CONNECTION_SETTINGS: [&str; 7] =
    ["bootstrap.", "metadata.broker.", "client.id", "security.", "sasl.", "ssl.", "enable.ssl."];

type Headers = Vec<(String, Option<Vec<u8>>)>;

pub struct DeadLetterProducer {
    producer: FutureProducer,
    topic: String,
}

/// Shortens an error's text to fit in a header, and replaces NUL, which Postgres cannot store.
pub fn sanitize_cause(text: &str) -> String {
    text.chars()
        .take(MAX_CAUSE_CHARS)
        .map(|c| if c == '\0' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// Returns the event's headers, followed by the `dead-letter-*` headers. Any that the event already had are
/// dropped.
pub fn dead_letter_headers(
    event: &Event,
    service: &str,
    sandbox: Option<&str>,
    attempts: u32,
    cause: &str,
) -> Headers {
    let added = [
        ("service", Some(service.to_owned())),
        ("sandbox", sandbox.map(str::to_owned)),
        ("topic", Some(event.topic.clone())),
        ("partition", Some(event.partition.to_string())),
        ("offset", Some(event.offset.to_string())),
        ("timestamp", Some(event.timestamp_ms.to_string())),
        ("attempts", Some(attempts.to_string())),
        ("error", Some(cause.to_owned())),
    ];
    let mut headers = event.headers.clone();
    headers.retain(|(name, _)| !name.starts_with(HEADER_PREFIX));
    for (name, value) in added {
        if let Some(value) = value {
            headers.push((format!("{HEADER_PREFIX}{name}"), Some(value.into_bytes())));
        }
    }
    headers
}

impl DeadLetterProducer {
    /// Connects with the consumer's brokers and credentials, and checks that the topic exists. This blocks.
    pub fn open(consumer: &ClientConfig, topic: &str) -> Result<DeadLetterProducer, Stopped> {
        let mut config = ClientConfig::new();
        for name in consumer.config_map().into_keys() {
            if CONNECTION_SETTINGS.iter().any(|prefix| name.starts_with(prefix)) {
                // `config_map` masks secrets, so the value must come from `get`.
                config.set(name, consumer.get(name).unwrap_or_default());
            }
        }
        config.set("acks", "all").set("partitioner", "murmur2_random").set("linger.ms", "0");
        config
            .set("message.timeout.ms", TIMEOUT.as_millis().to_string())
            .set("message.max.bytes", "67108864");
        let producer: FutureProducer = config.create().map_err(|error| topic_error(topic, error))?;
        let metadata = producer
            .client()
            .fetch_metadata(Some(topic), TIMEOUT)
            .map_err(|error| topic_error(topic, error))?;
        match metadata.topics().first().and_then(|found| found.error()).map(Code::from) {
            None | Some(Code::LeaderNotAvailable) => {
                Ok(DeadLetterProducer { producer, topic: topic.to_owned() })
            }
            Some(code) => Err(topic_error(topic, code)),
        }
    }

    /// Sends the dead letter and waits for the broker. A record that is too large is sent again without its
    /// value.
    ///
    /// A permanent failure is returned as a [`Stopped`]. Any other error is worth a retry.
    pub async fn send(&self, event: &Event, mut headers: Headers) -> Result<(), BoxError> {
        let mut outcome = self.try_to_send(event.key.as_deref(), event.value.as_deref(), &headers).await;
        if outcome.as_ref().is_err_and(|error| error.rdkafka_error_code() == Some(Code::MessageSizeTooLarge))
        {
            headers.push((format!("{HEADER_PREFIX}value-omitted"), Some(b"true".into())));
            outcome = self.try_to_send(event.key.as_deref(), None, &headers).await;
        }
        outcome.map_err(|error| match error.rdkafka_error_code() {
            Some(Code::MessageTimedOut | Code::OperationTimedOut | Code::QueueFull) => error.into(),
            _ => topic_error(&self.topic, error).into(),
        })
    }

    async fn try_to_send(
        &self,
        key: Option<&[u8]>,
        payload: Option<&[u8]>,
        headers: &Headers,
    ) -> Result<(), KafkaError> {
        let mut kafka_headers = OwnedHeaders::new();
        for (key, value) in headers {
            kafka_headers = kafka_headers.insert(Header { key, value: value.as_ref() });
        }
        let record =
            FutureRecord { key, payload, headers: Some(kafka_headers), ..FutureRecord::to(&self.topic) };
        self.producer.send(record, TIMEOUT).await.map_err(|(error, _)| error)?;
        Ok(())
    }
}

fn topic_error(topic: &str, error: impl std::fmt::Display) -> Stopped {
    Stopped::new(format!(
        "cannot write to the dead-letter topic {topic:?}: {error}. \
         Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints."
    ))
}
