//! Converts between librdkafka's C values and Rust's.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr;

pub const NO_ERROR: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// A record's headers in order, each as a name and a value that may be null.
pub type Headers = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// Copies a record's headers as bytes. rdkafka's own reader panics on a name that is not UTF-8.
///
/// The borrow is exclusive because librdkafka parses the headers at the first access, and stores the result
/// in the message without a lock.
pub fn headers(message: &mut BorrowedMessage<'_>) -> Headers {
    // SAFETY: the borrow keeps the message alive, and keeps other threads away from it.
    unsafe { copy_headers(message.ptr()) }
}

/// # Safety
///
/// `message` must be a live message from librdkafka that no other thread uses.
pub unsafe fn copy_headers(message: *const sys::rd_kafka_message_t) -> Headers {
    let mut headers = Vec::new();
    let mut list = ptr::null_mut();
    let mut name = ptr::null();
    let mut value = ptr::null();
    let mut size = 0;
    // SAFETY: the message owns the list. Each name ends in NUL, and each value comes with its size.
    unsafe {
        if sys::rd_kafka_message_headers(message, &mut list) != NO_ERROR {
            return headers;
        }
        while sys::rd_kafka_header_get_all(list, headers.len(), &mut name, &mut value, &mut size) == NO_ERROR
        {
            headers.push((CStr::from_ptr(name).to_bytes().to_vec(), copy_bytes(value, size)));
        }
    }
    headers
}

/// Returns `None` for a null pointer.
///
/// # Safety
///
/// `start` must be null, or point to `size` readable bytes.
pub unsafe fn copy_bytes(start: *const c_void, size: usize) -> Option<Vec<u8>> {
    if start.is_null() {
        return None;
    }
    // SAFETY: the caller guarantees that the bytes are readable.
    Some(unsafe { std::slice::from_raw_parts(start.cast::<u8>(), size) }.to_vec())
}

/// Returns an empty string for a null pointer.
///
/// # Safety
///
/// `string` must be null, or point to a live string that ends in NUL.
pub unsafe fn copy_string(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller guarantees that the string is live and ends in NUL.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// Never returns a negative number, which librdkafka would take as "wait forever".
pub fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}
