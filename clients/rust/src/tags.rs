//! Records' routing keys and contexts, by the headers that they come from. Making a context costs about as much
//! as receiving a record, and the records of one request all have the same.

use std::collections::HashMap;

use opentelemetry::Context;
use rdkafka::message::BorrowedMessage;

use crate::baggage::context_of;
use crate::headers::{BAGGAGE, Members, ROUTING_KEY};
use crate::subscription::headers;

const MAX_BYTES: usize = 128 * 1024;

pub struct Tag {
    pub key: Option<String>,
    pub context: Context,
}

#[derive(Default)]
pub struct Tags {
    places: HashMap<Vec<u8>, usize>,
    tags: Vec<Tag>,
    bytes: usize,
    /// The present record's headers that count, each behind its two lengths.
    text: Vec<u8>,
}

impl Tags {
    /// `None`: it has neither a key nor baggage.
    pub fn of(&mut self, message: &BorrowedMessage<'_>) -> Option<&Tag> {
        self.text.clear();
        for (name, value) in headers(message) {
            let counts = name.eq_ignore_ascii_case(BAGGAGE.as_bytes())
                || name.eq_ignore_ascii_case(ROUTING_KEY.as_bytes());
            if let Some(value @ [_, ..]) = value.filter(|_| counts) {
                self.text.push(name.len() as u8);
                self.text.extend((value.len() as u32).to_le_bytes());
                self.text.extend_from_slice(value);
            }
        }
        if self.text.is_empty() {
            return None;
        } else if let Some(at) = self.places.get(&self.text) {
            return self.tags.get(*at);
        } else if self.bytes > MAX_BYTES {
            (self.places, self.tags, self.bytes) = Default::default();
        }
        let members = Members::read(headers(message));
        self.bytes += self.text.len();
        self.places.insert(self.text.clone(), self.tags.len());
        self.tags.push(Tag { key: members.routing_key().map(str::to_owned), context: context_of(&members) });
        self.tags.last()
    }
}
