//! A consumer that hands its handler only the records of its own version.
//!
//! An offset is stored for the next commit only after its record was handled or skipped. A record that
//! must wait is put back, and its partition is paused, so that nothing behind it can be stored.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use futures_util::{FutureExt as _, StreamExt as _};
use opentelemetry::context::FutureExt as _;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message, Offset};

use crate::gate::{Decision, Gate, Settings, SetupError};
use crate::subscription::{SEEK_TIMEOUT, is_final, only, open_gate};
use crate::tags::Tags;

const TICK: Duration = Duration::from_millis(20);

pub struct GatedConsumer {
    inner: StreamConsumer,
    gate: Gate,
    /// By topic and partition, the offset that waits.
    paused: HashMap<(String, i32), i64>,
    ticked_at: Instant,
}

#[derive(Debug)]
pub enum Error<E = std::convert::Infallible> {
    Setup(SetupError),
    Kafka(KafkaError),
    /// The record has been put back, and comes again if the consumer goes on.
    Handler(E),
}

impl GatedConsumer {
    /// `config` is the baseline's, and the environment says which version this is.
    pub async fn new(config: &ClientConfig, topics: &[&str]) -> Result<GatedConsumer, Error> {
        GatedConsumer::with_settings(config, topics, Settings::from_env()).await
    }

    pub async fn with_settings(
        config: &ClientConfig,
        topics: &[&str],
        settings: Settings,
    ) -> Result<GatedConsumer, Error> {
        let (gate, config) = open_gate(config, settings).await.map_err(Error::Setup)?;
        let inner: StreamConsumer = config.create()?;
        inner.subscribe(topics)?;
        topics.iter().filter(|topic| !topic.starts_with('^')).for_each(|topic| gate.watch(topic));
        Ok(GatedConsumer { inner, gate, paused: HashMap::new(), ticked_at: Instant::now() })
    }

    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// For metadata and statistics. Do not receive from it.
    pub fn inner(&self) -> &StreamConsumer {
        &self.inner
    }

    /// Handles records until one fails, or until this sandbox has been released. Dropping the consumer
    /// then commits and leaves the group. If this future is cancelled, drop the consumer too.
    pub async fn run<E>(
        &mut self,
        mut handler: impl AsyncFnMut(&BorrowedMessage<'_>) -> Result<(), E>,
    ) -> Result<(), Error<E>> {
        // `recv` would make a stream for each record, and take two locks for it.
        let (mut tags, mut stream) = (Tags::default(), self.inner.stream());
        while !self.gate.has_ended() {
            if !self.paused.is_empty() && self.ticked_at.elapsed() >= TICK {
                self.ticked_at = Instant::now();
                self.paused.retain(|(topic, partition), offset| {
                    !self.gate.is_sealed(topic, *partition, *offset)
                        || self.inner.resume(&only(topic, *partition)).is_err()
                });
            }
            let received = match stream.next().now_or_never() {
                Some(received) => received,
                None => tokio::time::timeout(TICK, stream.next()).await.unwrap_or(None),
            };
            let message = match received {
                Some(Ok(message)) => message,
                Some(Err(error)) if is_final(&error) => return Err(error.into()),
                Some(Err(error)) => {
                    tracing::warn!("{error}");
                    continue;
                }
                None => continue,
            };
            let tag = tags.of(&message);
            let decision = match tag.and_then(|tag| tag.key.as_deref()) {
                key @ Some(_) => {
                    self.gate
                        .decide_patiently(message.topic(), message.partition(), message.offset(), key)
                        .await
                }
                None if self.gate.sandbox().is_none() => Decision::Process,
                None => Decision::Skip,
            };
            let outcome = match (decision, tag) {
                (Decision::Skip, _) => Ok(()),
                (Decision::Process, None) => handler(&message).await,
                (Decision::Process, Some(tag)) => handler(&message).with_context(tag.context.clone()).await,
                (Decision::Wait, _) => {
                    self.inner.pause(&only(message.topic(), message.partition()))?;
                    self.put_back(&message)?;
                    self.paused.insert((message.topic().to_owned(), message.partition()), message.offset());
                    continue;
                }
            };
            if let Err(error) = outcome {
                self.put_back(&message)?;
                return Err(Error::Handler(error));
            }
            // It fails where the partition has been taken away, and its new owner then has the record.
            let _ = self.inner.store_offset_from_message(&message);
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    fn put_back(&self, message: &BorrowedMessage<'_>) -> Result<(), KafkaError> {
        self.inner.seek(message.topic(), message.partition(), Offset::Offset(message.offset()), SEEK_TIMEOUT)
    }
}

impl<E> From<KafkaError> for Error<E> {
    fn from(error: KafkaError) -> Error<E> {
        Error::Kafka(error)
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Setup(error) => error.fmt(f),
            Error::Kafka(error) => error.fmt(f),
            Error::Handler(error) => write!(f, "the handler failed: {error}"),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for Error<E> {}
