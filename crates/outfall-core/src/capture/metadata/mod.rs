//! Reads a row's metadata column and turns it into headers.
//!
//! Two rules pull against each other. A row that carries a routing key must never go out without
//! it, or test traffic reaches production consumers. Yet keys and baggage come from end users, who
//! must not be able to stop a connector. So whatever could be a key is passed on, a malformed
//! baggage member is dropped, and only metadata that the application itself got wrong (broken JSON,
//! an array) is an error. Everything works on bytes, as an `SQL_ASCII` database may hold any.

mod baggage;
pub mod json;
pub mod properties;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use super::headers::{Routing, header};

/// A longer routing key is cut to this, so that it cannot make its record too large for Kafka.
const MAX_KEY_BYTES: usize = 64 * 1024;
const MAX_MEMBERS: usize = 1024;

/// Signadot's name for the key. It stays in baggage, where Signadot's own routing looks for it.
const SIGNADOT_KEY: &str = "sd-routing-key";
const KEY_SPELLINGS: [&str; 4] = ["routing-key", "routing_key", "routingkey", SIGNADOT_KEY];
const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Auto,
    Json,
    Baggage,
    Key,
    Properties,
}

pub type Bytes<'a> = Cow<'a, [u8]>;

/// A member of a JSON object or of a Properties text. A null has no value.
pub type Member<'a> = (Bytes<'a>, Option<Bytes<'a>>);

#[derive(Debug)]
pub struct Rules {
    routing: Routing,
    /// The names that a routing key goes by. Where a row has several, the earliest wins.
    key_names: Vec<String>,
    allowed_headers: Option<Vec<String>>,
    reserved_headers: Vec<String>,
}

impl Rules {
    /// `supplied` names the headers that come from columns.
    pub fn new<'a>(
        routing: &Routing,
        allowed_headers: Option<Vec<String>>,
        supplied: impl Iterator<Item = &'a str>,
    ) -> Rules {
        let key_names = [&*routing.baggage_member, &routing.header].into_iter().chain(KEY_SPELLINGS);
        let mut reserved_headers: Vec<String> = supplied.map(str::to_owned).collect();
        reserved_headers.extend(
            [header::POSITION, header::COMMIT_TIME, header::REPLAY_ID, &routing.header].map(str::to_owned),
        );
        Rules {
            routing: routing.clone(),
            key_names: key_names.map(str::to_owned).collect(),
            allowed_headers,
            reserved_headers,
        }
    }

    fn key_rank(&self, name: &[u8]) -> Option<usize> {
        self.key_names.iter().position(|known| is(name, known))
    }

    fn lets_header_pass(&self, name: &[u8]) -> bool {
        let allowed = is_among(name, &TRACE_HEADERS)
            || self.allowed_headers.as_ref().is_none_or(|names| is_among(name, names));
        allowed && !is_among(name, &self.reserved_headers)
    }

    fn lets_baggage_pass(&self, name: &[u8]) -> bool {
        let routing = &self.routing;
        let stays =
            self.key_rank(name).is_none() || (is(name, SIGNADOT_KEY) && !is(name, &routing.baggage_member));
        stays && routing.baggage_allow.as_ref().is_none_or(|names| is_among(name, names))
    }
}

fn is(name: &[u8], known: &str) -> bool {
    name.eq_ignore_ascii_case(known.as_bytes())
}

fn is_among(name: &[u8], known: &[impl AsRef<str>]) -> bool {
    known.iter().any(|known| is(name, known.as_ref()))
}

/// The best routing key so far: by rank of its name, and among equals the last.
#[derive(Default)]
struct BestKey<'a>(Option<(usize, Bytes<'a>)>);

impl<'a> BestKey<'a> {
    fn offer(&mut self, rank: usize, key: Bytes<'a>) {
        if !key.is_empty() && self.0.as_ref().is_none_or(|(best, _)| rank <= *best) {
            self.0 = Some((rank, key));
        }
    }

    fn take(self) -> Option<Bytes<'a>> {
        self.0.map(|(_, key)| key)
    }
}

#[derive(Debug, Default)]
pub struct Metadata<'a> {
    /// A key that stood outside the baggage.
    key: Option<Bytes<'a>>,
    baggage: Bytes<'a>,
    members: Vec<Member<'a>>,
    is_rerouted: bool,
}

/// The error completes the sentence "its metadata column ...".
pub fn read<'a>(
    text: &'a [u8],
    format: Format,
    is_json_column: bool,
    rules: &Rules,
) -> Result<Metadata<'a>, String> {
    let text = text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text).trim_ascii();
    if text.is_empty() || (text == b"null" && (is_json_column || format != Format::Key)) {
        return Ok(Metadata::default());
    }
    // A json column can hold the text forms only inside a string.
    if (is_json_column || matches!(format, Format::Auto | Format::Json))
        && let Some(inner) = json::string(text)
    {
        let format = if format == Format::Json { Format::Auto } else { format };
        return read_unquoted(inner.trim_ascii(), format, rules).map(Metadata::into_owned);
    }
    read_unquoted(text, if is_json_column { Format::Json } else { format }, rules)
}

fn read_unquoted<'a>(text: &'a [u8], format: Format, rules: &Rules) -> Result<Metadata<'a>, String> {
    match format {
        _ if text.is_empty() || text == b"{}" => Ok(Metadata::default()),
        Format::Json => Metadata::of_members(json::members(text)?, rules),
        Format::Properties => Metadata::of_members(properties::members(text), rules),
        Format::Baggage => Ok(Metadata { baggage: text.into(), ..Metadata::default() }),
        Format::Key => Ok(Metadata { key: Some(text.into()), ..Metadata::default() }),
        Format::Auto => match guess(text, rules) {
            // Baggage with a line break in it looks like Properties. Prefer the reading with a key.
            Format::Properties => match read_unquoted(text, Format::Properties, rules) {
                Ok(metadata) if metadata.routing_key(rules).is_some() => Ok(metadata),
                _ if baggage::routing_key(text, rules).is_some() => {
                    read_unquoted(text, Format::Baggage, rules)
                }
                untagged => untagged,
            },
            format => read_unquoted(text, format, rules),
        },
    }
}

fn guess(text: &[u8], rules: &Rules) -> Format {
    let is_multiline = memchr::memchr2(b'\n', b'\r', text).is_some();
    let first_name = memchr::memchr(b'=', text).map(|at| text[..at].trim_ascii());
    match first_name {
        _ if matches!(text[0], b'{' | b'[') => Format::Json,
        _ if is_multiline || text.starts_with(b"#") && text.contains(&b' ') && first_name.is_none() => {
            Format::Properties
        }
        None => Format::Key,
        Some(name) if is(name, header::BAGGAGE) || is_among(name, &TRACE_HEADERS) => Format::Properties,
        Some(name) if rules.key_rank(name).is_none() && is_padded_base64(text) => Format::Key,
        Some(_) => Format::Baggage,
    }
}

/// Such a key would otherwise read as one baggage member with an empty value.
fn is_padded_base64(text: &[u8]) -> bool {
    let body = text.strip_suffix(b"==").or(text.strip_suffix(b"=")).unwrap_or(text);
    text.len() >= 16
        && text.len().is_multiple_of(4)
        && body.iter().all(|b| b.is_ascii_alphanumeric() || b"+/-_".contains(b))
}

impl<'a> Metadata<'a> {
    fn of_members(all: Vec<Member<'a>>, rules: &Rules) -> Result<Metadata<'a>, String> {
        if all.len() > MAX_MEMBERS {
            return Err(format!("has more than {MAX_MEMBERS} members"));
        }
        let (mut metadata, mut key) = (Metadata::default(), BestKey::default());
        for (name, value) in all {
            if let Some(rank) = rules.key_rank(name.trim_ascii()) {
                key.offer(rank, value.unwrap_or_default());
            } else if is(name.trim_ascii(), header::BAGGAGE) {
                let more = value.unwrap_or_default();
                metadata.baggage = if metadata.baggage.is_empty() {
                    more
                } else {
                    [&*metadata.baggage, &*more].join(&b',').into()
                };
            } else if let Some(earlier) = metadata.members.iter_mut().find(|(known, _)| *known == name) {
                earlier.1 = value;
            } else {
                metadata.members.push((name, value));
            }
        }
        metadata.key = key.take();
        Ok(metadata)
    }

    fn into_owned(self) -> Metadata<'static> {
        let own = |bytes: Bytes<'_>| Cow::Owned(bytes.into_owned());
        Metadata {
            key: self.key.map(own),
            is_rerouted: self.is_rerouted,
            baggage: own(self.baggage),
            members: self.members.into_iter().map(|(name, value)| (own(name), value.map(own))).collect(),
        }
    }

    fn routing_key(&self, rules: &Rules) -> Option<Bytes<'_>> {
        self.key.as_deref().map(Cow::Borrowed).or_else(|| baggage::routing_key(&self.baggage, rules))
    }

    /// Where it has no routing key of its own, it takes the transaction's baggage in place of its own.
    pub fn fall_back_on(&mut self, context: &'a [u8], rules: &Rules) {
        if !context.is_empty() && self.routing_key(rules).is_none() {
            self.baggage = context.into();
        }
    }

    /// Puts another routing key in place of the row's own. An empty one changes nothing.
    pub fn reroute(&mut self, key: &'a [u8]) {
        if !key.is_empty() {
            (self.key, self.is_rerouted) = (Some(key.into()), true);
        }
    }

    pub fn write_headers(&self, rules: &Rules, mut write: impl FnMut(&str, &[u8])) {
        let key = self.routing_key(rules);
        let key = key.as_deref().map(|key| &key[..key.len().min(MAX_KEY_BYTES)]);
        if let Some(key) = key {
            write(&rules.routing.header, key);
        }
        // Signadot's member stays in baggage as a rule, and would send the next hop by the old key.
        let is_old_key = |member: &&[u8]| {
            member
                .trim_ascii()
                .get(..SIGNADOT_KEY.len() + 1)
                .is_some_and(|start| is(start, "sd-routing-key="))
        };
        let rerouted = self.is_rerouted.then(|| {
            self.baggage
                .split(|b| *b == b',')
                .filter(|member| !is_old_key(member))
                .collect::<Vec<_>>()
                .join(&b',')
        });
        let baggage = baggage::rewrite(rerouted.as_deref().unwrap_or(&self.baggage), key, rules);
        if !baggage.is_empty() {
            write(header::BAGGAGE, &baggage);
        }
        for (name, value) in &self.members {
            // C clients cut a header's name at a NUL, which would let "id\0" pass for "id".
            if let (Ok(text), Some(value)) = (str::from_utf8(name), value)
                && !text.is_empty()
                && !text.contains(char::is_control)
                && rules.lets_header_pass(name)
            {
                write(text, value);
            }
        }
    }
}
