//! How a record's headers carry a routing key. Every version of a service must read the same key, so
//! nothing here can be configured.

use std::borrow::Cow;
use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

/// The name of the plain header, and of the member of baggage.
pub const ROUTING_KEY: &str = "routing-key";
pub const BAGGAGE: &str = "baggage";
const SIGNADOT_KEY: &str = "sd-routing-key";
const MAX_MEMBERS: usize = 64;
const MAX_BYTES: usize = 8192;
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The members of a record's baggage, with its routing key under [`ROUTING_KEY`] wherever it came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members<'a>(pub BTreeMap<&'a str, Cow<'a, str>>);

impl<'a> Members<'a> {
    /// Each header is a name and a value. It allocates nothing for a record without a key or baggage.
    pub fn read(headers: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>)>) -> Members<'a> {
        let (mut members, mut plain) = (BTreeMap::new(), None);
        for (name, value) in headers {
            let Some(value @ [_, ..]) = value else { continue };
            if name.eq_ignore_ascii_case(BAGGAGE.as_bytes()) {
                members.extend(value.split(|b| *b == b',').filter_map(member));
            } else if name.eq_ignore_ascii_case(ROUTING_KEY.as_bytes()) {
                plain = Some(value);
            }
        }
        if let Some(key) = plain.map(String::from_utf8_lossy).or_else(|| members.get(SIGNADOT_KEY).cloned()) {
            members.entry(ROUTING_KEY).or_insert(key);
        }
        Members(members)
    }

    pub fn routing_key(&self) -> Option<&str> {
        let find = |name| self.0.get(name).filter(|key| !key.is_empty());
        find(ROUTING_KEY).or_else(|| find(SIGNADOT_KEY)).map(|key| &**key)
    }

    /// A W3C `baggage` header: the routing key, and then as many other members as the standard allows.
    pub fn to_header(&self) -> Option<String> {
        let encode = |name: &str, value: &str| format!("{name}={}", utf8_percent_encode(value, ENCODED));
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
        (!members.is_empty()).then(|| members.join(","))
    }
}

/// `None`: it is malformed or empty.
fn member(text: &[u8]) -> Option<(&str, Cow<'_, str>)> {
    let pair = text.split(|b| *b == b';').next()?;
    let at = pair.iter().position(|b| *b == b'=')?;
    let (name, value) = (trim(&pair[..at]), trim(&pair[at + 1..]));
    let is_legal = |(at, byte): (usize, &u8)| match byte {
        b'%' => value.get(at + 1..at + 3).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)),
        _ => byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\'),
    };
    let is_sound = is_token(name) && !value.is_empty() && value.iter().enumerate().all(is_legal);
    Some((str::from_utf8(name).ok().filter(|_| is_sound)?, percent_decode(value).decode_utf8_lossy()))
}

fn is_token(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|b| b.is_ascii_alphanumeric() || b"-._!#$%&'*+^`|~".contains(b))
}

fn trim(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = text {
        text = rest;
    }
    text
}
