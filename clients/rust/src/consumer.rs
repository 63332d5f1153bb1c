//! A consumer that hands its handler only the records of its own version.
//!
//! An offset is stored for the next commit only after its record was handled or skipped. A record that
//! must wait is put back, and its partition is paused, so that nothing behind it can be stored.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fmt;
use std::time::{Duration, Instant};

use futures_util::FutureExt as _;
use opentelemetry::context::FutureExt as _;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList, bindings};

use crate::baggage;
use crate::gate::{Decision, Gate, Settings, SetupError};
use crate::headers::Members;

const TICK: Duration = Duration::from_millis(20);
const SEEK_TIMEOUT: Duration = Duration::from_secs(10);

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
        let refuse = |why: &str| Error::Setup(SetupError(why.into()));
        if config
            .get("isolation.level")
            .is_some_and(|level| !level.trim().eq_ignore_ascii_case("read_committed"))
        {
            return Err(refuse(
                "isolation.level must be read_committed, or aborted events are handled. Remove it.",
            ));
        }
        let group = config.get("group.id").map(str::to_owned).or_else(|| settings.service.clone());
        let group = group.ok_or_else(|| refuse("neither group.id nor OUTFALL_SERVICE is set. Set one."))?;
        let (done, opened) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || done.send(Gate::open(&settings, &group)).is_ok());
        let gate = opened.await.map_err(|_| refuse("the gate could not be opened"))?.map_err(Error::Setup)?;
        let mut config = config.clone();
        config.set("group.id", gate.group()).set("isolation.level", "read_committed");
        config.set("enable.auto.commit", "true").set("enable.auto.offset.store", "false");
        if gate.sandbox().is_some() {
            // Its group is pinned, so this is only for new partitions. A release waits for its commits.
            config.set("auto.offset.reset", "earliest").set("auto.commit.interval.ms", "200");
        }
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
        while !self.gate.has_ended() {
            if !self.paused.is_empty() && self.ticked_at.elapsed() >= TICK {
                self.resume();
            }
            let received = match self.inner.recv().now_or_never() {
                Some(received) => Ok(received),
                None => tokio::time::timeout(TICK, self.inner.recv()).await,
            };
            let message = match received {
                Ok(Ok(message)) => message,
                Ok(Err(error)) if is_final(&error) => return Err(error.into()),
                Ok(Err(error)) => {
                    tracing::warn!("{error}");
                    continue;
                }
                Err(_) => continue,
            };
            let (topic, partition, offset) = (message.topic(), message.partition(), message.offset());
            let members = Members::read(headers(&message));
            let decide = || self.gate.decide(topic, partition, offset, members.routing_key());
            let mut decision = decide();
            if decision == Decision::Wait {
                self.gate.settle(topic, partition, offset).await;
                decision = decide();
            }
            let outcome = match decision {
                Decision::Skip => Ok(()),
                Decision::Process if members.0.is_empty() => handler(&message).await,
                Decision::Process => handler(&message).with_context(baggage::context_of(&members)).await,
                Decision::Wait => {
                    self.inner.pause(&only(topic, partition))?;
                    self.put_back(&message)?;
                    self.paused.insert((topic.to_owned(), partition), offset);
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

    fn resume(&mut self) {
        self.ticked_at = Instant::now();
        self.paused.retain(|(topic, partition), offset| {
            !self.gate.is_sealed(topic, *partition, *offset)
                || self.inner.resume(&only(topic, *partition)).is_err()
        });
    }
}

fn only(topic: &str, partition: i32) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition(topic, partition);
    list
}

/// librdkafka gets over the others by itself.
fn is_final(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AutoOffsetReset, GroupAuthorizationFailed, TopicAuthorizationFailed};
    matches!(error, KafkaError::MessageConsumptionFatal(_))
        || matches!(
            error.rdkafka_error_code(),
            Some(AutoOffsetReset | GroupAuthorizationFailed | TopicAuthorizationFailed)
        )
}

/// rdkafka's own reader panics on a name that is not UTF-8, which any producer could send.
fn headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the message is live while it is borrowed.
    let has_list = unsafe { bindings::rd_kafka_message_headers(message.ptr(), &mut list) } == NO_ERROR;
    (0..).map_while(move |at| {
        let (mut name, mut value, mut size) = (std::ptr::null(), std::ptr::null(), 0);
        // SAFETY: the message owns the list. Each name ends in NUL, and each value comes with its size.
        unsafe {
            (has_list
                && bindings::rd_kafka_header_get_all(list, at, &mut name, &mut value, &mut size) == NO_ERROR)
                .then(|| {
                    (
                        CStr::from_ptr(name).to_bytes(),
                        (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size)),
                    )
                })
        }
    })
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
