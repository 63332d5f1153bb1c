//! Calls that work on any kind of client.

use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::time::{Duration, SystemTime};

use rdkafka::bindings as sys;
use rdkafka::client::Client;
use rdkafka::types::RDKafkaConfRes;

use super::{NO_ERROR, serve};
use crate::kafka::context::Context;
use crate::support::credentials::aws::Token;

const MAX_SETTING_BYTES: usize = 4096;

/// Blocks until a broker has answered. It asks about no topic, so it needs no right and makes none.
pub fn greet(client: &Client<Context>, timeout: Duration) -> bool {
    let (mut metadata, timeout_ms) = (ptr::null(), timeout.as_millis() as c_int);
    // SAFETY: the client is live, and the answer, where there is one, is destroyed once.
    unsafe {
        let outcome =
            sys::rd_kafka_metadata(client.native_ptr(), 0, ptr::null_mut(), &mut metadata, timeout_ms);
        if outcome == NO_ERROR {
            sys::rd_kafka_metadata_destroy(metadata);
        }
        outcome == NO_ERROR
    }
}

/// Hands the client's complaints to its context. It discards any record or delivery report that waits.
pub fn listen(client: &Client<Context>) {
    // SAFETY: the client is live, and the reference to its queue is given back.
    unsafe {
        let queue = sys::rd_kafka_queue_get_main(client.native_ptr());
        serve(queue, client.context());
        sys::rd_kafka_queue_destroy(queue);
    }
}

/// Whether the client took it. One that has expired is refused.
pub fn set_token(client: &Client<Context>, token: &Token) -> bool {
    let Ok(value) = CString::new(token.text.expose()) else { return false };
    let expiry_ms =
        token.expires_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
    let mut complaint = [0; 256];
    // SAFETY: the client and the strings are live, librdkafka copies them, and the buffer comes with its size.
    let outcome = unsafe {
        sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            value.as_ptr(),
            expiry_ms,
            c"outfall".as_ptr(),
            ptr::null_mut(),
            0,
            complaint.as_mut_ptr(),
            complaint.len(),
        )
    };
    outcome == NO_ERROR
}

/// A setting as the running client has it, after librdkafka's own adjustments. `None`: it has no value.
pub fn setting(client: &Client<Context>, name: &str) -> Option<String> {
    let (name, mut value, mut size) =
        (CString::new(name).ok()?, [0u8; MAX_SETTING_BYTES], MAX_SETTING_BYTES - 1);
    // SAFETY: the client and the name are live, and the buffer comes with its size.
    let outcome = unsafe {
        sys::rd_kafka_conf_get(
            sys::rd_kafka_conf(client.native_ptr()),
            name.as_ptr(),
            value.as_mut_ptr().cast(),
            &mut size,
        )
    };
    let value =
        CStr::from_bytes_until_nul(&value).ok().filter(|_| outcome == RDKafkaConfRes::RD_KAFKA_CONF_OK)?;
    Some(value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}
