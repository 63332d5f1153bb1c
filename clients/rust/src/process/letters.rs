//! The dead-letter topic. It tells the world; the row in Postgres is what holds the entity and runs again.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

use super::{BoxError, Stopped};
use crate::Event;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CAUSE_CHARS: usize = 1000;
const PREFIX: &str = "dead-letter-";
const SHARED: [&str; 7] =
    ["bootstrap.", "metadata.broker.", "client.id", "security.", "sasl.", "ssl.", "enable.ssl."];

type Headers = Vec<(String, Option<Vec<u8>>)>;

pub struct Letters {
    producer: FutureProducer,
    topic: String,
}

/// Text that Postgres and a header can hold.
pub fn cause_of(text: &str) -> String {
    text.chars()
        .take(MAX_CAUSE_CHARS)
        .map(|c| if c == '\0' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

pub fn headers_for(
    event: &Event,
    service: &str,
    sandbox: Option<&str>,
    attempts: u32,
    cause: &str,
) -> Headers {
    let ours = [
        ("service", Some(service.to_owned())),
        ("sandbox", sandbox.map(str::to_owned)),
        ("topic", Some(event.topic.clone())),
        ("partition", Some(event.partition.to_string())),
        ("offset", Some(event.offset.to_string())),
        ("timestamp", Some(event.timestamp_ms.to_string())),
        ("attempts", Some(attempts.to_string())),
        ("error", Some(cause.to_owned())),
    ];
    let ours = ours
        .into_iter()
        .filter_map(|(name, value)| Some((format!("{PREFIX}{name}"), Some(value?.into_bytes()))));
    event.headers.iter().filter(|(name, _)| !name.starts_with(PREFIX)).cloned().chain(ours).collect()
}

impl Letters {
    /// `consumer` is the config of which it takes the brokers and the login. It blocks.
    pub fn open(consumer: &ClientConfig, topic: &str) -> Result<Letters, Stopped> {
        let mut config = ClientConfig::new();
        // The map's own values have their secrets masked.
        for name in consumer
            .config_map()
            .into_keys()
            .filter(|name| SHARED.iter().any(|start| name.starts_with(start)))
        {
            config.set(name, consumer.get(name).unwrap_or_default());
        }
        config.set("acks", "all").set("partitioner", "murmur2_random").set("linger.ms", "0");
        config
            .set("message.timeout.ms", TIMEOUT.as_millis().to_string())
            .set("message.max.bytes", "67108864");
        let producer: FutureProducer = config.create().map_err(|error| refusal(topic, error))?;
        let metadata =
            producer.client().fetch_metadata(Some(topic), TIMEOUT).map_err(|error| refusal(topic, error))?;
        match metadata.topics().first().and_then(|found| found.error()).map(Code::from) {
            None | Some(Code::LeaderNotAvailable) => Ok(Letters { producer, topic: topic.to_owned() }),
            Some(code) => Err(refusal(topic, code)),
        }
    }

    /// The error is a [`Stopped`] unless it is worth trying again.
    pub async fn send(&self, event: &Event, mut headers: Headers) -> Result<(), BoxError> {
        let mut outcome = self.try_to_send(event.key.as_deref(), event.value.as_deref(), &headers).await;
        if outcome.as_ref().is_err_and(|error| error.rdkafka_error_code() == Some(Code::MessageSizeTooLarge))
        {
            headers.push((format!("{PREFIX}value-omitted"), Some(b"true".into())));
            outcome = self.try_to_send(event.key.as_deref(), None, &headers).await;
        }
        outcome.map_err(|error| match error.rdkafka_error_code() {
            Some(Code::MessageTimedOut | Code::OperationTimedOut | Code::QueueFull) => error.into(),
            _ => refusal(&self.topic, error).into(),
        })
    }

    async fn try_to_send(
        &self,
        key: Option<&[u8]>,
        payload: Option<&[u8]>,
        headers: &Headers,
    ) -> Result<(), KafkaError> {
        let headers = headers
            .iter()
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: value.as_ref() }));
        let record = FutureRecord { key, payload, headers: Some(headers), ..FutureRecord::to(&self.topic) };
        self.producer.send(record, TIMEOUT).await.map(drop).map_err(|(error, _)| error)
    }
}

fn refusal(topic: &str, error: impl std::fmt::Display) -> Stopped {
    Stopped::new(format!(
        "cannot write to the dead-letter topic {topic:?}: {error}. \
         Create it, and grant what `outfall policy --consumer --dead-letter-topic` prints."
    ))
}
