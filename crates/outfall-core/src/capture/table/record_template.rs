//! Templates for the key, the value and the headers of a table's records.
//!
//! A template is literal text with placeholders. It is built once for each version of a table, so only the
//! placeholders cost any work for each record. It produces JSON, such as `{"id":7,"note":null}`, or Avro, or the
//! text that Java prints for a Kafka Connect struct, such as `Struct{id=7}`. The last of these omits null fields.

use std::sync::OnceLock;

use super::change::{Change, Op, RowImage};
use super::envelope_field::{EnvelopeField, SourceNames, write_word};
use super::struct_columns::{Labels, StructColumns, json_label, string_label};
use crate::capture::bad_row::BadRow;
use crate::capture::derived::SchemaId;
use crate::capture::format::Format;
use crate::capture::typed::{Datum, Notation, Schema, avro};

/// In Avro, these bytes select the null and the value of an optional field that has no default.
const AVRO_NULL: u8 = 0;
const AVRO_PRESENT: u8 = 2;

#[derive(Debug)]
enum Piece {
    Text(Vec<u8>),
    /// The start of a record in a registered format.
    SchemaId,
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
    notation: Notation,
    /// The records' schema, if a registry keeps it.
    pub registered_schema: Option<Schema>,
    /// The id of that schema. Nothing can be written until it is set.
    pub schema_id: OnceLock<SchemaId>,
}

impl RecordTemplate {
    /// Builds a template, whose content `build` adds. The raw format produces JSON.
    pub fn new(
        format: Format,
        schema: impl FnOnce() -> Schema,
        build: impl FnOnce(&mut RecordTemplate),
    ) -> RecordTemplate {
        let mut template = RecordTemplate {
            pieces: Vec::new(),
            notation: if format == Format::Raw { Notation::Json } else { format.notation() },
            registered_schema: None,
            schema_id: OnceLock::new(),
        };
        if format.has_preamble() {
            template.add_text(&schema().preamble());
        } else if format.language().is_some() {
            template.pieces.push(Piece::SchemaId);
            template.registered_schema = Some(schema());
        }
        build(&mut template);
        if format.has_preamble() {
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
        if self.notation == Notation::Avro {
            return build(self);
        }
        self.pieces.push(Piece::Opening);
        build(self);
        self.add_text(b"}");
    }

    /// Adds a field's name. Its value must be added next.
    pub fn add_label(&mut self, name: &str) {
        let label = match self.notation {
            Notation::Avro => return,
            Notation::Json => json_label(name),
            Notation::Header | Notation::String => string_label(name),
        };
        match self.pieces.last_mut() {
            Some(Piece::Text(last) | Piece::Label(last)) => last.extend_from_slice(&label),
            _ => self.pieces.push(Piece::Label(label)),
        }
    }

    /// Adds a field that is always null.
    pub fn add_null_field(&mut self, name: &str) {
        if self.notation == Notation::Avro {
            self.add_text(&[AVRO_NULL]);
        } else if self.notation == Notation::Json {
            self.add_label(name);
            self.add_text(b"null");
        }
    }

    /// Adds an envelope field under `name`.
    pub fn add_field(&mut self, name: &str, field: EnvelopeField, names: &SourceNames<'_>) {
        if field.is_null_in_templates() {
            self.add_null_field(name);
        } else {
            self.add_label(name);
            self.add_field_value(field, names);
        }
    }

    /// Adds the value of an envelope field, without a label.
    pub fn add_field_value(&mut self, field: EnvelopeField, names: &SourceNames<'_>) {
        let mut text = Vec::new();
        if self.notation == Notation::Avro {
            avro::write_branch(&field.schema(), false, &mut text);
        }
        let constant = field.constant(names);
        match (&constant, self.notation) {
            (None, _) => {}
            (Some(Datum::Text(constant)), Notation::Avro) => avro::write_bytes(constant, &mut text),
            (Some(constant), Notation::Json) => constant.write_json(&mut text),
            (Some(constant), _) => constant.write_string(&mut text),
        }
        if !text.is_empty() {
            self.add_text(&text);
        }
        if constant.is_none() {
            self.pieces.push(Piece::Field(field));
        }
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
        let notation = self.notation;
        let is_json = notation == Notation::Json;
        let mut labels = Labels::default();
        for piece in &self.pieces {
            match piece {
                Piece::Text(text) => {
                    out.extend_from_slice(text);
                    // The text may have closed an empty struct.
                    labels.is_at_first_field = false;
                }
                Piece::SchemaId => {
                    let id = self.schema_id.get().ok_or_else(|| BadRow("its schema has no id yet".into()))?;
                    id.write_prefix(out);
                }
                Piece::Opening => labels.open_struct(is_json, out),
                Piece::Label(label) => labels.write(label, out),
                Piece::Field(field) => field.write(change.origin, change.op, notation, out),
                Piece::Row => {
                    if let Some(row) = change.row() {
                        columns.write(row, notation, &mut labels, out)?;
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
                    out.extend((notation == Notation::Avro).then_some(AVRO_PRESENT));
                    write_word(if change.op == Op::Delete { b"true" } else { b"false" }, notation, out);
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
        let is_json = self.notation == Notation::Json;
        if self.notation == Notation::Avro {
            out.push(if row.is_some() { AVRO_PRESENT } else { AVRO_NULL });
            return row.map_or(Ok(()), |row| columns.write(row, Notation::Avro, labels, out));
        }
        if let Some(row) = row {
            labels.write(label.as_bytes(), out);
            let mut row_labels = Labels::default();
            row_labels.open_struct(is_json, out);
            columns.write(row, self.notation, &mut row_labels, out)?;
            out.push(b'}');
        } else if is_json {
            labels.write(label.as_bytes(), out);
            out.extend_from_slice(b"null");
        }
        Ok(())
    }
}
