//! The calls that work on any kind of client: a producer, a consumer or an admin client.

use std::ffi::{CStr, CString};
use std::ptr;
use std::time::{Duration, SystemTime};

use rdkafka::admin::AdminClient;
use rdkafka::bindings as sys;
use rdkafka::client::Client;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::types::RDKafkaConfRes;
use tokio::task::block_in_place;

use super::convert::{NO_ERROR, milliseconds};
use super::events::drain_queue;
use crate::kafka::context::Context;
use crate::support::credentials::Token;

const MAX_SETTING_BYTES: usize = 4096;

/// A borrowed client of any kind. It hides rdkafka's `Client`, whose methods would block the runtime.
#[derive(Clone, Copy)]
pub struct ClientRef<'a>(pub(super) &'a Client<Context>);

/// A producer, a consumer or an admin client.
pub trait KafkaClient: Send + Sync + 'static {
    fn client_ref(&self) -> ClientRef<'_>;
}

impl KafkaClient for BaseConsumer<Context> {
    fn client_ref(&self) -> ClientRef<'_> {
        ClientRef(self.client())
    }
}

impl KafkaClient for AdminClient<Context> {
    fn client_ref(&self) -> ClientRef<'_> {
        ClientRef(self.inner())
    }
}

impl<'a> ClientRef<'a> {
    pub fn context(self) -> &'a Context {
        self.0.context()
    }

    /// Waits for any broker to answer a metadata request, and returns whether one did.
    /// The request names no topic, so it needs no permission and cannot create a topic.
    pub fn ping(self, timeout: Duration) -> bool {
        let mut metadata = ptr::null();
        let timeout_ms = milliseconds(timeout);
        // SAFETY: the borrow keeps the client alive. A successful call returns metadata, which is freed once.
        block_in_place(|| unsafe {
            let outcome =
                sys::rd_kafka_metadata(self.0.native_ptr(), 0, ptr::null_mut(), &mut metadata, timeout_ms);
            if outcome == NO_ERROR {
                sys::rd_kafka_metadata_destroy(metadata);
            }
            outcome == NO_ERROR
        })
    }

    /// Passes the client's queued errors and log lines to its context.
    ///
    /// This discards any fetched record or delivery report in the queue, so do not call it on a client that
    /// is in the middle of reading or writing.
    pub fn collect_errors(self) {
        // SAFETY: the borrow keeps the client alive, and the new reference to its queue is released once.
        unsafe {
            let queue = sys::rd_kafka_queue_get_main(self.0.native_ptr());
            drain_queue(queue, self.context());
            sys::rd_kafka_queue_destroy(queue);
        }
    }

    /// Sets the token and the extensions for future OAUTHBEARER logins. Returns whether librdkafka accepted
    /// them, which it does not if the token has expired.
    pub fn set_token(self, token: &Token, extensions: &[(String, String)]) -> bool {
        let Ok(value) = CString::new(token.text.expose()) else { return false };
        let names_and_values = extensions.iter().flat_map(|(name, value)| [name.as_str(), value.as_str()]);
        let Ok(strings) = names_and_values.map(CString::new).collect::<Result<Vec<_>, _>>() else {
            return false;
        };
        let mut pointers: Vec<_> = strings.iter().map(|string| string.as_ptr()).collect();
        let expiry = token.expires_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mut error_text = [0; 256];
        // SAFETY: the client and the strings are live, and librdkafka copies the strings. The array and the
        // buffer are passed with their sizes.
        let outcome = unsafe {
            sys::rd_kafka_oauthbearer_set_token(
                self.0.native_ptr(),
                value.as_ptr(),
                expiry.as_millis() as i64,
                c"outfall".as_ptr(),
                pointers.as_mut_ptr(),
                pointers.len(),
                error_text.as_mut_ptr(),
                error_text.len(),
            )
        };
        outcome == NO_ERROR
    }

    /// Reads a setting of the running client, after librdkafka's own adjustments.
    /// Returns `None` if the setting is unknown or empty.
    pub fn setting(self, name: &str) -> Option<String> {
        let name = CString::new(name).ok()?;
        let mut buffer = [0u8; MAX_SETTING_BYTES];
        let mut size = MAX_SETTING_BYTES - 1;
        // SAFETY: the client and the name are live, and the buffer is passed with its size.
        let outcome = unsafe {
            let config = sys::rd_kafka_conf(self.0.native_ptr());
            sys::rd_kafka_conf_get(config, name.as_ptr(), buffer.as_mut_ptr().cast(), &mut size)
        };
        let value = CStr::from_bytes_until_nul(&buffer).ok()?;
        if outcome != RDKafkaConfRes::RD_KAFKA_CONF_OK || value.is_empty() {
            return None;
        }
        Some(value.to_string_lossy().into_owned())
    }
}
