//! Reads the value of a table's record: what the record does to its key, and a digest of each field of its row.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use memchr::memmem;
use outfall_core::capture::{ChangeEncoder, Format, TableConfig};
use outfall_core::event::TableName;
use serde::Deserialize;
use serde_json::value::RawValue;

/// A hash of a field's value, or one of the constants below.
pub type Digest = u64;

pub const NULL: Digest = 0;
/// The placeholder for a value that Postgres did not send. It stands for the key's earlier value.
pub const UNCHANGED: Digest = 1;
/// The placeholder where the key has no earlier value, as in the insert of a key change.
pub const LOST: Digest = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effect {
    Insert,
    /// Also any record that has a row and does not say which operation made it, and any that cannot be read.
    #[default]
    Update,
    Delete,
    Truncate,
}

/// What an envelope says about where its change came from.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SourceBlock<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub db: Cow<'a, str>,
    #[serde(borrow)]
    pub schema: Cow<'a, str>,
    #[serde(borrow)]
    pub table: Cow<'a, str>,
    pub lsn: Option<u64>,
}

impl SourceBlock<'_> {
    pub fn names(&self, table: &TableName) -> bool {
        self.schema == table.schema && self.table == table.name
    }
}

#[derive(Debug, Default)]
pub struct Content<'a> {
    pub effect: Effect,
    pub source: Option<SourceBlock<'a>>,
    /// One digest for each compared field. It is empty if the record has no row that can be read.
    pub digests: Vec<Digest>,
}

#[derive(Deserialize)]
struct WithSchema<'a> {
    #[serde(borrow)]
    schema: &'a RawValue,
    #[serde(borrow)]
    payload: &'a RawValue,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    after: Option<&'a RawValue>,
    #[serde(borrow)]
    source: SourceBlock<'a>,
    #[serde(borrow)]
    op: Cow<'a, str>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct FieldName<'a>(#[serde(borrow)] Cow<'a, str>);

type Members<'a> = HashMap<FieldName<'a>, &'a RawValue, foldhash::fast::RandomState>;

pub struct ValueReader {
    format: Format,
    is_flat: bool,
    /// The name of each compared field, with the hash of its placeholder.
    fields: Vec<(String, Option<u64>)>,
    hasher: RandomState,
}

impl ValueReader {
    /// Returns a reader that compares no field.
    pub fn new(section: &TableConfig) -> ValueReader {
        ValueReader {
            format: section.value_format,
            is_flat: section.flat.is_some(),
            fields: Vec::new(),
            hasher: RandomState::new(),
        }
    }

    /// Compares the fields that `encoder` writes. `placeholders` is its [`ChangeEncoder::value_of_placeholders`], as JSON. The
    /// fields of the string format cannot be told apart, so none of them is compared.
    pub fn compare_fields_of(&mut self, encoder: &ChangeEncoder, placeholders: Option<&[u8]>) {
        if self.format == Format::String {
            return;
        }
        self.fields = encoder.row_fields().map(|(name, _)| (name.to_owned(), None)).collect();
        let digests = self.read(placeholders).digests;
        for (((_, placeholder), (_, has_placeholder)), digest) in
            self.fields.iter_mut().zip(encoder.row_fields()).zip(digests)
        {
            *placeholder = has_placeholder.then_some(digest);
        }
    }

    /// Reads a record's value. `None` is a tombstone.
    pub fn read<'a>(&self, value: Option<&'a [u8]>) -> Content<'a> {
        let Some(value) = value else { return Content { effect: Effect::Delete, ..Content::default() } };
        if value.starts_with(b"Struct{") {
            return read_struct_text(value, self.is_flat);
        }
        let Ok(text) = str::from_utf8(value) else { return Content::default() };
        self.read_json(self.without_schema(text)).unwrap_or_default()
    }

    /// The record may be older than the section's format, so its own shape counts too.
    fn without_schema<'a>(&self, text: &'a str) -> &'a str {
        if text.starts_with("{\"schema\":")
            && let Ok(WithSchema { schema, payload }) = serde_json::from_str(text)
            && (self.format.has_preamble() || schema.get().starts_with("{\"type\":\"struct\""))
        {
            return payload.get();
        }
        text
    }

    fn read_json<'a>(&self, text: &'a str) -> Option<Content<'a>> {
        if text == "null" {
            return Some(Content { effect: Effect::Delete, ..Content::default() });
        }
        if self.is_flat {
            let row: Members<'_> = serde_json::from_str(text).ok()?;
            let is_deleted = member(&row, "__deleted") == Some("\"true\"");
            let effect = if is_deleted { Effect::Delete } else { Effect::Update };
            return Some(Content { effect, source: None, digests: self.digests(&row) });
        }
        let Envelope { after, source, op } = serde_json::from_str(text).ok()?;
        let after = after.filter(|_| !self.fields.is_empty());
        let row = after.and_then(|after| serde_json::from_str(after.get()).ok());
        let digests = row.map(|row| self.digests(&row)).unwrap_or_default();
        Some(Content { effect: effect_of(op.as_bytes()), source: Some(source), digests })
    }

    fn digests(&self, row: &Members<'_>) -> Vec<Digest> {
        let digest = |(name, placeholder): &(String, Option<u64>)| match member(row, name) {
            None | Some("null") => NULL,
            Some(json) => match self.hash(json.as_bytes()) {
                hash if Some(hash) == *placeholder => UNCHANGED,
                hash => hash,
            },
        };
        self.fields.iter().map(digest).collect()
    }

    /// Hashes a JSON value. A string is hashed without its escapes, which another producer may choose differently.
    fn hash(&self, json: &[u8]) -> Digest {
        let has_escapes = json.starts_with(b"\"") && json.contains(&b'\\');
        let unescaped = has_escapes.then(|| serde_json::from_slice::<String>(json).ok()).flatten();
        let hash = match unescaped {
            Some(text) => self.hasher.hash_one(format!("\"{text}\"").as_bytes()),
            None => self.hasher.hash_one(json),
        };
        hash.max(LOST + 1)
    }
}

fn member<'a>(row: &Members<'a>, name: &str) -> Option<&'a str> {
    let row: &HashMap<FieldName<'_>, &'a RawValue, _> = row;
    row.get(&FieldName(name.into())).map(|value| value.get())
}

fn effect_of(op: &[u8]) -> Effect {
    match op {
        b"c" | b"r" => Effect::Insert,
        b"d" => Effect::Delete,
        b"t" => Effect::Truncate,
        _ => Effect::Update,
    }
}

/// Reads Java's text for a struct. A row's values can imitate any field, so only what follows the row is trusted.
fn read_struct_text(value: &[u8], is_flat: bool) -> Content<'_> {
    if is_flat {
        let is_deleted = last_field(value, "__deleted") == Some("true");
        return Content {
            effect: if is_deleted { Effect::Delete } else { Effect::Update },
            ..Content::default()
        };
    }
    let Some(start) = memmem::rfind(value, b"source=Struct{") else { return Content::default() };
    let tail = &value[start..];
    let text = |name| Cow::from(last_field(tail, name).unwrap_or_default());
    let source = SourceBlock {
        name: text("name"),
        db: text("db"),
        schema: text("schema"),
        table: text("table"),
        lsn: text("lsn").parse().ok(),
    };
    Content { effect: effect_of(text("op").as_bytes()), source: Some(source), digests: Vec::new() }
}

/// Returns the value of the last field that has this name and is not the first of its struct.
fn last_field<'a>(text: &'a [u8], name: &str) -> Option<&'a str> {
    let label = format!(",{name}=");
    let rest = &text[memmem::rfind(text, label.as_bytes())? + label.len()..];
    str::from_utf8(&rest[..memchr::memchr2(b',', b'}', rest)?]).ok()
}
