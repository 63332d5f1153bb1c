//! Reads a record's routing key and baggage from its headers, and writes baggage as a header.
//!
//! The routing key comes from the first of these places that has one:
//!
//! - the `routing-key` member of the `baggage` headers,
//! - the `routing-key` header,
//! - the `sd-routing-key` member of the `baggage` headers, which Signadot sets.
//!
//! Every version of a service must find the same key, so none of these names can be configured.

use std::borrow::Cow;
use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

/// The name of both the header and the baggage member that carry the routing key.
pub const ROUTING_KEY: &str = "routing-key";
/// The name of the W3C baggage header.
pub const BAGGAGE: &str = "baggage";
const SIGNADOT_KEY: &str = "sd-routing-key";
// The W3C standard's limits for one baggage header.
const MAX_MEMBERS: usize = 64;
const MAX_BYTES: usize = 8192;
const PERCENT_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The decoded name-value pairs of a record's baggage. The routing key is under [`ROUTING_KEY`], whichever
/// header it came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BaggageMembers<'a>(pub BTreeMap<&'a str, Cow<'a, str>>);

impl<'a> BaggageMembers<'a> {
    /// Parses a record's headers, given as names and values.
    ///
    /// Malformed members are ignored, and the last member of each name wins. Nothing is allocated for a
    /// record that has neither a routing key nor baggage.
    pub fn read(headers: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>) -> BaggageMembers<'a> {
        let mut members = BTreeMap::new();
        let mut key_header = None;
        for (name, value) in headers {
            let Some(value @ [_, ..]) = value else { continue };
            if name.eq_ignore_ascii_case(BAGGAGE.as_bytes()) {
                members.extend(value.split(|b| *b == b',').filter_map(parse_member));
            } else if name.eq_ignore_ascii_case(ROUTING_KEY.as_bytes()) {
                key_header = Some(value);
            }
        }
        let fallback_key =
            key_header.map(String::from_utf8_lossy).or_else(|| members.get(SIGNADOT_KEY).cloned());
        if let Some(key) = fallback_key {
            members.entry(ROUTING_KEY).or_insert(key);
        }
        BaggageMembers(members)
    }

    /// Returns the routing key. An empty key counts as none.
    pub fn routing_key(&self) -> Option<&str> {
        let find = |name| self.0.get(name).filter(|key| !key.is_empty());
        find(ROUTING_KEY).or_else(|| find(SIGNADOT_KEY)).map(|key| &**key)
    }

    /// Formats a W3C `baggage` header with the routing key first, and then as many other members as the
    /// standard allows. Returns `None` if there is nothing to write.
    pub fn to_header(&self) -> Option<String> {
        let encode =
            |name: &str, value: &str| format!("{name}={}", utf8_percent_encode(value, PERCENT_ENCODED));
        let mut members = Vec::from_iter(self.routing_key().map(|key| encode(ROUTING_KEY, key)));
        let mut bytes = members.first().map_or(0, |first| first.len() + 1);
        for (name, value) in &self.0 {
            let member = encode(name, value);
            let fits = members.len() < MAX_MEMBERS && bytes + member.len() <= MAX_BYTES;
            if fits && *name != ROUTING_KEY && is_token(name.as_bytes()) && !value.is_empty() {
                bytes += member.len() + 1;
                members.push(member);
            }
        }
        if members.is_empty() { None } else { Some(members.join(",")) }
    }
}

/// Parses `name=value;properties`, and ignores the properties. Returns `None` if the member is malformed or its
/// value is empty.
fn parse_member(text: &[u8]) -> Option<(&str, Cow<'_, str>)> {
    let pair = text.split(|b| *b == b';').next()?;
    let equals = pair.iter().position(|b| *b == b'=')?;
    let name = trim(&pair[..equals]);
    let value = trim(&pair[equals + 1..]);
    if !is_token(name) || value.is_empty() || !is_valid_value(value) {
        return None;
    }
    Some((str::from_utf8(name).ok()?, percent_decode(value).decode_utf8_lossy()))
}

/// Whether the value has only characters that baggage allows, and two hex digits after each `%`.
fn is_valid_value(value: &[u8]) -> bool {
    value.iter().enumerate().all(|(index, byte)| match byte {
        b'%' => {
            value.get(index + 1..index + 3).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
        }
        _ => byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\'),
    })
}

/// Whether the name is an HTTP token, as the name of a member must be.
fn is_token(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|b| b.is_ascii_alphanumeric() || b"-._!#$%&'*+^`|~".contains(b))
}

/// Removes spaces and tabs from both ends. `trim_ascii` would also remove line breaks, which are invalid
/// here.
fn trim(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = text {
        text = rest;
    }
    text
}
