//! Typed values, and the three ways in which Kafka Connect prints them: as JSON, in a header and as a string.
//!
//! The JSON is not written with serde_json, which escapes different characters than Java's Jackson does.
//! Consumers may depend on the exact bytes.

use std::borrow::Cow;
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// The three ways in which Kafka Connect prints a value, and Avro's binary encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Json,
    Header,
    String,
    /// [`super::avro`] writes this, because it needs the value's schema.
    Avro,
}

impl Notation {
    pub(super) fn list_separator(self) -> &'static str {
        if self == Notation::String { ", " } else { "," }
    }

    /// The notation of a list that is an item of another list.
    pub(super) fn of_inner_list(self) -> Notation {
        if self == Notation::Header { Notation::Json } else { self }
    }
}

/// A value in Kafka Connect's data model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datum<'a> {
    Null,
    /// A number, a boolean or a whole array, already printed.
    Literal(Cow<'a, [u8]>),
    Text(Cow<'a, [u8]>),
    Bytes(Vec<u8>),
    /// A value of one of Kafka Connect's logical types, such as a date. JSON shows the inner value, such as
    /// `19000`. Headers and strings show the text, such as `2022-01-08`.
    Logical(Box<Datum<'a>>, Cow<'a, str>),
    List(Vec<Datum<'a>>),
    Struct(Vec<(Cow<'a, str>, Datum<'a>)>),
    /// A map whose keys are text.
    Map(Vec<(Cow<'a, str>, Datum<'a>)>),
}

impl Datum<'_> {
    pub fn number(number: impl ToString) -> Datum<'static> {
        Datum::Literal(number.to_string().into_bytes().into())
    }

    pub fn text(text: impl Into<String>) -> Datum<'static> {
        Datum::Text(text.into().into_bytes().into())
    }

    pub fn into_owned(self) -> Datum<'static> {
        let owned = |(name, value): (Cow<'_, str>, Datum<'_>)| (name.into_owned().into(), value.into_owned());
        match self {
            Datum::Null => Datum::Null,
            Datum::Literal(text) => Datum::Literal(text.into_owned().into()),
            Datum::Text(text) => Datum::Text(text.into_owned().into()),
            Datum::Bytes(bytes) => Datum::Bytes(bytes),
            Datum::Logical(inner, text) => {
                Datum::Logical(Box::new(inner.into_owned()), text.into_owned().into())
            }
            Datum::List(items) => Datum::List(items.into_iter().map(Datum::into_owned).collect()),
            Datum::Struct(fields) => Datum::Struct(fields.into_iter().map(owned).collect()),
            Datum::Map(entries) => Datum::Map(entries.into_iter().map(owned).collect()),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write_json(&mut out);
        out
    }

    /// Appends the value as Kafka Connect's `JsonConverter` writes it.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        match self {
            Datum::Null => out.extend_from_slice(b"null"),
            Datum::Literal(text) => out.extend_from_slice(text),
            Datum::Text(text) => write_json_text(text, out),
            Datum::Bytes(bytes) => {
                out.push(b'"');
                write_base64(bytes, out);
                out.push(b'"');
            }
            Datum::Logical(inner, _) => inner.write_json(out),
            Datum::List(items) => join(out, ["[", ",", "]"], items, Datum::write_json),
            Datum::Struct(fields) | Datum::Map(fields) => {
                join(out, ["{", ",", "}"], fields, |(name, value), out| {
                    write_json_text(name.as_bytes(), out);
                    out.push(b':');
                    value.write_json(out);
                })
            }
        }
    }

    /// Appends the value as Kafka Connect's `SimpleHeaderConverter` writes it.
    pub fn write_header(&self, out: &mut Vec<u8>) {
        match self {
            Datum::Text(text) => out.extend_from_slice(text),
            Datum::Bytes(bytes) => write_base64(bytes, out),
            Datum::Logical(_, text) => out.extend_from_slice(text.as_bytes()),
            Datum::List(items) => {
                join(out, ["[", ",", "]"], items, |item, out| item.write_item(Notation::Header, out))
            }
            Datum::Struct(fields) => join(out, ["{", ",", "}"], fields, |(name, value), out| {
                write_json_text(name.as_bytes(), out);
                out.push(b':');
                value.write_item(Notation::Header, out);
            }),
            _ => self.write_json(out),
        }
    }

    /// Appends the value as an item of a list.
    pub(super) fn write_item(&self, notation: Notation, out: &mut Vec<u8>) {
        match (notation, self) {
            (Notation::String, _) => self.write_string(out),
            (Notation::Header, Datum::Logical(..)) => self.write_header(out),
            _ => self.write_json(out),
        }
    }

    /// Appends the value as Kafka Connect's `StringConverter` writes it. Bytes are the exception: Java prints
    /// only the array's address, and this writes base64.
    pub fn write_string(&self, out: &mut Vec<u8>) {
        match self {
            Datum::List(items) => join(out, ["[", ", ", "]"], items, Datum::write_string),
            Datum::Struct(fields) => {
                let present = fields.iter().filter(|(_, value)| *value != Datum::Null);
                join(out, ["Struct{", ",", "}"], present, write_assignment)
            }
            Datum::Map(entries) => join(out, ["{", ", ", "}"], entries, write_assignment),
            _ => self.write_header(out),
        }
    }
}

fn write_assignment((name, value): &(Cow<'_, str>, Datum<'_>), out: &mut Vec<u8>) {
    out.extend_from_slice(name.as_bytes());
    out.push(b'=');
    value.write_string(out);
}

/// Puts `entries` into the order in which Java's `HashMap` lists them, after they were inserted in their present order.
pub fn sort_like_hash_map<T>(entries: &mut [T], key: impl Fn(&T) -> &str) {
    let buckets = (entries.len() * 4).div_ceil(3).next_power_of_two().max(16);
    entries.sort_by_cached_key(|entry| {
        let hash = key(entry)
            .encode_utf16()
            .fold(0u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        (hash ^ (hash >> 16)) as usize % buckets
    });
}

fn join<T>(
    out: &mut Vec<u8>,
    [open, separator, close]: [&str; 3],
    items: impl IntoIterator<Item = T>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.extend_from_slice(open.as_bytes());
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(separator.as_bytes());
        }
        write(item, out);
    }
    out.extend_from_slice(close.as_bytes());
}

fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    STANDARD.encode_slice(bytes, &mut out[start..]).expect("there is room for the text");
}

/// Returns the index of the first byte that a JSON string may have to escape.
fn find_special_byte(text: &[u8]) -> Option<usize> {
    const BLOCK_BYTES: usize = 16;
    let is_special = |byte: &u8| (*byte < 0x20) | (*byte == b'"') | (*byte == b'\\') | (*byte >= 0xf0);
    // This test has no branches, so the compiler checks a whole block with a few instructions.
    let is_plain =
        |block: &&[u8; BLOCK_BYTES]| !block.iter().fold(false, |found, byte| found | is_special(byte));
    let skipped = text.as_chunks().0.iter().take_while(is_plain).count() * BLOCK_BYTES;
    Some(skipped + text[skipped..].iter().position(is_special)?)
}

/// Appends `text` as a JSON string. Invalid UTF-8, which only an `SQL_ASCII` database can hold, is copied
/// unchanged.
pub fn write_json_text(mut text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    while let Some(index) = find_special_byte(text) {
        out.extend_from_slice(&text[..index]);
        text = &text[index..];
        // Jackson writes a character of four bytes as an escaped surrogate pair.
        if text[0] >= 0xf0
            && let Some((bytes, rest)) = text.split_at_checked(4)
            && let Ok(character) = str::from_utf8(bytes)
        {
            for unit in character.encode_utf16() {
                let _ = write!(out, "\\u{unit:04X}");
            }
            text = rest;
            continue;
        }
        match text[0] {
            b'"' => out.extend_from_slice(b"\\\""),
            b'\\' => out.extend_from_slice(b"\\\\"),
            0x08 => out.extend_from_slice(b"\\b"),
            b'\t' => out.extend_from_slice(b"\\t"),
            b'\n' => out.extend_from_slice(b"\\n"),
            0x0c => out.extend_from_slice(b"\\f"),
            b'\r' => out.extend_from_slice(b"\\r"),
            control @ ..0x20 => {
                let _ = write!(out, "\\u{control:04X}");
            }
            byte => out.push(byte),
        }
        text = &text[1..];
    }
    out.extend_from_slice(text);
    out.push(b'"');
}

/// Formats a finite number as Java's `Double.toString` does. `scientific` is the number in Rust's `{:e}`
/// format. Java uses plain notation from 0.001 up to ten million, and scientific notation otherwise.
pub fn java_double(scientific: &str) -> String {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    let (sign, mantissa) = mantissa.split_at(usize::from(mantissa.starts_with('-')));
    let digits = mantissa.replace('.', "");
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent @ 0..7 => {
            let padded = format!("{digits:0<width$}", width = exponent as usize + 2);
            let (whole, fraction) = padded.split_at(exponent as usize + 1);
            format!("{sign}{whole}.{fraction}")
        }
        exponent @ -3..0 => format!("{sign}0.{}{digits}", "0".repeat((-exponent - 1) as usize)),
        exponent if digits.len() == 1 => format!("{sign}{digits}.0E{exponent}"),
        exponent => format!("{sign}{mantissa}E{exponent}"),
    }
}
