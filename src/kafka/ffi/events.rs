//! Reads the events in a client's main queue: delivery reports, errors and log lines.

use std::ptr;

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Kafka;
use rdkafka::types::RDKafkaRespErr;

use super::convert::{Headers, NO_ERROR, copy_bytes, copy_headers, copy_string};
use crate::kafka::context::Context;

/// The record failed only because another record in its batch is invalid.
const OTHER_RECORD_INVALID: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD;

/// A copy of a record that the producer could not deliver.
pub struct Undelivered {
    pub code: Kafka,
    pub topic: String,
    /// The tag that the record was produced with.
    pub tag: usize,
    pub headers: Headers,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
}

/// Empties the queue without waiting. Passes errors and log lines to `context`, and returns one record of
/// each failed batch. Discards all other events.
///
/// # Safety
///
/// `queue` must be a live queue of a live client.
pub unsafe fn drain_queue(queue: *mut sys::rd_kafka_queue_t, context: &Context) -> Vec<Undelivered> {
    let mut failed = Vec::new();
    loop {
        // SAFETY: the caller guarantees that the queue is live.
        let event = unsafe { sys::rd_kafka_queue_poll(queue, 0) };
        if event.is_null() {
            return failed;
        }
        // SAFETY: this thread owns the event. It is read according to its type, and all that is kept of it
        // is copied before it is destroyed.
        unsafe {
            match sys::rd_kafka_event_type(event) {
                sys::RD_KAFKA_EVENT_DR => failed.extend(failed_record(event)),
                sys::RD_KAFKA_EVENT_ERROR => {
                    let code = sys::rd_kafka_event_error(event).into();
                    context.record_error(code, &copy_string(sys::rd_kafka_event_error_string(event)));
                }
                sys::RD_KAFKA_EVENT_LOG => {
                    let mut facility = ptr::null();
                    let mut line = ptr::null();
                    let mut level = 0;
                    sys::rd_kafka_event_log(event, &mut facility, &mut line, &mut level);
                    context.record_log(&copy_string(facility), &copy_string(line));
                }
                _ => {}
            }
            sys::rd_kafka_event_destroy(event);
        }
    }
}

/// Picks the record that stands for a failed batch: the first one that the broker objected to, or else the
/// batch's first. Returns `None` if the batch was delivered.
///
/// # Safety
///
/// `report` must be a live delivery report that no other thread uses.
unsafe fn failed_record(report: *mut sys::rd_kafka_event_t) -> Option<Undelivered> {
    // SAFETY: the report keeps all of its messages alive until it is destroyed.
    unsafe {
        let first = sys::rd_kafka_event_message_next(report);
        if first.is_null() || (*first).err == NO_ERROR {
            return None;
        }
        let mut message = first;
        while !message.is_null() && (*message).err == OTHER_RECORD_INVALID {
            message = sys::rd_kafka_event_message_next(report);
        }
        Some(copy_record(if message.is_null() { first } else { message }))
    }
}

/// # Safety
///
/// `message` must belong to a live delivery report that no other thread uses.
unsafe fn copy_record(message: *const sys::rd_kafka_message_t) -> Undelivered {
    // SAFETY: the message holds a reference to its topic. It owns its key and its value, and has their sizes.
    unsafe {
        Undelivered {
            code: (*message).err.into(),
            topic: copy_string(sys::rd_kafka_topic_name((*message).rkt)),
            tag: (*message)._private.addr(),
            headers: copy_headers(message),
            key: copy_bytes((*message).key, (*message).key_len),
            value: copy_bytes((*message).payload, (*message).len),
        }
    }
}
