//! A thin, safe wrapper around librdkafka's producer.
//!
//! rdkafka's own producer looks up the topic under a client-wide lock for each record, polls for 100 ms in
//! every flush, and cannot watch requests. This one keeps topic handles, waits on librdkafka's own condition
//! variable, and has a [`RequestWatch`].

use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::bindings::{self as sys, rd_kafka_vtype_t as Field};
use rdkafka::client::Client;
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Kafka};
use rdkafka::types::RDKafkaType;
use tokio::task::block_in_place;

use super::client::{ClientRef, KafkaClient};
use super::convert::{NO_ERROR, copy_string, milliseconds};
use super::events::{Undelivered, drain_queue};
use super::interceptor::RequestWatch;
use crate::kafka::context::Context;

static NEXT_PRODUCER_SERIAL: AtomicU64 = AtomicU64::new(0);

pub struct RawProducer {
    client: Client<Context>,
    /// No other producer in this process ever has the same number.
    serial: u64,
    main_queue: NonNull<sys::rd_kafka_queue_t>,
    /// Every topic handle that was opened. They are released only when the producer is dropped.
    topics: Mutex<Vec<Topic>>,
    /// The client's threads use this until the client is dropped, so it must be declared after the client.
    /// It is an `Arc` because moving a `Box` would invalidate their pointer.
    requests: Arc<RequestWatch>,
}

// SAFETY: only `main_queue` is not `Send` by itself, and a librdkafka queue is not tied to a thread.
unsafe impl Send for RawProducer {}
// SAFETY: only `main_queue` is not `Sync` by itself. The queue has its own lock, and hands each event to
// one caller.
unsafe impl Sync for RawProducer {}

/// A handle to a topic, for use with the [`RawProducer`] that opened it.
///
/// That producer owns the topic, so the handle may outlive it. This is safe because the pointer is used only
/// by a producer with the same serial number, which proves that the owner is alive.
#[derive(Clone, Copy)]
pub struct Topic {
    pointer: NonNull<sys::rd_kafka_topic_t>,
    producer_serial: u64,
}

// SAFETY: only the owning producer uses the pointer, and a librdkafka topic is not tied to a thread.
unsafe impl Send for Topic {}
// SAFETY: librdkafka lets several threads produce to one topic at the same time.
unsafe impl Sync for Topic {}

/// A record to produce, without its headers.
pub struct Outgoing<'a> {
    pub topic: Topic,
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Zero stands for the current time.
    pub timestamp_ms: i64,
    /// Any number. If delivery fails, it comes back in [`Undelivered::tag`].
    pub tag: usize,
}

pub struct CallError {
    pub code: Kafka,
    pub detail: String,
    /// Whether librdkafka says that the call may be repeated. Trust this only for
    /// [`RawProducer::init_transactions`].
    pub is_retriable: bool,
}

impl FromClientConfigAndContext<Context> for RawProducer {
    fn from_config_and_context(config: &ClientConfig, context: Context) -> KafkaResult<RawProducer> {
        let native_config = config.create_native_config()?;
        let requests = Arc::<RequestWatch>::default();
        let events = sys::RD_KAFKA_EVENT_DR | sys::RD_KAFKA_EVENT_ERROR | sys::RD_KAFKA_EVENT_LOG;
        // SAFETY: the configuration is live. The watch is on the heap, and is dropped after the client.
        unsafe {
            sys::rd_kafka_conf_set_events(native_config.ptr(), events);
            requests.install(&native_config);
        }
        let client = Client::new(config, native_config, RDKafkaType::RD_KAFKA_PRODUCER, context)?;
        // SAFETY: the client is live. `drop` releases this reference to its queue.
        let main_queue = unsafe { sys::rd_kafka_queue_get_main(client.native_ptr()) };
        Ok(RawProducer {
            client,
            serial: NEXT_PRODUCER_SERIAL.fetch_add(1, Relaxed),
            main_queue: NonNull::new(main_queue).expect("a client has a main queue"),
            topics: Mutex::default(),
            requests,
        })
    }
}

impl RawProducer {
    pub fn requests(&self) -> &RequestWatch {
        &self.requests
    }

    /// The error that has made this producer unusable, if there is one, with librdkafka's description.
    pub fn fatal_error(&self) -> Option<(Kafka, String)> {
        self.client.fatal_error()
    }

    /// Returns a handle without waiting for a broker, or `None` if librdkafka refuses the name.
    pub fn open_topic(&self, name: &str) -> Option<Topic> {
        let name = CString::new(name).ok()?;
        // SAFETY: the client and the name are live. `drop` releases this reference to the topic.
        let pointer =
            unsafe { sys::rd_kafka_topic_new(self.client.native_ptr(), name.as_ptr(), ptr::null_mut()) };
        let topic = Topic { pointer: NonNull::new(pointer)?, producer_serial: self.serial };
        self.topics.lock().unwrap_or_else(PoisonError::into_inner).push(topic);
        Some(topic)
    }

    /// Queues a copy of the record. It never waits: a full queue is an error.
    ///
    /// # Panics
    ///
    /// If another producer opened the record's topic.
    pub fn produce<'a>(
        &self,
        record: &Outgoing<'_>,
        headers: impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<(), CallError> {
        assert!(record.topic.producer_serial == self.serial, "the topic belongs to another producer");
        type Value = sys::rd_kafka_vu_s__bindgen_ty_1;
        let field = |vtype, u| sys::rd_kafka_vu_t { vtype, u };
        let memory = |bytes: Option<&[u8]>| Value {
            mem: sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 {
                ptr: bytes.map_or(ptr::null_mut(), |bytes| bytes.as_ptr().cast_mut().cast()),
                size: bytes.map_or(0, <[u8]>::len),
            },
        };
        // SAFETY: the topic is this producer's, so it is live. Every buffer is passed with its length, and
        // librdkafka copies what it keeps. It never dereferences the tag. It takes over the header list on
        // success, and leaves it to us on failure.
        unsafe {
            let list = sys::rd_kafka_headers_new(headers.len());
            for (name, value) in headers {
                sys::rd_kafka_header_add(
                    list,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value.map_or(ptr::null(), |value| value.as_ptr().cast()),
                    value.map_or(0, <[u8]>::len) as isize,
                );
            }
            let fields = [
                field(Field::RD_KAFKA_VTYPE_RKT, Value { rkt: record.topic.pointer.as_ptr() }),
                field(Field::RD_KAFKA_VTYPE_PARTITION, Value { i32_: record.partition }),
                field(Field::RD_KAFKA_VTYPE_MSGFLAGS, Value { i: sys::RD_KAFKA_MSG_F_COPY }),
                field(Field::RD_KAFKA_VTYPE_KEY, memory(record.key)),
                field(Field::RD_KAFKA_VTYPE_VALUE, memory(record.value)),
                field(Field::RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.timestamp_ms }),
                field(Field::RD_KAFKA_VTYPE_OPAQUE, Value { ptr: ptr::without_provenance_mut(record.tag) }),
                field(Field::RD_KAFKA_VTYPE_HEADERS, Value { headers: list }),
            ];
            take_error(sys::rd_kafka_produceva(self.client.native_ptr(), fields.as_ptr(), fields.len()))
                .inspect_err(|_| sys::rd_kafka_headers_destroy(list))
        }
    }

    /// Sends all queued records and waits for them. Returns whether none is outstanding any more.
    /// A failed record stays outstanding until [`RawProducer::drain`] has seen its report.
    pub fn flush(&self, timeout: Duration) -> bool {
        // SAFETY: the client is live.
        block_in_place(|| unsafe {
            sys::rd_kafka_flush(self.client.native_ptr(), milliseconds(timeout)) == NO_ERROR
        })
    }

    /// Gets a producer id, which fences earlier producers. This call may be repeated after a timeout, since
    /// all the calls wait for the same single result.
    pub fn init_transactions(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns null or an error that we own.
        block_in_place(|| unsafe {
            take_error(sys::rd_kafka_init_transactions(self.client.native_ptr(), milliseconds(timeout)))
        })
    }

    /// Waits for librdkafka's main thread, but not for a broker.
    pub fn begin_transaction(&self) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns null or an error that we own.
        block_in_place(|| unsafe { take_error(sys::rd_kafka_begin_transaction(self.client.native_ptr())) })
    }

    /// After an error, the caller must make no more transactional calls, even though librdkafka calls a
    /// timeout retriable.
    ///
    /// A commit is three steps on librdkafka's main thread. Each step leaves its result in one shared slot,
    /// which does not record the step. A step that timed out still leaves its result there, and a later step
    /// mistakes that for its own. So a repeated call can report success before the broker has been asked.
    pub fn commit_transaction(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns null or an error that we own.
        block_in_place(|| unsafe {
            take_error(sys::rd_kafka_commit_transaction(self.client.native_ptr(), milliseconds(timeout)))
        })
    }

    /// As with a commit, the caller must make no more transactional calls after an error.
    pub fn abort_transaction(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns null or an error that we own.
        block_in_place(|| unsafe {
            take_error(sys::rd_kafka_abort_transaction(self.client.native_ptr(), milliseconds(timeout)))
        })
    }

    /// Discards every record that has not been acknowledged, without waiting.
    pub fn purge(&self) {
        let flags =
            sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT | sys::RD_KAFKA_PURGE_F_NON_BLOCKING;
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_purge(self.client.native_ptr(), flags) };
    }

    /// Discards the records that are queued, but not those in flight to a broker. It does not wait.
    pub fn purge_queued(&self) {
        let flags = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_NON_BLOCKING;
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_purge(self.client.native_ptr(), flags) };
    }

    /// Handles the queued events without waiting. Returns one record of each failed batch.
    pub fn drain(&self) -> Vec<Undelivered> {
        // SAFETY: the producer keeps the client and its queue alive.
        unsafe { drain_queue(self.main_queue.as_ptr(), self.client.context()) }
    }
}

impl KafkaClient for RawProducer {
    fn client_ref(&self) -> ClientRef<'_> {
        ClientRef(&self.client)
    }
}

impl Drop for RawProducer {
    fn drop(&mut self) {
        self.purge();
        self.drain();
        let topics = self.topics.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: each reference is released once, and before the client is destroyed.
        unsafe {
            for topic in topics {
                sys::rd_kafka_topic_destroy(topic.pointer.as_ptr());
            }
            sys::rd_kafka_queue_destroy(self.main_queue.as_ptr());
        }
    }
}

/// Converts the result of a call, and frees the error.
///
/// # Safety
///
/// `error` must be null, or a live error that the caller owns and does not use again.
unsafe fn take_error(error: *mut sys::rd_kafka_error_t) -> Result<(), CallError> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the error is live and ours, and is copied before it is destroyed.
    unsafe {
        let code = sys::rd_kafka_error_code(error).into();
        let detail = copy_string(sys::rd_kafka_error_string(error));
        let is_retriable = sys::rd_kafka_error_is_retriable(error) != 0;
        sys::rd_kafka_error_destroy(error);
        Err(CallError { code, detail, is_retriable })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::settings::Settings;

    /// The producer has no brokers, so it connects to nothing.
    fn producer() -> RawProducer {
        ClientConfig::new().create_with_context(Context::new(&Settings::for_test("", &[]))).unwrap()
    }

    #[test]
    #[should_panic(expected = "belongs to another producer")]
    fn a_topic_that_has_outlived_its_producer_cannot_be_used() {
        let topic = producer().open_topic("events").unwrap();
        let record = Outgoing { topic, partition: 0, key: None, value: None, timestamp_ms: 0, tag: 0 };
        let _ = producer().produce(&record, std::iter::empty());
    }
}
