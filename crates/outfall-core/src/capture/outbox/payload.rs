//! An outbox row's value: its payload, expanded or not, and alone or in an envelope with other columns.

use super::config::OutboxConfig;
use super::expand::Expand;
use crate::capture::bad_row::BadRow;
use crate::capture::cell::{Cell, Format};
use crate::capture::columns::Columns;
use crate::capture::typed::{Datum, Schema};
use crate::event::{TableName, Value};
use crate::text::quoted;

#[derive(Debug)]
pub struct Payload {
    pub cell: Cell,
    format: Format,
    expand: Option<Expand>,
    has_tombstones: bool,
    envelope: Vec<(String, Cell)>,
    version: Option<Cell>,
    /// The envelope's schema is named by these two.
    name: String,
    route: Option<Cell>,
}

impl Payload {
    pub fn new(outbox: &OutboxConfig, table: &TableName, columns: &mut Columns<'_>) -> Payload {
        let layout = &outbox.layout;
        let cell = columns.require("payload", &outbox.payload, layout.payload);
        Payload {
            format: layout.payload,
            expand: layout.expand.filter(|_| cell.field.is_text()),
            has_tombstones: layout.tombstone_on_empty,
            envelope: columns.placed(
                "envelope",
                &layout.envelope,
                Format::Json { has_schema: false, passes_bytes: false },
            ),
            version: layout
                .envelope_version
                .as_ref()
                .map(|column| columns.require("envelope_version", column, Format::Raw)),
            name: format!("{}.{}.{}", layout.prefix, table.schema, table.name),
            route: layout
                .envelope_name
                .as_ref()
                .or(outbox.topic.columns().first())
                .and_then(|column| columns.find(column, Format::Raw)),
            cell,
        }
    }

    /// False: the record is a tombstone.
    pub fn shows(&self, text: Option<&[u8]>) -> bool {
        let is_empty =
            || text.is_none_or(|text| self.cell.field.is_text() && text.iter().all(|byte| *byte <= b' '));
        (self.cell.shows(text) || !self.envelope.is_empty()) && !(self.has_tombstones && is_empty())
    }

    pub fn write(&self, row: &[Value<'_>], text: Option<&[u8]>, out: &mut Vec<u8>) -> Result<(), BadRow> {
        let expanded = self.expand.zip(text).map(|(expand, text)| expand.apply(text)).transpose();
        let (datum, inferred) =
            expanded.map_err(|why| BadRow(format!("its payload {why}")))?.flatten().unzip();
        let schema = || {
            inferred.as_ref().map_or_else(|| self.cell.field.schema.clone(), |it| it.schema(&self.cell.name))
        };
        if self.envelope.is_empty() {
            let Some(datum) = datum else { return self.cell.write(text, out) };
            self.format.write(&datum, || schema().preamble(), out);
            return Ok(());
        }
        let mut fields = vec![("payload".into(), datum.map_or_else(|| self.cell.datum(text), Ok)?)];
        for (name, cell) in &self.envelope {
            fields.push((name.as_str().into(), cell.datum(cell.text(row)?)?));
        }
        let preamble = if self.format.has_schema() {
            self.envelope_schema(row, schema())?.preamble()
        } else {
            Vec::new()
        };
        self.format.write(&Datum::Struct(fields), || preamble, out);
        Ok(())
    }

    fn envelope_schema(&self, row: &[Value<'_>], payload: Schema) -> Result<Schema, BadRow> {
        let text = |cell: &Option<Cell>| {
            Ok(cell.as_ref().map(|cell| cell.text(row)).transpose()?.flatten().map(String::from_utf8_lossy))
        };
        let version = text(&self.version)?.map(|version| version.parse()).transpose().map_err(|_| {
            let name = self.version.as_ref().map_or("", |cell| &cell.name);
            BadRow(format!(
                "its column {} is not a whole number, which `envelope_version` needs",
                quoted(name)
            ))
        })?;
        let others = self.envelope.iter().map(|(name, cell)| (name.clone(), cell.field.schema.clone()));
        let name = format!("{}.{}.Value", self.name, text(&self.route)?.unwrap_or_default());
        let fields = [("payload".to_owned(), payload)].into_iter().chain(others).collect();
        Ok(Schema { version, ..Schema::record(Some(name), fields).required() })
    }
}
