//! Reads the headers of a consumed record, whatever bytes their names contain.
//!
//! rdkafka's `Headers` trait panics on a name that is not UTF-8, and any producer can send such a name. Catching
//! the panic would lose the header, and is impossible with `panic = "abort"`. This module therefore calls
//! librdkafka through rdkafka's public `bindings` and `BorrowedMessage::ptr`. It is the crate's only unsafe code.

#![expect(unsafe_code, reason = "rdkafka has no safe way to read a header name that is not UTF-8")]

use std::ffi::CStr;
use std::{ptr, slice};

use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// A header's name and value.
pub type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// Iterates over the message's headers without copying them.
pub fn raw_headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = RawHeader<'a>> {
    let mut list = ptr::null_mut();
    // SAFETY: the message is live while it is borrowed. If it has no headers, the call leaves `list` null.
    unsafe { rd_kafka_message_headers(message.ptr(), &mut list) };

    (0..).map_while(move |index| {
        if list.is_null() {
            return None;
        }
        let mut name = ptr::null();
        let mut value = ptr::null();
        let mut value_len = 0;
        // SAFETY: the message owns the list, its names and its values, so they all live for `'a`. After a
        // successful call, `name` ends in NUL, and `value` is null or points to `value_len` bytes.
        unsafe {
            let status = rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut value_len);
            if status != RD_KAFKA_RESP_ERR_NO_ERROR {
                return None;
            }
            let value =
                if value.is_null() { None } else { Some(slice::from_raw_parts(value.cast(), value_len)) };
            Some((CStr::from_ptr(name).to_bytes(), value))
        }
    })
}
