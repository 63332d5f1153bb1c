//! The producer's calls into librdkafka.
//!
//! rdkafka's own producer looks its topic up under a client-wide lock for each record, polls for
//! 100 ms in every flush, and cannot watch requests. This one keeps topic handles, waits on
//! librdkafka's own condition, and watches `EndTxn` requests.
//!
//! A broker refuses to add partitions to a transaction while it still writes the markers of the last,
//! which takes a millisecond or two. librdkafka then waits a fixed 20 ms, unless its timer is already
//! set. So each answer sets that timer to 1 ms first. That changes when the request is repeated, and
//! nothing else: with no partition left to add, the timer does nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use outfall_core::fault::Fault;
use rdkafka::ClientConfig;
use rdkafka::bindings::{self as sys, rd_kafka_vtype_t as Field};
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::{RDKafkaRespErr, RDKafkaType};

use super::{NO_ERROR, Undelivered, serve, text};
use crate::kafka::context::Context;
use crate::kafka::error::cannot_create;

const INIT_PRODUCER_ID: i16 = 22;
const ADD_PARTITIONS_TO_TXN: i16 = 24;
const END_TXN: i16 = 26;
/// In one transaction. Past that the coordinator is in trouble, and gets librdkafka's own pauses.
const MAX_HURRIED_ANSWERS: u32 = 64;
const INTERCEPTOR: &CStr = c"outfall";

unsafe extern "C" {
    /// It is not in librdkafka's public header, so Cargo.toml pins the version. Any thread may call it.
    fn rd_kafka_txn_schedule_register_partitions(client: *mut sys::rd_kafka_t, backoff_ms: c_int);
}

pub struct RawProducer {
    client: Client<Context>,
    queue: NonNull<sys::rd_kafka_queue_t>,
    topics: Mutex<Vec<Topic>>,
    /// Declared after the client, whose threads use it until the client is dropped.
    requests: Box<RequestWatch>,
}

/// librdkafka reports each answer twice.
#[derive(Default)]
struct RequestWatch {
    /// These two are about `EndTxn`.
    is_awaited: AtomicBool,
    was_unanswered: AtomicBool,
    has_asked_for_id: AtomicBool,
    hurried_answers: AtomicU32,
}

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for RawProducer {}
// SAFETY: as above, and also at the same time.
unsafe impl Sync for RawProducer {}

/// Valid for as long as the [`RawProducer`] that made it.
#[derive(Clone, Copy)]
pub struct Topic(NonNull<sys::rd_kafka_topic_t>);

pub struct Outgoing<'a> {
    pub topic: Topic,
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Zero means now.
    pub timestamp_ms: i64,
    /// Comes back in [`Undelivered`].
    pub tag: usize,
}

pub struct CallError {
    pub code: Kafka,
    pub detail: String,
    /// librdkafka's own view. Only [`RawProducer::init_transactions`] is safe to repeat.
    pub is_retriable: bool,
}

impl RawProducer {
    pub fn new(config: &ClientConfig, context: Context) -> Result<RawProducer, Fault> {
        let native_config = config.create_native_config().map_err(cannot_create)?;
        let requests = Box::<RequestWatch>::default();
        let watch = ptr::from_ref(&*requests).cast_mut().cast();
        // SAFETY: the configuration is live, and the watch outlives the client that is made from it.
        unsafe {
            sys::rd_kafka_conf_set_events(
                native_config.ptr(),
                sys::RD_KAFKA_EVENT_DR | sys::RD_KAFKA_EVENT_ERROR | sys::RD_KAFKA_EVENT_LOG,
            );
            sys::rd_kafka_conf_interceptor_add_on_new(
                native_config.ptr(),
                INTERCEPTOR.as_ptr(),
                Some(on_new),
                watch,
            );
        }
        let client = Client::new(config, native_config, RDKafkaType::RD_KAFKA_PRODUCER, context)
            .map_err(cannot_create)?;
        // SAFETY: the client is live. `drop` gives the reference back.
        let queue = NonNull::new(unsafe { sys::rd_kafka_queue_get_main(client.native_ptr()) })
            .expect("a client has a main queue");
        Ok(RawProducer { client, queue, topics: Mutex::default(), requests })
    }

    pub fn client(&self) -> &Client<Context> {
        &self.client
    }

    /// Whether an `EndTxn` request was sent that may still be on its way.
    pub fn has_unanswered_end_txn(&self) -> bool {
        self.requests.was_unanswered.load(SeqCst)
    }

    /// Whether a request for a producer id has been answered, with yes or no.
    pub fn has_asked_for_id(&self) -> bool {
        self.requests.has_asked_for_id.load(SeqCst)
    }

    pub fn topic(&self, name: &str) -> Option<Topic> {
        let name = CString::new(name).ok()?;
        // SAFETY: the client and the name are live. `drop` gives the reference back.
        let topic = Topic(NonNull::new(unsafe {
            sys::rd_kafka_topic_new(self.client.native_ptr(), name.as_ptr(), ptr::null_mut())
        })?);
        self.topics.lock().ok()?.push(topic);
        Some(topic)
    }

    /// Queues a copy of the record.
    pub fn produce<'a>(
        &self,
        record: &Outgoing<'_>,
        headers: impl ExactSizeIterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<(), CallError> {
        type Value = sys::rd_kafka_vu_s__bindgen_ty_1;
        let field = |vtype, u| sys::rd_kafka_vu_t { vtype, u };
        let memory = |bytes: Option<&[u8]>| Value {
            mem: sys::rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 {
                ptr: bytes.map_or(ptr::null_mut(), |bytes| bytes.as_ptr().cast_mut().cast()),
                size: bytes.map_or(0, <[u8]>::len),
            },
        };
        // SAFETY: every pointer comes with its length, and librdkafka copies what it keeps. The header
        // list becomes librdkafka's on success and stays ours on failure.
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
                field(Field::RD_KAFKA_VTYPE_RKT, Value { rkt: record.topic.0.as_ptr() }),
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

    /// Whether nothing is left to deliver. A failed record counts as left until [`RawProducer::drain`] has seen it.
    pub fn flush(&self, timeout_ms: i32) -> bool {
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_flush(self.client.native_ptr(), timeout_ms) == NO_ERROR }
    }

    /// May be repeated after a timeout: however often it is called, the wait for an id has one result.
    pub fn init_transactions(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns an error that is ours, or null.
        unsafe {
            take_error(sys::rd_kafka_init_transactions(self.client.native_ptr(), milliseconds(timeout)))
        }
    }

    /// Waits for no broker.
    pub fn begin_transaction(&self) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns an error that is ours, or null.
        unsafe { take_error(sys::rd_kafka_begin_transaction(self.client.native_ptr())) }
    }

    /// After an error, no transactional call may follow, although librdkafka invites one after a timeout.
    ///
    /// A commit is three steps on librdkafka's main thread. Each leaves its result in one shared slot,
    /// with nothing to say whose it is. A step that timed out still leaves its result, and a later step
    /// takes that for its own. So a repeated call can report success before the broker has been asked.
    pub fn commit_transaction(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns an error that is ours, or null.
        unsafe {
            take_error(sys::rd_kafka_commit_transaction(self.client.native_ptr(), milliseconds(timeout)))
        }
    }

    /// As with a commit, no transactional call may follow an error.
    pub fn abort_transaction(&self, timeout: Duration) -> Result<(), CallError> {
        // SAFETY: the client is live, and the call returns an error that is ours, or null.
        unsafe {
            take_error(sys::rd_kafka_abort_transaction(self.client.native_ptr(), milliseconds(timeout)))
        }
    }

    /// Discards what has not been delivered.
    pub fn purge(&self) {
        let flags =
            sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_INFLIGHT | sys::RD_KAFKA_PURGE_F_NON_BLOCKING;
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_purge(self.client.native_ptr(), flags) };
    }

    /// Discards what is not on its way to a broker at this moment.
    pub fn purge_queued(&self) {
        let flags = sys::RD_KAFKA_PURGE_F_QUEUE | sys::RD_KAFKA_PURGE_F_NON_BLOCKING;
        // SAFETY: the client is live.
        unsafe { sys::rd_kafka_purge(self.client.native_ptr(), flags) };
    }

    /// Serves the waiting events. Returns the first record of each failed batch.
    pub fn drain(&self) -> Vec<Undelivered> {
        // SAFETY: the queue is this client's, and live.
        unsafe { serve(self.queue.as_ptr(), self.client.context()) }
    }
}

impl Drop for RawProducer {
    fn drop(&mut self) {
        self.purge();
        self.drain();
        // SAFETY: each reference is given back once, and before the client is destroyed.
        unsafe {
            for topic in self.topics.get_mut().into_iter().flatten() {
                sys::rd_kafka_topic_destroy(topic.0.as_ptr());
            }
            sys::rd_kafka_queue_destroy(self.queue.as_ptr());
        }
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

unsafe fn take_error(error: *mut sys::rd_kafka_error_t) -> Result<(), CallError> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's error is live and ours, and is read before it is destroyed.
    unsafe {
        let (code, detail) =
            (sys::rd_kafka_error_code(error).into(), text(sys::rd_kafka_error_string(error)));
        let is_retriable = sys::rd_kafka_error_is_retriable(error) != 0;
        sys::rd_kafka_error_destroy(error);
        Err(CallError { code, detail, is_retriable })
    }
}

unsafe extern "C" fn on_new(
    client: *mut sys::rd_kafka_t,
    _: *const sys::rd_kafka_conf_t,
    watch: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> RDKafkaRespErr {
    // SAFETY: librdkafka calls this with the client that it is making.
    unsafe {
        sys::rd_kafka_interceptor_add_on_request_sent(client, INTERCEPTOR.as_ptr(), Some(on_request), watch);
        sys::rd_kafka_interceptor_add_on_response_received(
            client,
            INTERCEPTOR.as_ptr(),
            Some(on_response),
            watch,
        )
    }
}

unsafe extern "C" fn on_request(
    _: *mut sys::rd_kafka_t,
    _: c_int,
    _: *const c_char,
    _: i32,
    api: i16,
    _: i16,
    _: i32,
    _: usize,
    watch: *mut c_void,
) -> RDKafkaRespErr {
    if api == END_TXN {
        // SAFETY: this is the watch that `Native::new` registered.
        let watch = unsafe { &*watch.cast::<RequestWatch>() };
        watch.was_unanswered.fetch_or(watch.is_awaited.swap(true, SeqCst), SeqCst);
    }
    NO_ERROR
}

unsafe extern "C" fn on_response(
    client: *mut sys::rd_kafka_t,
    _: c_int,
    _: *const c_char,
    _: i32,
    api: i16,
    _: i16,
    _: i32,
    _: usize,
    _: i64,
    error: RDKafkaRespErr,
    watch: *mut c_void,
) -> RDKafkaRespErr {
    // SAFETY: this is the watch that `Native::new` registered.
    let watch = unsafe { &*watch.cast::<RequestWatch>() };
    match (api, error) {
        (END_TXN, NO_ERROR) => {
            watch.is_awaited.store(false, SeqCst);
            watch.hurried_answers.store(0, SeqCst);
        }
        (ADD_PARTITIONS_TO_TXN, NO_ERROR)
            if watch.hurried_answers.fetch_add(1, SeqCst) < MAX_HURRIED_ANSWERS =>
        {
            // SAFETY: the client is live while it calls this, and has transactions if it sent that request.
            unsafe { rd_kafka_txn_schedule_register_partitions(client, 1) }
        }
        (INIT_PRODUCER_ID, NO_ERROR) => watch.has_asked_for_id.store(true, SeqCst),
        _ => {}
    }
    NO_ERROR
}
