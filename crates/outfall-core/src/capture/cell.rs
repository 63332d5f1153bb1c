//! One column of a row, as the bytes of a key, a value or a header.

use super::bad_row::BadRow;
use super::metadata::{self, Format as MetadataFormat, Metadata, Rules};
use super::typed::{Datum, Field, Schema, Types};
use crate::event::{Column, ColumnKind, Value};
use crate::text::quoted;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// What Postgres prints.
    #[default]
    Raw,
    /// The typed value as text. Outside a header, bytea is its bytes.
    String,
    /// With `passes_bytes`, bytea is its bytes and not JSON.
    Json { has_schema: bool, passes_bytes: bool },
}

impl Format {
    pub const NAMES: [(&str, Format); 6] = [
        ("raw", Format::Raw),
        ("string", Format::String),
        ("json", Format::Json { has_schema: false, passes_bytes: false }),
        ("json-with-schema", Format::Json { has_schema: true, passes_bytes: false }),
        ("bytes-or-json", Format::Json { has_schema: false, passes_bytes: true }),
        ("bytes-or-json-with-schema", Format::Json { has_schema: true, passes_bytes: true }),
    ];

    pub fn has_schema(self) -> bool {
        matches!(self, Format::Json { has_schema: true, .. })
    }

    /// Headers that are the same on every record.
    pub fn fix(self, headers: &[(String, String)]) -> Vec<(String, Vec<u8>)> {
        let fix = |(name, text): &(String, String)| {
            let mut value = Vec::new();
            self.write(&Datum::text(text), || Schema::of("string").required().preamble(), &mut value);
            (name.clone(), value)
        };
        headers.iter().map(fix).collect()
    }

    /// `preamble` is asked for only where the schema is written.
    pub fn write<P: AsRef<[u8]>>(self, datum: &Datum<'_>, preamble: impl FnOnce() -> P, out: &mut Vec<u8>) {
        match (self, datum) {
            (Format::Raw | Format::String, Datum::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Format::Raw | Format::String, _) => datum.write_string(out),
            (Format::Json { has_schema: false, .. }, _) => datum.write_json(out),
            (Format::Json { has_schema: true, .. }, _) => {
                out.extend_from_slice(preamble().as_ref());
                datum.write_json(out);
                out.push(b'}');
            }
        }
    }
}

#[derive(Debug)]
pub struct Cell {
    pub at: usize,
    pub name: String,
    pub kind: ColumnKind,
    pub field: Field,
    format: Format,
    preamble: Vec<u8>,
}

impl Cell {
    pub fn new(at: usize, column: &Column, format: Format, types: Types) -> Cell {
        let field = Field::new(&column.details, types);
        let is_bytes = column.kind == ColumnKind::Bytea && !field.is_text();
        let format = match format {
            Format::Json { passes_bytes: true, .. } if is_bytes => Format::Raw,
            format => format,
        };
        let preamble = if format.has_schema() { field.schema.preamble() } else { Vec::new() };
        Cell { at, name: column.name.clone(), kind: column.kind, field, format, preamble }
    }

    pub fn text<'a>(&self, row: &[Value<'a>]) -> Result<Option<&'a [u8]>, BadRow> {
        match row.get(self.at) {
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(Value::Null) => Ok(None),
            Some(Value::Unsent) | None => {
                Err(BadRow(format!("Postgres did not send its column {}", quoted(&self.name))))
            }
        }
    }

    pub fn datum<'a>(&self, text: Option<&'a [u8]>) -> Result<Datum<'a>, BadRow> {
        let malformed = || {
            BadRow(format!(
                "its column {} holds a value that does not fit its type, in the mode that [types] sets",
                quoted(&self.name)
            ))
        };
        text.map_or(Some(Datum::Null), |text| self.field.read(text)).ok_or_else(malformed)
    }

    pub fn is_raw(&self) -> bool {
        self.format == Format::Raw
    }

    /// Whether there are any bytes for this value. JSON has some for NULL.
    pub fn shows(&self, text: Option<&[u8]>) -> bool {
        text.is_some() || matches!(self.format, Format::Json { .. })
    }

    pub fn write(&self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        match self.format {
            Format::Raw => self.write_stored(text.unwrap_or_default(), out),
            format => self.datum(text).map(|datum| format.write(&datum, || &self.preamble, out)),
        }
    }

    pub fn write_header(&self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        match self.format {
            Format::Raw => out.extend_from_slice(text.unwrap_or_default()),
            Format::String => self.datum(text)?.write_header(out),
            Format::Json { .. } => self.write(text, out)?,
        }
        Ok(())
    }

    /// `decoded` takes the bytes of a bytea column.
    pub fn read_metadata<'a>(
        column: Option<&(Cell, MetadataFormat)>,
        row: &[Value<'a>],
        decoded: &'a mut Vec<u8>,
        rules: &Rules,
    ) -> Result<Metadata<'a>, BadRow> {
        let Some((cell, format)) = column else { return Ok(Metadata::default()) };
        let Some(mut text) = cell.text(row)? else { return Ok(Metadata::default()) };
        if cell.kind == ColumnKind::Bytea {
            cell.write_stored(text, decoded)?;
            text = decoded;
        }
        metadata::read(text, *format, cell.kind == ColumnKind::Json, rules)
            .map_err(|why| BadRow(format!("its metadata column {} {why}", quoted(&cell.name))))
    }

    /// The value as it is, or for bytea the bytes that its hex text stands for.
    pub fn write_stored(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), BadRow> {
        if self.kind != ColumnKind::Bytea {
            out.extend_from_slice(text);
            return Ok(());
        }
        let not_hex =
            || BadRow(format!("Postgres did not send its bytea column {} as hex", quoted(&self.name)));
        let digits = text.strip_prefix(b"\\x").ok_or_else(not_hex)?;
        let start = out.len();
        out.resize(start + digits.len() / 2, 0);
        hex::decode_to_slice(digits, &mut out[start..]).map_err(|_| not_hex())
    }
}
