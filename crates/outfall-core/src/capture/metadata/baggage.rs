//! W3C baggage: `name=value;property,name=value`.
//!
//! OpenTelemetry's parser is of no use here: it decodes and reorders members, where Outfall must
//! pass them on as they are, and it drops a malformed routing key, which Outfall must keep.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use super::{BestKey, Bytes, Rules};

/// What the specification asks every hop to forward. Some readers drop a longer header whole.
const MAX_MEMBERS: usize = 64;
const MAX_BYTES: usize = 8192;

/// All that is not a baggage octet, the escape itself, and `+`, which Python reads as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%').add(b'+');

struct Member<'a> {
    name: &'a [u8],
    value: &'a [u8],
    properties: Option<&'a [u8]>,
}

fn split_once(text: &[u8], separator: u8) -> (&[u8], Option<&[u8]>) {
    match memchr::memchr(separator, text) {
        Some(at) => (text[..at].trim_ascii(), Some(text[at + 1..].trim_ascii())),
        None => (text.trim_ascii(), None),
    }
}

fn members(text: &[u8]) -> impl Iterator<Item = Member<'_>> {
    text.split(|b| *b == b',').filter_map(|member| {
        let (pair, properties) = split_once(member, b';');
        let (name, value) = split_once(pair, b'=');
        Some(Member { name, value: value?, properties })
    })
}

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
            && self.properties.is_none_or(|all| all.split(|b| *b == b';').all(is_property))
    }
}

/// The routing key, percent-decoded once. It counts even if its member is malformed.
pub fn routing_key<'a>(text: &'a [u8], rules: &Rules) -> Option<Bytes<'a>> {
    let mut best = BestKey::default();
    for member in members(text) {
        if let Some(rank) = rules.key_rank(member.name) {
            best.offer(rank, percent_decode(member.value).into());
        }
    }
    best.take()
}

pub fn write_member(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    out.extend_from_slice(name);
    out.push(b'=');
    percent_encode(value, ESCAPED).for_each(|part| out.extend_from_slice(part.as_bytes()));
}

/// The outgoing header: the routing member, then the members of `text` that may pass and that fit.
pub fn rewrite(text: &[u8], key: Option<&[u8]>, rules: &Rules) -> Vec<u8> {
    let mut out = Vec::new();
    if let Some(key) = key {
        write_member(&mut out, rules.routing.baggage_member.as_bytes(), key);
    }
    let mut count = usize::from(key.is_some());
    for member in
        members(text).filter(|member| rules.lets_baggage_pass(member.name) && member.is_well_formed())
    {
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
        if count < MAX_MEMBERS && out.len() + parts.iter().map(|part| part.len()).sum::<usize>() <= MAX_BYTES
        {
            parts.iter().for_each(|part| out.extend_from_slice(part));
            count += 1;
        }
    }
    out
}
