//! The calls into librdkafka that rdkafka lacks. All of the crate's unsafe Kafka code is in this folder.

mod client;
mod compression;
mod describe;
mod producer;

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};

pub use client::{greet, listen, set_token, setting};
pub use compression::Codec;
pub use describe::{Description, describe_topics, topic_config};
pub use producer::{CallError, Outgoing, RawProducer, Topic};
use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::RDKafkaRespErr;

use super::context::Context;

const NO_ERROR: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;
/// The record failed only because another record of its batch is invalid.
const INNOCENT: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD;

pub struct Undelivered {
    pub code: Kafka,
    pub topic: String,
    pub tag: usize,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

/// Empties a client's main queue. Returns one record of each failed batch: the first that the broker
/// objected to, or else the first.
unsafe fn serve(queue: *mut sys::rd_kafka_queue_t, context: &Context) -> Vec<Undelivered> {
    let mut failed = Vec::new();
    // SAFETY: the caller's queue is live, and nothing that an event owns is used after it is destroyed.
    unsafe {
        while let Some(event) = NonNull::new(sys::rd_kafka_queue_poll(queue, 0)).map(NonNull::as_ptr) {
            match sys::rd_kafka_event_type(event) {
                sys::RD_KAFKA_EVENT_DR => {
                    let mut batch = std::iter::from_fn(|| sys::rd_kafka_event_message_next(event).as_ref());
                    if let Some(first) = batch.next().filter(|it| it.err != NO_ERROR) {
                        let culprit = std::iter::once(first).chain(batch).find(|it| it.err != INNOCENT);
                        failed.push(undelivered(culprit.unwrap_or(first)));
                    }
                }
                sys::RD_KAFKA_EVENT_ERROR => context.note(
                    sys::rd_kafka_event_error(event).into(),
                    &text(sys::rd_kafka_event_error_string(event)),
                ),
                sys::RD_KAFKA_EVENT_LOG => {
                    let (mut facility, mut line, mut level) = (ptr::null(), ptr::null(), 0);
                    sys::rd_kafka_event_log(event, &mut facility, &mut line, &mut level);
                    context.note_log(&text(facility), &text(line));
                }
                _ => {}
            }
            sys::rd_kafka_event_destroy(event);
        }
    }
    failed
}

/// A record's headers as bytes. rdkafka's own reader panics on a name that is not UTF-8.
pub fn headers(message: &rdkafka::message::BorrowedMessage<'_>) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    // SAFETY: the message is live while it is borrowed.
    unsafe { read_headers(message.ptr()) }
}

unsafe fn read_headers(message: *const sys::rd_kafka_message_t) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    let (mut list, mut headers) = (ptr::null_mut(), Vec::new());
    let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
    // SAFETY: the caller's message is live and owns the list, and each value comes with its size.
    unsafe {
        if sys::rd_kafka_message_headers(message, &mut list) == NO_ERROR {
            while sys::rd_kafka_header_get_all(list, headers.len(), &mut name, &mut value, &mut size)
                == NO_ERROR
            {
                let value =
                    (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast::<u8>(), size).to_vec());
                headers.push((CStr::from_ptr(name).to_bytes().to_vec(), value));
            }
        }
    }
    headers
}

unsafe fn undelivered(message: &sys::rd_kafka_message_t) -> Undelivered {
    // SAFETY: the caller's message is live, and holds a reference to its topic.
    let (headers, topic) = unsafe { (read_headers(message), text(sys::rd_kafka_topic_name(message.rkt))) };
    let copy = |start: *mut std::ffi::c_void, size| {
        // SAFETY: the message owns its key and its value, and each comes with its size.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast::<u8>(), size) }.to_vec())
    };
    Undelivered {
        code: message.err.into(),
        topic,
        tag: message._private.addr(),
        headers,
        key: copy(message.key, message.key_len),
        value: copy(message.payload, message.len),
    }
}

unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's string ends in NUL.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
