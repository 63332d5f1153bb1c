//! Reads a metadata column, in the format that the settings give or that its text suggests.

use super::contents::Metadata;
use super::member::{is_any_of, is_named};
use super::rules::{Rules, TRACE_HEADERS};
use super::{baggage, json, properties};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::Cell;
use crate::capture::headers::header;
use crate::event::{ColumnKind, Value};
use crate::text::quoted;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// The format of a metadata column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetadataFormat {
    /// Detect the format from each row's text.
    Auto,
    /// A JSON object.
    Json,
    /// A W3C baggage header.
    Baggage,
    /// A routing key and nothing else.
    Key,
    /// The text of a `java.util.Properties`.
    Properties,
}

/// A table's metadata column.
#[derive(Debug)]
pub struct MetadataColumn {
    pub cell: Cell,
    pub format: MetadataFormat,
}

impl MetadataColumn {
    /// Reads the column from `row`. A bytea column is decoded into `buffer`, which must be empty.
    pub fn read<'a>(
        &self,
        row: &[Value<'a>],
        buffer: &'a mut Vec<u8>,
        rules: &Rules,
    ) -> Result<Metadata<'a>, BadRow> {
        let cell = &self.cell;
        let Some(mut text) = cell.text(row)? else { return Ok(Metadata::default()) };
        if cell.kind == ColumnKind::Bytea {
            cell.write_raw(text, buffer)?;
            text = buffer;
        }
        read(text, self.format, cell.kind == ColumnKind::Json, rules)
            .map_err(|why| BadRow(format!("its metadata column {} {why}", quoted(&cell.name))))
    }
}

/// Parses the text of a metadata column. An error completes the sentence "its metadata column ...".
pub fn read<'a>(
    text: &'a [u8],
    format: MetadataFormat,
    is_json_column: bool,
    rules: &Rules,
) -> Result<Metadata<'a>, String> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii();
    if text.is_empty() || (text == b"null" && (is_json_column || format != MetadataFormat::Key)) {
        return Ok(Metadata::default());
    }
    // A json column can hold the other formats only inside a JSON string.
    if (is_json_column || matches!(format, MetadataFormat::Auto | MetadataFormat::Json))
        && let Some(inner) = json::string(text)
    {
        let format = if format == MetadataFormat::Json { MetadataFormat::Auto } else { format };
        return read_unquoted(inner.trim_ascii(), format, rules).map(Metadata::into_owned);
    }
    read_unquoted(text, if is_json_column { MetadataFormat::Json } else { format }, rules)
}

fn read_unquoted<'a>(text: &'a [u8], format: MetadataFormat, rules: &Rules) -> Result<Metadata<'a>, String> {
    match format {
        _ if text.is_empty() || text == b"{}" => Ok(Metadata::default()),
        MetadataFormat::Json => Metadata::from_members(json::members(text)?, rules),
        MetadataFormat::Properties => Metadata::from_members(properties::members(text), rules),
        MetadataFormat::Baggage => Ok(Metadata::from_baggage(text)),
        MetadataFormat::Key => Ok(Metadata::from_key(text)),
        MetadataFormat::Auto => match detect_format(text, rules) {
            // Baggage with a line break in it looks like Properties. Prefer the format that yields a key.
            MetadataFormat::Properties => match read_unquoted(text, MetadataFormat::Properties, rules) {
                Ok(metadata) if metadata.routing_key(rules).is_some() => Ok(metadata),
                _ if baggage::routing_key(text, rules).is_some() => {
                    read_unquoted(text, MetadataFormat::Baggage, rules)
                }
                without_key => without_key,
            },
            format => read_unquoted(text, format, rules),
        },
    }
}

/// Guesses the format of `text`, which must not be empty.
fn detect_format(text: &[u8], rules: &Rules) -> MetadataFormat {
    let is_multiline = memchr::memchr2(b'\n', b'\r', text).is_some();
    let first_name = memchr::memchr(b'=', text).map(|index| text[..index].trim_ascii());
    let is_comment = text.starts_with(b"#") && text.contains(&b' ') && first_name.is_none();
    match first_name {
        _ if matches!(text[0], b'{' | b'[') => MetadataFormat::Json,
        _ if is_multiline || is_comment => MetadataFormat::Properties,
        None => MetadataFormat::Key,
        Some(name) if is_named(name, header::BAGGAGE) || is_any_of(name, &TRACE_HEADERS) => {
            MetadataFormat::Properties
        }
        Some(name) if rules.key_rank(name).is_none() && is_padded_base64(text) => MetadataFormat::Key,
        Some(_) => MetadataFormat::Baggage,
    }
}

/// Whether `text` looks like base64 with padding. Without this check, such a key would be read as one baggage
/// member with an empty value.
fn is_padded_base64(text: &[u8]) -> bool {
    let body = text.strip_suffix(b"==").or(text.strip_suffix(b"=")).unwrap_or(text);
    text.len() >= 16
        && text.len().is_multiple_of(4)
        && body.iter().all(|b| b.is_ascii_alphanumeric() || b"+/-_".contains(b))
}
