//! Watches a producer's requests and responses, through librdkafka's interceptor callbacks.
//!
//! The callbacks have three jobs:
//!
//! - They notice when an `EndTxn` request is sent while an earlier one has had no response.
//! - They notice the response to `InitProducerId`.
//! - They shorten the wait between two transactions. A broker refuses to add partitions to a transaction
//!   while it is still writing the markers of the previous one, which takes a millisecond or two. librdkafka
//!   then waits a fixed 20 ms, unless its retry timer is already running. So each response to
//!   `AddPartitionsToTxn` first sets that timer to 1 ms. This changes only when the request is repeated: if
//!   no partition is left to add, the timer does nothing.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rdkafka::bindings as sys;
use rdkafka::config::NativeClientConfig;
use rdkafka::types::RDKafkaRespErr;

use super::convert::NO_ERROR;

// The API keys of these requests in Kafka's protocol.
const INIT_PRODUCER_ID: i16 = 22;
const ADD_PARTITIONS_TO_TXN: i16 = 24;
const END_TXN: i16 = 26;

/// How often one transaction may shorten the retry timer. A coordinator that still refuses after that is in
/// trouble, and gets librdkafka's normal pauses.
const MAX_FAST_RETRIES: u32 = 64;
const FAST_RETRY_MS: c_int = 1;
const INTERCEPTOR_NAME: &CStr = c"outfall";

unsafe extern "C" {
    /// Starts the retry timer, unless it is running. Any thread may call this.
    /// The function is not in librdkafka's public header, so Cargo.toml pins the library's version.
    fn rd_kafka_txn_schedule_register_partitions(client: *mut sys::rd_kafka_t, backoff_ms: c_int);
}

/// What the callbacks have seen. librdkafka reports each response twice.
#[derive(Default)]
pub struct RequestWatch {
    awaits_end_txn: AtomicBool,
    has_unanswered_end_txn: AtomicBool,
    has_producer_id_response: AtomicBool,
    fast_retries: AtomicU32,
}

impl RequestWatch {
    /// Makes the client that is created from `config` report to this watch.
    ///
    /// # Safety
    ///
    /// The watch must stay alive, at the same address, until that client has been destroyed.
    pub unsafe fn install(&self, config: &NativeClientConfig) {
        let watch = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the configuration is live and the name is static. The caller keeps the watch alive, and
        // the callbacks only take shared references to it.
        unsafe {
            sys::rd_kafka_conf_interceptor_add_on_new(
                config.ptr(),
                INTERCEPTOR_NAME.as_ptr(),
                Some(on_new_client),
                watch,
            );
        }
    }

    /// Whether an `EndTxn` request was ever sent while an earlier one had no response. The earlier request
    /// may still reach the broker.
    pub fn has_unanswered_end_txn(&self) -> bool {
        self.has_unanswered_end_txn.load(SeqCst)
    }

    /// Whether a broker has answered a request for a producer id, by granting or by denying it.
    pub fn has_producer_id_response(&self) -> bool {
        self.has_producer_id_response.load(SeqCst)
    }
}

unsafe extern "C" fn on_new_client(
    client: *mut sys::rd_kafka_t,
    _config: *const sys::rd_kafka_conf_t,
    watch: *mut c_void,
    _error_text: *mut c_char,
    _error_text_size: usize,
) -> RDKafkaRespErr {
    let name = INTERCEPTOR_NAME.as_ptr();
    // SAFETY: librdkafka calls this with the client that it is creating.
    unsafe {
        sys::rd_kafka_interceptor_add_on_request_sent(client, name, Some(on_request), watch);
        sys::rd_kafka_interceptor_add_on_response_received(client, name, Some(on_response), watch)
    }
}

unsafe extern "C" fn on_request(
    _client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker_name: *const c_char,
    _broker_id: i32,
    api_key: i16,
    _api_version: i16,
    _correlation_id: i32,
    _size: usize,
    watch: *mut c_void,
) -> RDKafkaRespErr {
    if api_key == END_TXN {
        // SAFETY: this is the pointer from `RequestWatch::install`, whose caller keeps the watch alive.
        let watch = unsafe { &*watch.cast::<RequestWatch>() };
        let was_waiting = watch.awaits_end_txn.swap(true, SeqCst);
        watch.has_unanswered_end_txn.fetch_or(was_waiting, SeqCst);
    }
    NO_ERROR
}

unsafe extern "C" fn on_response(
    client: *mut sys::rd_kafka_t,
    _socket: c_int,
    _broker_name: *const c_char,
    _broker_id: i32,
    api_key: i16,
    _api_version: i16,
    _correlation_id: i32,
    _size: usize,
    _round_trip_us: i64,
    error: RDKafkaRespErr,
    watch: *mut c_void,
) -> RDKafkaRespErr {
    // The error says that no response arrived. It is not the error code inside a response.
    if error != NO_ERROR {
        return NO_ERROR;
    }
    // SAFETY: this is the pointer from `RequestWatch::install`, whose caller keeps the watch alive.
    let watch = unsafe { &*watch.cast::<RequestWatch>() };
    match api_key {
        END_TXN => {
            watch.awaits_end_txn.store(false, SeqCst);
            watch.fast_retries.store(0, SeqCst);
        }
        ADD_PARTITIONS_TO_TXN if watch.fast_retries.fetch_add(1, SeqCst) < MAX_FAST_RETRIES => {
            // SAFETY: the client is live during its callback. It is transactional, since it sent this request.
            unsafe { rd_kafka_txn_schedule_register_partitions(client, FAST_RETRY_MS) }
        }
        INIT_PRODUCER_ID => watch.has_producer_id_response.store(true, SeqCst),
        _ => {}
    }
    NO_ERROR
}
