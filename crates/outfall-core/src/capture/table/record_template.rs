//! Templates for the key, the value and the headers of a table's records.
//!
//! A template is literal text with placeholders. It is built once for each version of a table, so only the
//! placeholders cost any work for each record. It produces either JSON, such as `{"id":7,"note":null}`, or the
//! text that Java prints for a Kafka Connect struct, such as `Struct{id=7}`. The latter omits null fields.

use super::change::{Change, Op, RowImage};
use super::envelope_field::{EnvelopeField, SourceNames};
use super::mask::{HashText, Masker};
use crate::capture::bad_row::BadRow;
use crate::capture::cell::{Cell, text_of};
use crate::capture::format::Format;
use crate::capture::typed::{Datum, Notation, Schema, write_json_text};
use crate::event::Value;
use crate::text::quoted;

/// The columns of a key or of a row, which are written as the fields of a struct.
#[derive(Debug)]
pub struct StructColumns(Vec<StructColumn>);

#[derive(Debug)]
pub struct StructColumn {
    pub cell: Cell,
    pub masker: Option<Masker>,
    /// Whether the column is withheld or masked. No message may show its value, even if a key does.
    pub is_protected: bool,
    json_label: Vec<u8>,
    /// What is written for a value that Postgres did not send. `None` if the column's schema allows no placeholder.
    unavailable: Option<Datum<'static>>,
}

impl StructColumn {
    /// `placeholder` is the text that stands for a value that Postgres did not send.
    pub fn new(cell: Cell, masker: Option<Masker>, is_protected: bool, placeholder: &[u8]) -> StructColumn {
        let unavailable = cell.field.unavailable(placeholder);
        StructColumn { json_label: json_label(&cell.name), unavailable, cell, masker, is_protected }
    }

    /// Like [`Cell::text`], but with the column's mask applied.
    pub fn text<'a>(
        &'a self,
        row: &[Value<'a>],
        buffer: &'a mut HashText,
    ) -> Result<Option<&'a [u8]>, BadRow> {
        match (&self.masker, row.get(self.cell.index)) {
            (Some(masker), Some(value)) => text_of(masker.apply(*value, buffer), &self.cell.name),
            _ => self.cell.text(row),
        }
    }
}

impl FromIterator<StructColumn> for StructColumns {
    fn from_iter<I: IntoIterator<Item = StructColumn>>(columns: I) -> StructColumns {
        StructColumns(columns.into_iter().collect())
    }
}

impl StructColumns {
    pub fn iter(&self) -> impl Iterator<Item = &StructColumn> {
        self.0.iter()
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &Cell> {
        self.0.iter().map(|column| &column.cell)
    }

    /// The name of each column, with the JSON of its placeholder.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, Option<Vec<u8>>)> {
        self.0.iter().map(|column| (&*column.cell.name, column.unavailable.as_ref().map(Datum::to_json)))
    }

    pub fn schema(&self, name: String) -> Schema {
        let fields = self.cells().map(|cell| (cell.name.clone(), cell.field.schema.clone()));
        Schema::record(Some(name), fields.collect())
    }

    /// Writes the fields, without the braces around them.
    fn write(
        &self,
        row: RowImage<'_>,
        is_json: bool,
        labels: &mut Labels,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        let notation = if is_json { Notation::Json } else { Notation::String };
        let mut buffer = [0; _];
        for column in &self.0 {
            let cell = &column.cell;
            let parsed;
            let datum = match row.values.get(cell.index) {
                Some(Value::Unsent) => column.unavailable.as_ref().ok_or_else(|| no_placeholder(cell))?,
                Some(Value::Null) if !row.is_whole => &cell.field.unlogged_value,
                _ => {
                    parsed = cell.datum(column.text(row.values, &mut buffer)?, notation)?;
                    &parsed
                }
            };
            if is_json {
                labels.write(&column.json_label, out);
                datum.write_json(out);
            } else if *datum != Datum::Null {
                labels.write(&string_label(&cell.name), out);
                datum.write_string(out);
            }
        }
        Ok(())
    }
}

fn no_placeholder(cell: &Cell) -> BadRow {
    BadRow(format!(
        "Postgres did not send its unchanged column {}, and the column's schema cannot express the placeholder. \
         The format \"json\" has no schema, and can",
        quoted(&cell.name)
    ))
}

/// The text before a field's value in JSON, such as `,"id":`.
fn json_label(name: &str) -> Vec<u8> {
    let mut label = vec![b','];
    write_json_text(name.as_bytes(), &mut label);
    label.push(b':');
    label
}

/// The text before a field's value in Java's text for a struct, such as `,id=`.
fn string_label(name: &str) -> Vec<u8> {
    [b",", name.as_bytes(), b"="].concat()
}

/// Writes the labels of fields. The first label of a struct has no comma. Which label is the first can depend on
/// the row, because Java's text omits null fields.
#[derive(Default)]
struct Labels {
    is_at_first_field: bool,
}

impl Labels {
    fn open_struct(&mut self, is_json: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(if is_json { b"{" } else { b"Struct{" });
        self.is_at_first_field = true;
    }

    fn write(&mut self, label: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(if self.is_at_first_field { &label[1..] } else { label });
        self.is_at_first_field = false;
    }
}

#[derive(Debug)]
enum Piece {
    Text(Vec<u8>),
    /// The start of a struct.
    Opening,
    /// Text that starts with a label. [`Labels`] decides whether the label keeps its comma.
    Label(Vec<u8>),
    /// The value of an envelope field that depends on the change.
    Field(EnvelopeField),
    /// The fields of [`Change::row`].
    Row,
    /// The envelope's `before` field, with its label.
    Before,
    /// The envelope's `after` field, with its label.
    After,
    /// The string `true` for a delete, and `false` for any other change.
    IsDeleted,
}

#[derive(Debug)]
pub struct RecordTemplate {
    pieces: Vec<Piece>,
    is_json: bool,
}

impl RecordTemplate {
    /// Builds a template, whose content `build` adds. If the format has a schema, the content is wrapped as
    /// `{"schema":...,"payload":...}`. Every format other than [`Format::String`] produces JSON.
    pub fn new(
        format: Format,
        schema: impl FnOnce() -> Schema,
        build: impl FnOnce(&mut RecordTemplate),
    ) -> RecordTemplate {
        let mut template = RecordTemplate { pieces: Vec::new(), is_json: format != Format::String };
        if format.has_schema() {
            template.add_text(&schema().preamble());
        }
        build(&mut template);
        if format.has_schema() {
            template.add_text(b"}");
        }
        template
    }

    pub fn add_text(&mut self, text: &[u8]) {
        match self.pieces.last_mut() {
            Some(Piece::Text(last) | Piece::Label(last)) => last.extend_from_slice(text),
            _ => self.pieces.push(Piece::Text(text.into())),
        }
    }

    /// Adds a struct, whose fields `build` adds.
    pub fn add_struct(&mut self, build: impl FnOnce(&mut RecordTemplate)) {
        self.pieces.push(Piece::Opening);
        build(self);
        self.add_text(b"}");
    }

    /// Adds a field's name. Its value must be added next.
    pub fn add_label(&mut self, name: &str) {
        let label = if self.is_json { json_label(name) } else { string_label(name) };
        match self.pieces.last_mut() {
            Some(Piece::Text(last) | Piece::Label(last)) => last.extend_from_slice(&label),
            _ => self.pieces.push(Piece::Label(label)),
        }
    }

    /// Adds a field that is always null. Only JSON shows such a field.
    pub fn add_null_field(&mut self, name: &str) {
        if self.is_json {
            self.add_label(name);
            self.add_text(b"null");
        }
    }

    /// Adds an envelope field under `name`.
    pub fn add_field(&mut self, name: &str, field: EnvelopeField, names: &SourceNames<'_>) {
        if field.is_always_null() {
            self.add_null_field(name);
        } else {
            self.add_label(name);
            self.add_field_value(field, names);
        }
    }

    /// Adds the value of an envelope field, without a label.
    pub fn add_field_value(&mut self, field: EnvelopeField, names: &SourceNames<'_>) {
        let Some(constant) = field.constant(names) else {
            self.pieces.push(Piece::Field(field));
            return;
        };
        let mut text = Vec::new();
        if self.is_json {
            constant.write_json(&mut text);
        } else {
            constant.write_string(&mut text);
        }
        self.add_text(&text);
    }

    pub fn add_row_fields(&mut self) {
        self.pieces.push(Piece::Row);
    }

    pub fn add_before_and_after(&mut self) {
        self.pieces.extend([Piece::Before, Piece::After]);
    }

    pub fn add_deleted_flag(&mut self) {
        self.pieces.push(Piece::IsDeleted);
    }

    /// Appends the template to `out`, with its placeholders filled from `change`. Of each row, only `columns`
    /// are written.
    pub fn write(
        &self,
        columns: &StructColumns,
        change: Change<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        let is_json = self.is_json;
        let mut labels = Labels::default();
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => {
                    out.extend_from_slice(text);
                    // The text may have closed an empty struct.
                    labels.is_at_first_field = false;
                }
                Piece::Opening => labels.open_struct(is_json, out),
                Piece::Label(label) => labels.write(label, out),
                Piece::Field(field) => field.write(change.origin, change.op, is_json, out),
                Piece::Row => {
                    if let Some(row) = change.row() {
                        columns.write(row, is_json, &mut labels, out)?;
                    }
                }
                Piece::Before => {
                    let label = if is_json { ",\"before\":" } else { ",before=" };
                    self.write_nested_row(label, columns, change.before, &mut labels, out)?;
                }
                Piece::After => {
                    let label = if is_json { ",\"after\":" } else { ",after=" };
                    self.write_nested_row(label, columns, change.after, &mut labels, out)?;
                }
                Piece::IsDeleted => {
                    let quoted: &[u8] = if change.op == Op::Delete { b"\"true\"" } else { b"\"false\"" };
                    out.extend_from_slice(if is_json { quoted } else { &quoted[1..quoted.len() - 1] });
                }
            }
        }
        Ok(())
    }

    /// Writes a field whose value is a whole row, or null.
    fn write_nested_row(
        &self,
        label: &str,
        columns: &StructColumns,
        row: Option<RowImage<'_>>,
        labels: &mut Labels,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        if let Some(row) = row {
            labels.write(label.as_bytes(), out);
            let mut row_labels = Labels::default();
            row_labels.open_struct(self.is_json, out);
            columns.write(row, self.is_json, &mut row_labels, out)?;
            out.push(b'}');
        } else if self.is_json {
            labels.write(label.as_bytes(), out);
            out.extend_from_slice(b"null");
        }
        Ok(())
    }
}
