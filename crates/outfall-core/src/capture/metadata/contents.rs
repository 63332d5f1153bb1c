//! One row's parsed metadata, and the headers that it produces.

use std::borrow::Cow;

use super::baggage;
use super::member::{BestKey, Bytes, Member, SIGNADOT_KEY, is_named};
use super::rules::Rules;
use crate::capture::headers::header;

/// A longer routing key is truncated to this, so that it cannot make its record too large for Kafka.
pub const MAX_KEY_BYTES: usize = 64 * 1024;
pub const MAX_MEMBERS: usize = 1024;

#[derive(Debug, Default)]
pub struct Metadata<'a> {
    /// A routing key from outside the baggage. It takes precedence over a key in the baggage.
    key: Option<Bytes<'a>>,
    baggage: Bytes<'a>,
    /// The members other than the routing key and the baggage.
    members: Vec<Member<'a>>,
    /// `key` comes from a replay, and not from the row.
    is_key_overridden: bool,
}

impl<'a> Metadata<'a> {
    pub(super) fn from_key(key: &'a [u8]) -> Metadata<'a> {
        Metadata { key: Some(key.into()), ..Metadata::default() }
    }

    pub(super) fn from_baggage(baggage: &'a [u8]) -> Metadata<'a> {
        Metadata { baggage: baggage.into(), ..Metadata::default() }
    }

    /// Sorts members into the routing key, the baggage and the rest. Repeated baggage members are joined. For
    /// any other repeated name, the last value wins.
    pub(super) fn from_members(members: Vec<Member<'a>>, rules: &Rules) -> Result<Metadata<'a>, String> {
        if members.len() > MAX_MEMBERS {
            return Err(format!("has more than {MAX_MEMBERS} members"));
        }
        let mut metadata = Metadata::default();
        let mut key = BestKey::default();
        for (name, value) in members {
            if let Some(rank) = rules.key_rank(name.trim_ascii()) {
                key.offer(rank, value.unwrap_or_default());
            } else if is_named(name.trim_ascii(), header::BAGGAGE) {
                let baggage = value.unwrap_or_default();
                metadata.baggage = if metadata.baggage.is_empty() {
                    baggage
                } else {
                    [&*metadata.baggage, &*baggage].join(&b',').into()
                };
            } else if let Some(earlier) =
                metadata.members.iter_mut().find(|(earlier_name, _)| *earlier_name == name)
            {
                earlier.1 = value;
            } else {
                metadata.members.push((name, value));
            }
        }
        metadata.key = key.into_key();
        Ok(metadata)
    }

    pub(super) fn into_owned(self) -> Metadata<'static> {
        let own = |bytes: Bytes<'_>| Cow::Owned(bytes.into_owned());
        Metadata {
            key: self.key.map(own),
            is_key_overridden: self.is_key_overridden,
            baggage: own(self.baggage),
            members: self.members.into_iter().map(|(name, value)| (own(name), value.map(own))).collect(),
        }
    }

    pub(super) fn routing_key(&self, rules: &Rules) -> Option<Bytes<'_>> {
        self.key.as_deref().map(Cow::Borrowed).or_else(|| baggage::routing_key(&self.baggage, rules))
    }

    /// If the row has no routing key, replaces its baggage with that of its transaction, unless that is
    /// empty.
    pub fn fall_back_on(&mut self, transaction_baggage: &'a [u8], rules: &Rules) {
        if !transaction_baggage.is_empty() && self.routing_key(rules).is_none() {
            self.baggage = transaction_baggage.into();
        }
    }

    /// Replaces the row's routing key. An empty key changes nothing.
    pub fn override_routing_key(&mut self, key: &'a [u8]) {
        if !key.is_empty() {
            self.key = Some(key.into());
            self.is_key_overridden = true;
        }
    }

    /// Calls `write` with each header: the routing key, the baggage, and then the other members.
    pub fn write_headers(&self, rules: &Rules, mut write: impl FnMut(&str, &[u8])) {
        let key = self.routing_key(rules);
        let key = key.as_deref().map(|key| &key[..key.len().min(MAX_KEY_BYTES)]);
        if let Some(key) = key {
            write(&rules.routing.header, key);
        }
        let baggage = if self.is_key_overridden {
            // Signadot's member normally stays in the baggage, but it would route the next hop by the old key.
            baggage::rewrite(&without_signadot_key(&self.baggage), key, rules)
        } else {
            baggage::rewrite(&self.baggage, key, rules)
        };
        if !baggage.is_empty() {
            write(header::BAGGAGE, &baggage);
        }
        for (name, value) in &self.members {
            let Some(value) = value else { continue };
            let Ok(name) = str::from_utf8(name) else { continue };
            // C clients truncate a header's name at a NUL, so they would mistake "id\0" for "id".
            let is_safe = !name.is_empty() && !name.contains(char::is_control);
            if is_safe && rules.allows_header(name.as_bytes()) {
                write(name, value);
            }
        }
    }
}

fn without_signadot_key(baggage: &[u8]) -> Vec<u8> {
    let is_signadot_key = |member: &[u8]| {
        let parts = member.trim_ascii().split_at_checked(SIGNADOT_KEY.len());
        parts.is_some_and(|(name, rest)| is_named(name, SIGNADOT_KEY) && rest.starts_with(b"="))
    };
    let others = baggage.split(|byte| *byte == b',').filter(|member| !is_signadot_key(member));
    Vec::from_iter(others).join(&b',')
}
