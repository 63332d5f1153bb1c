//! Caches the routing key and the OpenTelemetry context that a record's headers produce.
//!
//! Building a context costs about as much as receiving a record, and all records of one request have the same
//! baggage.

use std::collections::HashMap;

use opentelemetry::Context;
use rdkafka::message::BorrowedMessage;

use crate::baggage::context_of;
use crate::headers::{BAGGAGE, BaggageMembers, ROUTING_KEY};
use crate::raw_headers::raw_headers;

/// The cache is emptied once its keys exceed this size.
const MAX_KEY_BYTES: usize = 128 * 1024;

pub struct RecordBaggage {
    pub routing_key: Option<String>,
    pub context: Context,
}

#[derive(Default)]
pub struct BaggageCache {
    /// The index in `entries` for each cache key.
    indexes: HashMap<Vec<u8>, usize>,
    entries: Vec<RecordBaggage>,
    key_bytes: usize,
    /// The current record's cache key. The buffer is reused, so that a hit allocates nothing.
    cache_key: Vec<u8>,
}

impl BaggageCache {
    /// Returns `None` if the record has neither a `routing-key` nor a `baggage` header.
    pub fn get(&mut self, message: &BorrowedMessage<'_>) -> Option<&RecordBaggage> {
        self.build_cache_key(message);
        if self.cache_key.is_empty() {
            return None;
        }
        if let Some(index) = self.indexes.get(&self.cache_key) {
            return self.entries.get(*index);
        }
        if self.key_bytes > MAX_KEY_BYTES {
            self.indexes.clear();
            self.entries.clear();
            self.key_bytes = 0;
        }
        let members = BaggageMembers::read(raw_headers(message));
        let routing_key = members.routing_key().map(str::to_owned);
        self.key_bytes += self.cache_key.len();
        self.indexes.insert(self.cache_key.clone(), self.entries.len());
        self.entries.push(RecordBaggage { routing_key, context: context_of(&members) });
        self.entries.last()
    }

    /// Concatenates the values of the two headers, each after the lengths of its name and its value. The length
    /// of the name is enough to tell the two headers apart.
    fn build_cache_key(&mut self, message: &BorrowedMessage<'_>) {
        self.cache_key.clear();
        for (name, value) in raw_headers(message) {
            let is_relevant = name.eq_ignore_ascii_case(BAGGAGE.as_bytes())
                || name.eq_ignore_ascii_case(ROUTING_KEY.as_bytes());
            let value = value.unwrap_or_default();
            if is_relevant && !value.is_empty() {
                self.cache_key.push(name.len() as u8);
                self.cache_key.extend((value.len() as u32).to_le_bytes());
                self.cache_key.extend_from_slice(value);
            }
        }
    }
}
