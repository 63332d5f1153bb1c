//! Writes the value of an outbox record. This is the payload, alone or in an envelope with other columns.

use super::config::OutboxConfig;
use super::expand::{Expand, InferredType};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::cell::Cell;
use crate::capture::column_path::ColumnPath;
use crate::capture::columns::ColumnResolver;
use crate::capture::derived::{NameAdjustment, Part, RegisteredWriter, SchemaId};
use crate::capture::format::Format;
use crate::capture::side_topic::MESSAGE_VALUE_NAME;
use crate::capture::typed::{Datum, Schema};
use crate::event::{ColumnKind, TableName, Value};

type Expansion<'a> = (Datum<'a>, InferredType<'a>);

#[derive(Debug)]
pub struct PayloadEncoder {
    /// The payload column.
    pub cell: Cell,
    format: Format,
    /// Set if a registry keeps the value's schema.
    pub registered: Option<RegisteredWriter>,
    expand: Option<Expand>,
    tombstone_on_empty: bool,
    /// The name and column of each field beside the payload. If this is empty, there is no envelope.
    envelope: Vec<(String, Cell)>,
    /// The column that holds the version of the envelope's schema.
    version_column: Option<Cell>,
    /// The envelope's schema is named `<schema_prefix>.<value of name_column>.Value`.
    schema_prefix: String,
    name_column: Option<Cell>,
    name_adjustment: NameAdjustment,
}

impl PayloadEncoder {
    pub fn new(outbox: &OutboxConfig, table: &TableName, columns: &mut ColumnResolver<'_>) -> PayloadEncoder {
        let layout = &outbox.layout;
        let cell = columns.require_path("payload", &outbox.payload, layout.payload);
        // A misspelt member must not turn every event into a tombstone.
        columns.paths.require_member(&cell);
        let json = Format::Json { has_schema: layout.payload.has_schema(), passes_bytes: false };
        let envelope = columns.named("envelope", &layout.envelope, json);
        let version_column = layout
            .envelope_version
            .as_ref()
            .map(|name| columns.require("envelope_version", name, Format::Raw));
        let name_column = layout.envelope_name.as_ref().or(outbox.topic.columns().first());
        let typed_members = outbox.messages.typed_members;
        let is_object = cell.kind == ColumnKind::Json && layout.payload != Format::Raw;
        let schema_prefix = match typed_members {
            Some(_) => MESSAGE_VALUE_NAME.to_owned(),
            None => format!("{}.{}.{}", layout.prefix, table.schema, table.name),
        };
        PayloadEncoder {
            format: layout.payload,
            registered: RegisteredWriter::new(
                layout.payload,
                Part::Value,
                layout.schemas,
                layout.types.is_lossy,
            ),
            name_adjustment: layout.schemas.schema_names,
            expand: typed_members.filter(|_| is_object).or(layout.expand).filter(|_| cell.field.is_text()),
            tombstone_on_empty: layout.tombstone_on_empty,
            envelope,
            version_column,
            schema_prefix,
            name_column: name_column.and_then(|name| columns.find_path(&ColumnPath::new(name), Format::Raw)),
            cell,
        }
    }

    /// Whether a record with this payload has a value. If not, the record is a tombstone.
    pub fn has_bytes(&self, text: Option<&[u8]>) -> bool {
        if self.tombstone_on_empty && self.is_blank(text) {
            return false;
        }
        self.cell.has_bytes(text) || !self.envelope.is_empty()
    }

    /// Whether the payload is NULL, or is text that Java's `trim` would leave empty.
    fn is_blank(&self, text: Option<&[u8]>) -> bool {
        text.is_none_or(|text| self.cell.field.is_text() && text.iter().all(|byte| *byte <= b' '))
    }

    /// Appends the record's value to `out`. `text` is the value of the payload column. Returns the id of the value's
    /// schema, if a registry keeps it.
    pub fn write(
        &self,
        row: &[Value<'_>],
        text: Option<&[u8]>,
        topic: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Option<SchemaId>, Unwritten> {
        let expansion = self.expand(text)?;
        if self.envelope.is_empty() && expansion.is_none() && self.cell.format().language().is_none() {
            self.cell.write(text, out)?;
            return Ok(None);
        }
        let notation = self.format.notation();
        let read = |cell: &Cell, text| cell.datum(text, notation);
        let (schema, value) = self.assemble(row, (text, expansion), self.format.has_schema(), read)?;
        if let Some(writer) = &self.registered {
            return writer.write(&schema, &value, topic, out).map(Some);
        }
        self.format.write(&value, || schema.preamble(), out);
        Ok(None)
    }

    /// Returns the record's value as transforms see it. A tombstone has the default schema, which stands for none.
    pub fn typed<'a>(&'a self, row: &[Value<'a>]) -> Result<(Schema, Datum<'a>), BadRow> {
        let text = self.cell.text(row)?;
        if self.tombstone_on_empty && self.is_blank(text) {
            return Ok((Schema::default(), Datum::Null));
        }
        let expansion = self.expand(text)?;
        if self.envelope.is_empty() && expansion.is_none() {
            return Ok((self.cell.schema_alone().into_owned(), self.cell.datum_alone(text)?));
        }
        self.assemble(row, (text, expansion), true, |cell, text| {
            cell.movable_datum(text, self.format.notation())
        })
    }

    fn expand<'a>(&self, text: Option<&'a [u8]>) -> Result<Option<Expansion<'a>>, BadRow> {
        match (self.expand, text) {
            (Some(expand), Some(text)) => {
                expand.apply(text).map_err(|why| BadRow(format!("its payload {why}")))
            }
            _ => Ok(None),
        }
    }

    /// Returns the typed payload, in its envelope if there is one. The schema is built only if `needs_schema` is set.
    fn assemble<'a>(
        &'a self,
        row: &[Value<'a>],
        (text, expansion): (Option<&'a [u8]>, Option<Expansion<'a>>),
        needs_schema: bool,
        read: impl Fn(&Cell, Option<&'a [u8]>) -> Result<Datum<'a>, BadRow>,
    ) -> Result<(Schema, Datum<'a>), BadRow> {
        let schema = match &expansion {
            _ if !needs_schema => Schema::default(),
            Some((_, inferred_type)) => inferred_type.schema(Some(&self.cell.name)),
            None => self.cell.field.schema.clone(),
        };
        let payload = expansion.map_or_else(|| read(&self.cell, text), |(payload, _)| Ok(payload))?;
        if self.envelope.is_empty() {
            return Ok((schema, payload));
        }
        let mut fields = vec![("payload".into(), payload)];
        for (name, cell) in &self.envelope {
            fields.push((name.as_str().into(), read(cell, cell.text(row)?)?));
        }
        Ok((if needs_schema { self.envelope_schema(row, schema)? } else { schema }, Datum::Struct(fields)))
    }

    fn envelope_schema(&self, row: &[Value<'_>], payload: Schema) -> Result<Schema, BadRow> {
        let version = match &self.version_column {
            Some(cell) => {
                cell.parse(row, "a whole number, which `envelope_version` needs", |text| text.parse().ok())?
            }
            None => None,
        };
        let name_part = match &self.name_column {
            Some(cell) => cell.text(row)?.unwrap_or_default(),
            None => &[],
        };
        let name = format!("{}.{}.Value", self.schema_prefix, String::from_utf8_lossy(name_part));
        let others = self.envelope.iter().map(|(name, cell)| (name.clone(), cell.field.schema.clone()));
        let fields = [("payload".to_owned(), payload)].into_iter().chain(others).collect();
        Ok(Schema {
            version,
            ..Schema::record(Some(self.name_adjustment.schema_name(&name)), fields).required()
        })
    }
}
