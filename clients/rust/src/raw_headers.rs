//! Reads and removes the headers of a record, whatever bytes their names contain.
//!
//! rdkafka's `Headers` trait panics on a name that is not UTF-8, and any producer can send such a name. Catching
//! the panic would lose the header, and is impossible with `panic = "abort"`. This module therefore calls
//! librdkafka through rdkafka's public `bindings`. It is the crate's only unsafe code.

#![expect(unsafe_code, reason = "rdkafka has no safe way to read a header name that is not UTF-8")]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::{ptr, slice};

use rdkafka::bindings::{
    rd_kafka_header_get_all, rd_kafka_header_remove, rd_kafka_headers_t, rd_kafka_message_headers,
};
use rdkafka::message::{BorrowedMessage, OwnedHeaders};
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// A header's name and value.
pub type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// Iterates over the message's headers without copying them.
pub fn raw_headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = RawHeader<'a>> {
    let mut list = ptr::null_mut();
    // SAFETY: the message is live while it is borrowed. If it has no headers, the call leaves `list` null.
    unsafe { rd_kafka_message_headers(message.ptr(), &mut list) };
    // SAFETY: the message owns the list, and nothing changes it while the message is borrowed.
    unsafe { iterate(list) }
}

/// Like [`raw_headers`], for a record that is about to be sent.
pub fn raw_owned_headers(headers: &OwnedHeaders) -> impl Iterator<Item = RawHeader<'_>> {
    // SAFETY: `headers` owns the list, and nothing changes it while `headers` is borrowed.
    unsafe { iterate(list_of(headers)) }
}

/// Removes every header that has this name, in any letter case.
pub fn remove_headers(headers: &mut OwnedHeaders, name: &str) {
    let names = raw_owned_headers(headers).map(|(found, _)| found);
    let matching = names.filter(|found| found.eq_ignore_ascii_case(name.as_bytes()));
    let spellings: BTreeSet<CString> = matching.filter_map(|found| CString::new(found).ok()).collect();
    for spelling in spellings {
        // SAFETY: `headers` owns the list, and is borrowed exclusively. `spelling` is a copy that ends in NUL.
        unsafe { rd_kafka_header_remove(list_of(headers), spelling.as_ptr()) };
    }
}

/// Returns librdkafka's list. In rdkafka, a reference to `BorrowedHeaders` is the address of that list. rdkafka does
/// not promise this, so the tests of `stamp` must pass before the kit accepts another minor version.
fn list_of(headers: &OwnedHeaders) -> *mut rd_kafka_headers_t {
    ptr::from_ref(headers.as_borrowed()).cast_mut().cast()
}

/// # Safety
///
/// `list` must be null, or a list that stays live and unchanged for `'a`.
unsafe fn iterate<'a>(list: *const rd_kafka_headers_t) -> impl Iterator<Item = RawHeader<'a>> {
    (0..).map_while(move |index| {
        if list.is_null() {
            return None;
        }
        let mut name = ptr::null();
        let mut value = ptr::null();
        let mut value_len = 0;
        // SAFETY: the list owns its names and its values, so they all live for `'a`. After a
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
