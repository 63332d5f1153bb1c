//! A consumer that passes its handler only the records that this version owns.
//!
//! An offset is stored for the next commit only after its record was handled or skipped. If a record's owner
//! is not known yet, the consumer seeks back to the record and pauses its partition, so that no later offset
//! can be stored.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use futures_util::{FutureExt as _, StreamExt as _};
use opentelemetry::Context;
use opentelemetry::context::FutureExt as _;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message, Offset};

use crate::baggage_cache::BaggageCache;
use crate::gate::{Decision, Gate, Settings, SetupError};
use crate::raw_headers::raw_headers;
use crate::span::{ConsumerTracer, TracedRecord};
use crate::subscription::{SEEK_TIMEOUT, is_fatal, open_gate, single_partition, watch_topics};

/// How often the consumer checks its paused partitions, and whether its sandbox has ended.
const TICK: Duration = Duration::from_millis(20);

/// A Kafka consumer that handles only the records that this version owns, at least once each.
///
/// It does not drop duplicates. Use `Processor` for that.
pub struct GatedConsumer {
    inner: StreamConsumer,
    gate: Gate,
    /// The offset of the record that each paused topic and partition is waiting on.
    paused: HashMap<(String, i32), i64>,
    resume_checked_at: Instant,
}

/// The reason why a [`GatedConsumer`] did not start, or stopped. `E` is the handler's error.
#[derive(Debug)]
pub enum Error<E = std::convert::Infallible> {
    /// The config or the settings are invalid, or the route map did not confirm the sandbox.
    Setup(SetupError),
    /// Kafka returned an error that librdkafka does not recover from.
    Kafka(KafkaError),
    /// The handler failed. The next call to [`GatedConsumer::run`] delivers the same record again.
    Handler(E),
}

impl GatedConsumer {
    /// Subscribes to `topics`. Pass the baseline's `config` in every version. The environment variables of
    /// [`Settings::from_env`] select the version.
    pub async fn new(config: &ClientConfig, topics: &[&str]) -> Result<GatedConsumer, Error> {
        GatedConsumer::with_settings(config, topics, Settings::from_env()).await
    }

    /// Like [`GatedConsumer::new`], but takes the version from `settings` and not from the environment.
    pub async fn with_settings(
        config: &ClientConfig,
        topics: &[&str],
        settings: Settings,
    ) -> Result<GatedConsumer, Error> {
        let (gate, config) = open_gate(config, settings).await.map_err(Error::Setup)?;
        let inner: StreamConsumer = config.create()?;
        inner.subscribe(topics)?;
        watch_topics(&gate, topics);
        Ok(GatedConsumer { inner, gate, paused: HashMap::new(), resume_checked_at: Instant::now() })
    }

    /// The gate, which knows this version's group and sandbox.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// The underlying consumer, for metadata and statistics. Records that you receive from it bypass the
    /// gate.
    pub fn inner(&self) -> &StreamConsumer {
        &self.inner
    }

    /// Calls `handler` for each record that this version owns. The handler runs in a consumer span of the
    /// record's trace, with the record's baggage as the current baggage.
    ///
    /// Returns when the handler fails, or when this sandbox has been released. Drop the consumer to commit
    /// and leave the group. If you cancel this future, drop the consumer too, because it may hold an
    /// unhandled record.
    pub async fn run<E>(
        &mut self,
        mut handler: impl AsyncFnMut(&BorrowedMessage<'_>) -> Result<(), E>,
    ) -> Result<(), Error<E>> {
        let mut baggage_cache = BaggageCache::default();
        let tracer = ConsumerTracer::new(self.gate.group());
        // `recv` would create a stream for each record, and take two locks to do so.
        let mut stream = self.inner.stream();
        while !self.gate.has_ended() {
            if !self.paused.is_empty() && self.resume_checked_at.elapsed() >= TICK {
                self.resume_checked_at = Instant::now();
                self.paused.retain(|(topic, partition), offset| {
                    let is_resumed = self.gate.is_sealed(topic, *partition, *offset)
                        && self.inner.resume(&single_partition(topic, *partition)).is_ok();
                    !is_resumed
                });
            }
            // A record that is already buffered needs no timer.
            let received = match stream.next().now_or_never() {
                Some(received) => received,
                None => tokio::time::timeout(TICK, stream.next()).await.unwrap_or(None),
            };
            let message = match received {
                Some(Ok(message)) => message,
                Some(Err(error)) if is_fatal(&error) => return Err(error.into()),
                Some(Err(error)) => {
                    tracing::warn!("{error}");
                    continue;
                }
                None => continue,
            };
            let baggage = baggage_cache.get(&message);
            let routing_key = baggage.and_then(|baggage| baggage.routing_key.as_deref());
            let decision = match routing_key {
                Some(_) => {
                    self.gate
                        .decide_patiently(message.topic(), message.partition(), message.offset(), routing_key)
                        .await
                }
                None if self.gate.sandbox().is_none() => Decision::Process,
                None => Decision::Skip,
            };
            let outcome = match decision {
                Decision::Skip => Ok(()),
                Decision::Process => {
                    let base = baggage.map_or_else(Context::current, |baggage| baggage.context.clone());
                    let span = tracer.start(&traced_record(&message), base);
                    let outcome = async { handler(&message).await }.with_context(span.context()).await;
                    outcome.inspect_err(|_| span.fail(std::any::type_name::<E>()))
                }
                Decision::Wait => {
                    self.inner.pause(&single_partition(message.topic(), message.partition()))?;
                    self.rewind_to(&message)?;
                    self.paused.insert((message.topic().to_owned(), message.partition()), message.offset());
                    continue;
                }
            };
            if let Err(error) = outcome {
                self.rewind_to(&message)?;
                return Err(Error::Handler(error));
            }
            // This fails if the partition was revoked. Its new owner then receives the record again.
            let _ = self.inner.store_offset_from_message(&message);
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Seeks back, so that the consumer receives this record again.
    fn rewind_to(&self, message: &BorrowedMessage<'_>) -> Result<(), KafkaError> {
        self.inner.seek(message.topic(), message.partition(), Offset::Offset(message.offset()), SEEK_TIMEOUT)
    }
}

fn traced_record<'a>(message: &'a BorrowedMessage<'_>) -> TracedRecord<'a> {
    TracedRecord::new(message.topic(), message.partition(), message.offset(), raw_headers(message))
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
