//! Reads and writes W3C baggage, which has the form `name=value;property,name=value`.
//!
//! OpenTelemetry's parser cannot be used here. It decodes and reorders members, which Outfall must pass on
//! unchanged. It also drops a malformed routing key, which Outfall must keep.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use super::member::{BestKey, Bytes};
use super::rules::Rules;

/// This and [`MAX_BYTES`] are what the specification requires every hop to forward. Some readers drop a
/// longer header entirely.
const MAX_MEMBERS: usize = 64;
const MAX_BYTES: usize = 8192;

/// The bytes that are percent-encoded: those that a baggage value cannot contain, `%` itself, and `+`, which
/// Python reads as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%').add(b'+');

struct Member<'a> {
    name: &'a [u8],
    value: &'a [u8],
    properties: Option<&'a [u8]>,
}

/// Splits at the first `separator`, if there is one, and trims the parts.
fn split_once(text: &[u8], separator: u8) -> (&[u8], Option<&[u8]>) {
    match memchr::memchr(separator, text) {
        Some(index) => (text[..index].trim_ascii(), Some(text[index + 1..].trim_ascii())),
        None => (text.trim_ascii(), None),
    }
}

/// The members of `text`, including malformed ones. Only those without an `=` are skipped.
fn members(text: &[u8]) -> impl Iterator<Item = Member<'_>> {
    text.split(|b| *b == b',').filter_map(|member| {
        let (pair, properties) = split_once(member, b';');
        let (name, value) = split_once(pair, b'=');
        Some(Member { name, value: value?, properties })
    })
}

/// Whether `name` is an HTTP token, as a member's name must be.
pub fn is_token(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|b| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(b))
}

fn is_value(value: &[u8]) -> bool {
    value.iter().all(|b| b.is_ascii_graphic() && !b"\",;\\".contains(b))
}

impl Member<'_> {
    fn is_well_formed(&self) -> bool {
        let is_property = |property| {
            let (name, value) = split_once(property, b'=');
            is_token(name)
                && value.is_none_or(is_value)
                && !property.iter().any(|b| b.is_ascii_control() && *b != b'\t')
        };
        is_token(self.name)
            && is_value(self.value)
            && self.properties.is_none_or(|properties| properties.split(|b| *b == b';').all(is_property))
    }
}

/// Returns the routing key, percent-decoded once. The key counts even if its member is malformed.
pub fn routing_key<'a>(text: &'a [u8], rules: &Rules) -> Option<Bytes<'a>> {
    let mut best = BestKey::default();
    for member in members(text) {
        if let Some(rank) = rules.key_rank(member.name) {
            best.offer(rank, percent_decode(member.value).into());
        }
    }
    best.into_key()
}

pub fn write_member(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    out.extend_from_slice(name);
    out.push(b'=');
    for part in percent_encode(value, ESCAPED) {
        out.extend_from_slice(part.as_bytes());
    }
}

/// Builds the outgoing header. It has the routing key first, and then those members of `text` that are
/// allowed, well formed and within the limits.
pub fn rewrite(text: &[u8], key: Option<&[u8]>, rules: &Rules) -> Vec<u8> {
    let mut out = Vec::new();
    if let Some(key) = key {
        write_member(&mut out, rules.routing.baggage_member.as_bytes(), key);
    }
    let mut count = usize::from(key.is_some());
    for member in members(text) {
        if !rules.allows_baggage_member(member.name) || !member.is_well_formed() {
            continue;
        }
        let separator: &[u8] = if count > 0 { b"," } else { b"" };
        let before_properties: &[u8] = if member.properties.is_some() { b";" } else { b"" };
        let parts = [
            separator,
            member.name,
            b"=",
            member.value,
            before_properties,
            member.properties.unwrap_or_default(),
        ];
        let member_bytes: usize = parts.iter().map(|part| part.len()).sum();
        if count < MAX_MEMBERS && out.len() + member_bytes <= MAX_BYTES {
            for part in parts {
                out.extend_from_slice(part);
            }
            count += 1;
        }
    }
    out
}
