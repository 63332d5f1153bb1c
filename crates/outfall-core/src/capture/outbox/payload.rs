//! Writes the value of an outbox record. This is the payload, alone or in an envelope with other columns.

use super::config::OutboxConfig;
use super::contract::Unwritten;
use super::expand::Expand;
use super::registered::RegisteredWriter;
use crate::capture::bad_row::BadRow;
use crate::capture::cell::Cell;
use crate::capture::column_path::ColumnPath;
use crate::capture::columns::ColumnResolver;
use crate::capture::derived::{NameAdjustment, Part, SchemaId};
use crate::capture::format::Format;
use crate::capture::typed::{Datum, Schema};
use crate::event::{TableName, Value};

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
        PayloadEncoder {
            format: layout.payload,
            registered: RegisteredWriter::new(layout.payload, Part::Value, layout),
            name_adjustment: layout.schemas.schema_names,
            expand: layout.expand.filter(|_| cell.field.is_text()),
            tombstone_on_empty: layout.tombstone_on_empty,
            envelope,
            version_column,
            schema_prefix: format!("{}.{}.{}", layout.prefix, table.schema, table.name),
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
        let expansion = match (self.expand, text) {
            (Some(expand), Some(text)) => {
                expand.apply(text).map_err(|why| BadRow(format!("its payload {why}")))?
            }
            _ => None,
        };
        let (expanded, inferred_type) = expansion.unzip();
        let payload_schema = || match &inferred_type {
            Some(inferred_type) => inferred_type.schema(&self.cell.name),
            None => self.cell.field.schema.clone(),
        };
        let is_whole_column = self.envelope.is_empty() && expanded.is_none();
        if is_whole_column && self.cell.format().language().is_none() {
            self.cell.write(text, out)?;
            return Ok(None);
        }

        let notation = self.format.notation();
        let mut value = match expanded {
            Some(payload) => payload,
            None => self.cell.datum(text, notation)?,
        };
        let mut schema = if self.format.has_schema() { payload_schema() } else { Schema::default() };
        if !self.envelope.is_empty() {
            let mut fields = vec![("payload".into(), value)];
            for (name, cell) in &self.envelope {
                fields.push((name.as_str().into(), cell.datum(cell.text(row)?, notation)?));
            }
            value = Datum::Struct(fields);
            if self.format.has_schema() {
                schema = self.envelope_schema(row, schema)?;
            }
        }
        if let Some(writer) = &self.registered {
            return writer.write(&schema, &value, topic, out).map(Some);
        }
        self.format.write(&value, || schema.preamble(), out);
        Ok(None)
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
