//! A table's chain of transforms, and the typed envelope with which each of its records enters the chain.

use std::sync::OnceLock;

use super::change::{Change, Op};
use super::columns::TableMismatch;
use super::config::TableConfig;
use super::envelope_field::{
    self, EnvelopeField, SOURCE_FIELDS, SourceNames, TOP_LEVEL_FIELDS, TRANSACTION_FIELDS,
};
use super::flat::FlatRows;
use super::struct_columns::StructColumns;
use super::value_template::envelope_schema;
use crate::capture::derived::{DerivedSchema, NameAdjustment, SchemaId, SchemaIds};
use crate::capture::format::Format;
use crate::capture::transform::{Content, Formats, Output, Record, Route, Shape, Unwrapping};
use crate::capture::typed::{Datum, Schema};
use crate::event::{Header, Operation, TableName};
use crate::fault::Fault;

#[derive(Debug)]
pub struct TableTransforms {
    pub route: Route,
    pub output: Output,
    /// If this is not set, the records differ from those of the templates only in their `transaction`.
    pub changes_records: bool,
    /// A step sees the envelope, and with it the old row, even if the value is a flat row.
    pub reads_envelope: bool,
    /// The headers of a changed key would show what a step hides.
    pub hides_key: bool,
    pub key: Shape,
    no_key: Shape,
    envelope: Shape,
    tombstone: Shape,
    pub is_key_a_struct: bool,
    pub formats: Formats,
    header_format: Format,
    flat: Option<FlatRows>,
    added_headers: Vec<(String, EnvelopeField)>,
    pub publishes_truncates: bool,
    prefix: String,
    database: String,
    /// The schemas that the records can have, if a registry keeps them.
    pub schemas: Vec<(Schema, DerivedSchema)>,
    has_schema_ids: OnceLock<()>,
}

/// The parts of a record that come from its rows.
pub struct Rows<'a> {
    pub key: Option<Datum<'a>>,
    pub before: Datum<'a>,
    pub after: Datum<'a>,
}

impl TableTransforms {
    /// Returns `None` if templates can write the table's records.
    pub fn new(
        config: &TableConfig,
        names: &SourceNames<'_>,
        table_names: &[TableName],
        (key, is_key_a_struct): (&StructColumns, bool),
        row: &StructColumns,
    ) -> Result<Option<TableTransforms>, TableMismatch> {
        let changes_records = config.transforms.changes_records();
        if !changes_records && !config.has_transaction_block {
            return Ok(None);
        }
        let chain =
            if config.flat.is_some() { config.transforms.with_unwrap() } else { config.transforms.clone() };
        let topic = config.topic_before_transforms(names.table).map_err(TableMismatch::Topic)?;
        for other_name in table_names {
            if let Ok(other_topic) = config.topic_before_transforms(other_name)
                && let Some(step) = chain.withholds_only_from(other_topic, topic.clone())
            {
                return Err(TableMismatch::SkippedStep {
                    step: step.kind.name,
                    other_name: other_name.clone(),
                });
            }
        }
        let route = Route::new(&chain, &topic, config.header_format).map_err(TableMismatch::Topic)?;
        let key_schema = match key.cells().next() {
            Some(cell) if !is_key_a_struct => cell.schema_alone().into_owned(),
            _ => key.schema(names.schema_name("Key")).required(),
        };
        let formats = Formats {
            key: config.key_format,
            value: config.value_format,
            schemas: config.schemas,
            is_lossy: config.types.is_lossy,
        };
        Ok(Some(TableTransforms {
            output: Output::new(formats),
            changes_records,
            reads_envelope: config.flat.is_none() || chain.reads_envelope_before_unwrap(),
            hides_key: key.cells().any(|cell| chain.hides_key_column(&cell.name)),
            key: route.shape(key_schema),
            no_key: route.shape(Schema::default()),
            envelope: route.shape(envelope_schema(row.schema(names.schema_name("Value")), names)),
            tombstone: route.shape(Schema::default()),
            route,
            is_key_a_struct,
            formats,
            header_format: config.header_format,
            flat: config.flat.clone(),
            added_headers: config.added_headers.clone(),
            publishes_truncates: config.publishes(Operation::Truncate),
            prefix: names.prefix.to_owned(),
            database: names.database.to_owned(),
            schemas: Vec::new(),
            has_schema_ids: OnceLock::new(),
        }))
    }

    pub fn schemas(&self) -> impl Iterator<Item = &DerivedSchema> {
        self.schemas.iter().map(|(_, derived)| derived)
    }

    pub fn get_schema_ids(&self, ids: &dyn SchemaIds) -> Result<(), Fault> {
        if self.has_schema_ids.get().is_none() {
            for (schema, derived) in &self.schemas {
                let id = SchemaId { number: ids.id(derived)?, form: ids.form() };
                if let Some(writer) = self.output.registered_writer(derived.part) {
                    writer.remember(schema, derived.topic.as_bytes(), id);
                }
            }
            self.has_schema_ids.get_or_init(|| ());
        }
        Ok(())
    }

    /// Builds the record that enters the chain.
    pub fn record<'a>(
        &'a self,
        table: &TableName,
        (change, is_tombstone): (Change<'_>, bool),
        rows: Rows<'a>,
        mut headers: Vec<Header>,
    ) -> Record<'a> {
        let Change { op, origin, .. } = change;
        let names = &SourceNames {
            prefix: &self.prefix,
            database: &self.database,
            table,
            adjustment: NameAdjustment::None,
        };
        let key = match rows.key {
            Some(datum) => Content { shape: &self.key, datum },
            None => Content { shape: &self.no_key, datum: Datum::Null },
        };
        let value = if is_tombstone {
            Content { shape: &self.tombstone, datum: Datum::Null }
        } else {
            let transaction =
                origin.order.map(|_| envelope_field::block(&TRANSACTION_FIELDS, names, origin, op));
            let structs = [
                ("before", rows.before),
                ("after", rows.after),
                ("source", envelope_field::block(&SOURCE_FIELDS, names, origin, op)),
                ("transaction", transaction.unwrap_or(Datum::Null)),
            ];
            let fields = structs
                .into_iter()
                .chain(TOP_LEVEL_FIELDS.map(|field| (field.name, field.datum(names, origin, op))));
            Content {
                shape: &self.envelope,
                datum: Datum::Struct(fields.map(|(name, datum)| (name.into(), datum)).collect()),
            }
        };
        let added_header = |(name, field): &(String, EnvelopeField)| {
            let value = self
                .header_format
                .encode_header(&field.datum(names, origin, op), || field.schema().preamble());
            Header { name: name.clone(), value }
        };
        let added_headers = self.added_headers.iter().map(added_header);
        let mut unwrapping = None;
        match &self.flat {
            Some(flat) => {
                unwrapping =
                    Some(Unwrapping { flat, is_delete: op == Op::Delete, headers: added_headers.collect() })
            }
            None => headers.extend(added_headers),
        }
        let mut entering = Record::new(key, value, headers);
        entering.unwrapping = unwrapping;
        entering
    }
}
