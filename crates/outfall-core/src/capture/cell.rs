//! Reads one column from a row, and writes it as the bytes of a key, a value or a header.

use std::borrow::Cow;

use super::bad_row::BadRow;
use super::format::Format;
use super::typed::{Datum, Field, Notation, Schema, Types, Unfit};
use crate::event::{Column, ColumnKind, Value};
use crate::text::quoted;

/// One column of one version of a table, with the format in which it is written.
#[derive(Debug)]
pub struct Cell {
    /// The column's index in a row.
    pub index: usize,
    pub name: String,
    pub kind: ColumnKind,
    pub field: Field,
    /// The text is JSON that a record without a schema includes as it is, and not as a string.
    pub is_embedded_json: bool,
    format: Format,
    /// The column's [`Schema::preamble`]. Empty if the format has no schema.
    preamble: Vec<u8>,
}

impl Cell {
    pub fn new(index: usize, column: &Column, format: Format, types: Types) -> Cell {
        let field = Field::new(&column.details, types, format.has_schema());
        let is_bytes = column.kind == ColumnKind::Bytea && !field.is_text();
        let format = if format.passes_bytes() && is_bytes { Format::Raw } else { format };
        let preamble = if format.has_preamble() { field.schema.preamble() } else { Vec::new() };
        Cell {
            index,
            name: column.name.clone(),
            kind: column.kind,
            field,
            is_embedded_json: false,
            format,
            preamble,
        }
    }

    /// Returns the column's text in `row`, or `None` for NULL. Fails if the row lacks the value.
    pub fn text<'a>(&self, row: &[Value<'a>]) -> Result<Option<&'a [u8]>, BadRow> {
        text_of(row.get(self.index).copied().unwrap_or(Value::Unsent), &self.name)
    }

    /// Converts the result of [`Cell::text`] to a typed value, which must then be printed in `notation`.
    pub fn datum<'a>(&self, text: Option<&'a [u8]>, notation: Notation) -> Result<Datum<'a>, BadRow> {
        let Some(text) = text else { return Ok(Datum::Null) };
        if self.is_embedded_json && notation == Notation::Json {
            return Ok(Datum::Literal(text.into()));
        }
        self.field.read(text, notation).map_err(|unfit| self.bad_row(unfit))
    }

    /// Like [`Cell::datum`], for a value that a transform may move to another part of the record.
    pub fn movable_datum(&self, text: Option<&[u8]>, notation: Notation) -> Result<Datum<'static>, BadRow> {
        match text {
            Some(text) if !self.is_embedded_json => {
                self.field.read_movable(text, notation).map_err(|unfit| self.bad_row(unfit))
            }
            _ => self.datum(text, notation).map(Datum::into_owned),
        }
    }

    /// The schema that transforms see if the column is a whole key or value. In the raw format, it is text or bytes.
    pub fn schema_alone(&self) -> Cow<'_, Schema> {
        match self.kind {
            _ if !self.is_raw() => Cow::Borrowed(&self.field.schema),
            ColumnKind::Bytea => Cow::Owned(Schema::of("bytes")),
            _ => Cow::Owned(Schema::of("string")),
        }
    }

    /// The value that goes with [`Cell::schema_alone`].
    pub fn datum_alone(&self, text: Option<&[u8]>) -> Result<Datum<'static>, BadRow> {
        if text.is_none() || !self.is_raw() {
            return self.movable_datum(text, self.format.notation());
        }
        let mut bytes = Vec::new();
        self.write(text, &mut bytes)?;
        Ok(if self.kind == ColumnKind::Bytea { Datum::Bytes(bytes) } else { Datum::Text(bytes.into()) })
    }

    /// The error for a value of this column that has no typed form.
    pub fn bad_row(&self, unfit: Unfit) -> BadRow {
        match unfit {
            Unfit::Unreadable => BadRow(format!(
                "its column {} holds a value that does not fit its type, in the mode that [types] sets",
                quoted(&self.name)
            )),
            Unfit::Inexact(kind) => BadRow(format!(
                "its column {} holds a value that its schema cannot express: {kind}. The format \"json\" has no \
                 schema, and carries every such value",
                quoted(&self.name)
            )),
        }
    }

    /// Reads the column with `parse`, or returns `None` for NULL. If `parse` fails, `expected` completes the
    /// error "its column ... is not ...".
    pub fn parse<T>(
        &self,
        row: &[Value<'_>],
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, BadRow> {
        let Some(text) = self.text(row)? else { return Ok(None) };
        match str::from_utf8(text).ok().and_then(parse) {
            Some(value) => Ok(Some(value)),
            None => Err(BadRow(format!("its column {} is not {expected}", quoted(&self.name)))),
        }
    }

    /// The format in which this column is written. It is raw for bytes that the source's format passes through.
    pub fn format(&self) -> Format {
        self.format
    }

    pub fn is_raw(&self) -> bool {
        self.format == Format::Raw
    }

    /// Whether the format has any bytes for this value. Only the JSON formats have bytes for NULL.
    pub fn has_bytes(&self, text: Option<&[u8]>) -> bool {
        text.is_some() || matches!(self.format, Format::Json { .. })
    }

    /// Appends the value to `out`, as a key or a record's value.
    pub fn write(&self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        match self.format {
            Format::Raw => self.write_raw(&self.field.corrected_text(text.unwrap_or_default()), out),
            format => {
                self.datum(text, format.notation()).map(|datum| format.write(&datum, || &self.preamble, out))
            }
        }
    }

    /// Appends the value to `out`, as a header's value. Here the raw format leaves bytea as hex text.
    pub fn write_header(&self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        match self.format {
            Format::Raw => out.extend_from_slice(&self.field.corrected_text(text.unwrap_or_default())),
            Format::String => self.datum(text, Notation::Header)?.write_header(out),
            Format::Json { .. } | Format::Registered { .. } => self.write(text, out)?,
        }
        Ok(())
    }

    /// Appends the text unchanged, except that bytea is decoded from hex to its bytes.
    pub fn write_raw(&self, text: &[u8], out: &mut Vec<u8>) -> Result<(), BadRow> {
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

/// Returns the text of a value of `column`, or `None` for NULL. Fails if the value is not at hand.
pub fn text_of<'a>(value: Value<'a>, column: &str) -> Result<Option<&'a [u8]>, BadRow> {
    match value {
        Value::Text(text) => Ok(Some(text)),
        Value::Null => Ok(None),
        Value::Omitted => Err(BadRow(format!("its column {} is larger than Outfall reads", quoted(column)))),
        Value::Unsent => Err(BadRow(format!("Postgres did not send its column {}", quoted(column)))),
    }
}
