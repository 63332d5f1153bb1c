//! Resolves a table's settings against one version of its columns, and writes each of its records.
//!
//! `changes` decides which records a change produces. Templates write them, unless they need the slower way of
//! `transformed`.

mod changes;
mod dead_letter;
mod key_delete;
mod key_effect;
mod schemas;
mod transformed;

pub use key_delete::EncodedKey;

use super::change::{Change, ChangeOrigin, Op, RowImage};
use super::columns::{TableMismatch, UsedColumns};
use super::config::TableConfig;
use super::envelope_field::{EnvelopeField, SourceNames};
use super::filter::BoundFilter;
use super::flat::FlatDeletes;
use super::letter_key::LetterKey;
use super::record_template::RecordTemplate;
use super::struct_columns::{StructColumn, StructColumns};
use super::transforms::TableTransforms;
use super::value_template;
use super::version::TableVersion;
use super::writer::ConnectorId;
use crate::capture::bad_row::BadRow;
use crate::capture::derived::{Derivation, DerivedSchema, Part};
use crate::capture::format::Format;
use crate::capture::headers::{Routing, header};
use crate::capture::metadata::{Metadata, MetadataColumn, Rules};
use crate::capture::settings::DefaultTimestamp;
use crate::event::{Batch, EventWriter, Header, Operation, Position, RowLabel, TableName, Value};
use crate::text::quoted;

/// When an update changes a row's key, the delete record has the new key in this header.
const NEW_KEY_HEADER: &str = "__debezium.newkey";
/// When an update changes a row's key, the insert record has the old key in this header.
pub const OLD_KEY_HEADER: &str = "__debezium.oldkey";

/// A table's settings, resolved against one version of its columns.
#[derive(Debug)]
pub struct ChangeEncoder {
    source_index: usize,
    table: TableName,
    topic: String,
    key: StructColumns,
    /// The columns that the value includes.
    row: StructColumns,
    filter: Option<BoundFilter>,
    /// What names a record's row if Kafka refuses the record.
    row_label: RowLabel,
    /// `None` if the key is at most one column in the raw format, which is written as Postgres prints it.
    key_template: Option<RecordTemplate>,
    /// For [`NEW_KEY_HEADER`] and [`OLD_KEY_HEADER`].
    key_header_template: RecordTemplate,
    value_template: RecordTemplate,
    /// The value of a delete under [`FlatDeletes::Null`], if the format has bytes for a null.
    null_template: Option<RecordTemplate>,
    /// The schemas of the key and of the value, if a registry keeps them.
    key_schema: Option<DerivedSchema>,
    value_schema: Option<DerivedSchema>,
    fixed_headers: Vec<Header>,
    /// The headers that hold envelope fields. A header without a template has a null value.
    added_headers: Vec<(String, Option<RecordTemplate>)>,
    has_position: bool,
    default_timestamp: DefaultTimestamp,
    /// `None` if the value is an envelope and not a flat row.
    flat_deletes: Option<FlatDeletes>,
    /// If inserts are not published, an update of the key produces only its delete.
    publishes_inserts: bool,
    /// If deletes are not published, an update of the key produces only its insert.
    publishes_deletes: bool,
    has_tombstones: bool,
    skips_unchanged: bool,
    metadata: Option<MetadataColumn>,
    metadata_rules: Rules,
    letter_key: LetterKey,
    keeps_bad_rows: bool,
    /// Set if the records have transforms or a `transaction`.
    transforms: Option<TableTransforms>,
}

/// One of the records that a change produces.
#[derive(Clone, Copy)]
struct Record<'a> {
    /// The distance of the record's position from the change's position.
    offset: u64,
    change: Change<'a>,
    is_tombstone: bool,
    /// The row from which the metadata column is read. This is never an old row, because an old row's metadata
    /// describes an earlier request.
    metadata_row: Option<&'a [Value<'a>]>,
    /// For an update of the key: the name of the header for the other key, and the row that has that key.
    other_key: Option<(&'static str, RowImage<'a>)>,
}

impl<'a> Record<'a> {
    fn new(
        op: Op,
        before: Option<RowImage<'a>>,
        after: Option<&'a [Value<'a>]>,
        origin: &'a ChangeOrigin<'a>,
    ) -> Record<'a> {
        let change = Change { op, before, after: after.map(RowImage::whole), origin };
        Record { offset: 0, change, is_tombstone: false, metadata_row: after, other_key: None }
    }
}

impl ChangeEncoder {
    /// `source_index` is the table's index among the connector's sources.
    pub fn new(
        source_index: usize,
        config: &TableConfig,
        routing: &Routing,
        version: &TableVersion,
        database: &str,
    ) -> Result<ChangeEncoder, TableMismatch> {
        let table = &version.shape.table;
        let UsedColumns { key, row, metadata, filter } = UsedColumns::find(config, version)?;
        let topic = config.topic_of(table).map_err(TableMismatch::Topic)?;
        let names =
            SourceNames { prefix: &config.prefix, database, table, adjustment: config.schemas.schema_names };

        let key_template = |format| {
            let schema = || key.schema(names.schema_name("Key")).required();
            RecordTemplate::new(format, schema, |template| {
                template.add_struct(RecordTemplate::add_row_fields)
            })
        };
        let is_key_a_struct = config.key_format != Format::Raw || key.cells().len() > 1;
        let record_key_template =
            (is_key_a_struct && key.cells().len() > 0).then(|| key_template(config.key_format));
        // A key in a header is always JSON, which is what a template produces for the raw format.
        let key_header_format = match config.header_format {
            Format::String => Format::Raw,
            format => format,
        };

        let value_template = match &config.flat {
            Some(flat) => value_template::flat_row(config.value_format, flat, &row, &names),
            None => value_template::envelope(config.value_format, &row, &names),
        };
        let flat_deletes = config.flat.as_ref().map(|flat| flat.deletes);
        let null_template = match flat_deletes {
            Some(FlatDeletes::Null) => value_template::null_row(config.value_format, &row, &names),
            _ => None,
        };

        let added_headers = config
            .added_headers
            .iter()
            .map(|(name, field)| (name.clone(), header_template(*field, config.header_format, &names)));
        let fixed_names = config.fixed_headers.iter().map(|(name, _)| name.as_str());
        let added_names = config.added_headers.iter().map(|(name, _)| name.as_str());
        let header_names = fixed_names.chain(added_names).chain(config.transforms.header_names()).chain([
            header::ID,
            OLD_KEY_HEADER,
            NEW_KEY_HEADER,
        ]);

        let mut encoder = ChangeEncoder {
            transforms: TableTransforms::new(
                config,
                &names,
                &version.table_names,
                (&key, is_key_a_struct),
                &row,
            )?,
            source_index,
            table: table.clone(),
            key_schema: derive_schema(config, Part::Key, record_key_template.as_ref(), &topic)?,
            value_schema: derive_schema(config, Part::Value, Some(&value_template), &topic)?,
            topic,
            letter_key: LetterKey::new(version, &key),
            keeps_bad_rows: config.keeps_bad_rows,
            key_template: record_key_template,
            key_header_template: key_template(key_header_format),
            row_label: if key.iter().any(|column| column.is_protected) {
                RowLabel::Nothing
            } else {
                RowLabel::Key
            },
            key,
            row,
            filter,
            value_template,
            null_template,
            fixed_headers: config.header_format.encode_fixed_headers(&config.fixed_headers),
            added_headers: added_headers.collect(),
            has_position: config.has_position,
            default_timestamp: config.default_timestamp,
            flat_deletes,
            publishes_inserts: config.operations.contains(&Operation::Insert),
            publishes_deletes: config.operations.contains(&Operation::Delete),
            has_tombstones: config.has_tombstones,
            skips_unchanged: config.skips_unchanged,
            metadata,
            metadata_rules: Rules::new(routing, config.metadata_headers.clone(), header_names),
        };
        encoder.try_transforms()?;
        Ok(encoder)
    }

    /// Adds the header [`header::WRITER`] to every record that has a position.
    pub fn written_by(mut self, connector: ConnectorId) -> ChangeEncoder {
        if self.has_position {
            let value = Some(connector.header(&self.table).into());
            self.fixed_headers.push(Header { name: header::WRITER.into(), value });
        }
        self
    }

    /// The name of each field of a row, and whether it can hold the placeholder for a value that Postgres did not send.
    pub fn row_fields(&self) -> impl Iterator<Item = (&str, bool)> {
        self.row.iter().map(|column| (&*column.field_name, column.has_placeholder()))
    }

    /// Returns the value of a record whose row has the placeholder in every field that can hold it.
    pub fn value_of_placeholders(&self) -> Option<Vec<u8>> {
        let mut values = vec![Value::Null; self.row.cells().map(|cell| cell.index + 1).max()?];
        for column in self.row.iter().filter(|column| column.has_placeholder()) {
            values[column.cell.index] = Value::Unsent;
        }
        let after = Some(RowImage { values: &values, is_whole: false });
        let change = Change { op: Op::Read, before: None, after, origin: &ChangeOrigin::default() };
        let mut value = Vec::new();
        self.value_template.write(&self.row, change, &mut value).ok()?;
        Some(value)
    }

    /// Whether a transform does more than rename the topic.
    pub fn has_transforms(&self) -> bool {
        self.transforms.as_ref().is_some_and(|transforms| transforms.changes_records)
    }

    pub fn table(&self) -> &TableName {
        &self.table
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &str> {
        self.key.cells().map(|cell| &*cell.name)
    }

    pub fn metadata_column(&self) -> Option<&str> {
        self.metadata.as_ref().map(|column| &*column.cell.name)
    }

    /// Returns a column that the row filter reads, and whose old value only REPLICA IDENTITY FULL keeps.
    pub fn filter_column_outside_identity(&self) -> Option<&str> {
        self.filter.as_ref()?.column_outside_identity()
    }

    /// Whether the encoder reads the column, for a record or for the row filter.
    pub fn uses_column(&self, column: &str) -> bool {
        let mut filter_columns = self.filter.iter().flat_map(BoundFilter::columns);
        self.publishes_column(column) || filter_columns.any(|(_, name)| name == column)
    }

    /// Whether the column contributes to a record's key, value or headers, with or without a mask.
    pub fn publishes_column(&self, column: &str) -> bool {
        self.metadata_column() == Some(column) || self.struct_columns().any(|used| used.cell.name == column)
    }

    /// Whether records have the column's value as it is. Only such a value may be stored, in a checkpoint for example.
    pub fn reveals_column(&self, column: &str) -> bool {
        self.metadata_column() == Some(column)
            || self.struct_columns().any(|used| used.cell.name == column && !used.is_masked())
    }

    fn struct_columns(&self) -> impl Iterator<Item = &StructColumn> {
        self.key.iter().chain(self.row.iter())
    }

    /// Appends one record, unless an earlier run has published it.
    fn write(&self, record: Record<'_>, batch: &mut Batch) -> Result<(), BadRow> {
        let change = record.change;
        let origin = change.origin;
        if record.offset < origin.published_positions {
            return Ok(());
        }
        let position = Position { index: origin.position.index + record.offset, ..origin.position };
        let commit_time_ms = origin.commit_time_us / 1000;
        let mut event = batch.start_event(self.source_index, position, commit_time_ms);
        event.timestamp(self.default_timestamp.timestamp_ms(commit_time_ms));
        event.topic(|out| {
            out.extend_from_slice(self.topic.as_bytes());
            Ok::<_, BadRow>(())
        })?;
        event.label_row_by(self.row_label);
        event.kind(change.op.record_kind(record.is_tombstone));
        if let Some(transforms) = &self.transforms {
            return self.write_transformed(transforms, record, position, event);
        }
        self.write_key(change, &mut event)?;
        let template = match self.flat_deletes {
            _ if record.is_tombstone => None,
            Some(FlatDeletes::Tombstone | FlatDeletes::Null) if change.op == Op::Delete => {
                self.null_template.as_ref()
            }
            _ => Some(&self.value_template),
        };
        if let Some(template) = template {
            event.value(|out| template.write(&self.row, change, out))?;
        }
        self.write_headers(record, position, &mut event)?;
        self.write_added_headers(change, &mut event)?;
        self.write_metadata_headers(record, &mut event)?;
        let has_key = change.row().is_some() && self.key.iter().next().is_some();
        self.write_schema_headers(has_key, template, &mut event);
        event.finish();
        Ok(())
    }

    /// Fails if the WAL lacks a column of the key.
    fn check_key(&self, row: RowImage<'_>) -> Result<(), BadRow> {
        for cell in self.key.cells() {
            if cell.text(row.values)?.is_none() && !row.is_whole {
                let name = quoted(&cell.name);
                return Err(BadRow(format!(
                    "its key column {name} was not part of the table's replica identity"
                )));
            }
        }
        Ok(())
    }

    fn write_key(&self, change: Change<'_>, event: &mut EventWriter<'_>) -> Result<(), BadRow> {
        let Some(row) = change.row() else { return Ok(()) };
        let Some(first_column) = self.key.iter().next() else { return Ok(()) };
        self.check_key(row)?;
        if let Some(template) = &self.key_template {
            event.key(|out| template.write(&self.key, change, out))?;
        } else if let Some(text) = first_column.text(row.values, &mut [0; _])? {
            event.key(|out| first_column.cell.write(Some(text), out))?;
        }
        Ok(())
    }

    fn write_headers(
        &self,
        record: Record<'_>,
        position: Position,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        let change = record.change;
        if let Some((name, row)) = record.other_key {
            let other = Change { after: Some(row), ..change };
            event.header_with(
                name,
                Some(|out: &mut _| self.key_header_template.write(&self.key, other, out)),
            )?;
        }
        event.add_headers(&self.fixed_headers);
        if self.has_position {
            let text = position.to_text();
            event.header(header::ID, &text);
            event.header(header::POSITION, &text);
            event.commit_time_header(header::COMMIT_TIME);
        }
        Ok(())
    }

    fn write_added_headers(&self, change: Change<'_>, event: &mut EventWriter<'_>) -> Result<(), BadRow> {
        for (name, template) in &self.added_headers {
            let write_value =
                template.as_ref().map(|template| |out: &mut _| template.write(&self.row, change, out));
            event.header_with(name, write_value)?;
        }
        Ok(())
    }

    fn write_metadata_headers(&self, record: Record<'_>, event: &mut EventWriter<'_>) -> Result<(), BadRow> {
        let baggage = record.change.origin.baggage;
        let mut buffer = Vec::new();
        let mut metadata = match (&self.metadata, record.metadata_row) {
            // If Postgres did not send the value, the update did not set it, so it describes an earlier request.
            (Some(column), Some(row)) if row.get(column.cell.index) != Some(&Value::Unsent) => {
                column.read(row, &mut buffer, &self.metadata_rules)?
            }
            _ if baggage.is_empty() => return Ok(()),
            _ => Metadata::default(),
        };
        metadata.fall_back_on(baggage, &self.metadata_rules);
        metadata.write_headers(&self.metadata_rules, |name, value| event.header(name, value));
        Ok(())
    }
}

/// The template for a header that holds an envelope field. Returns `None` if the header's value is null.
fn header_template(field: EnvelopeField, format: Format, names: &SourceNames<'_>) -> Option<RecordTemplate> {
    let format = if format == Format::Raw { Format::String } else { format };
    if format == Format::String && field.is_null_in_templates() {
        return None;
    }
    Some(RecordTemplate::new(format, || field.schema(), |template| template.add_field_value(field, names)))
}

/// Returns `None` unless a registry keeps the template's schema. After transforms, no record has that schema.
fn derive_schema(
    config: &TableConfig,
    part: Part,
    template: Option<&RecordTemplate>,
    topic: &str,
) -> Result<Option<DerivedSchema>, TableMismatch> {
    let format = if part == Part::Key { config.key_format } else { config.value_format };
    let template = template.filter(|_| !config.transforms.changes_records());
    let schema = template.and_then(|template| template.registered_schema.as_ref());
    let (Some(language), Some(schema)) = (format.language(), schema) else { return Ok(None) };
    let derivation = Derivation::new(language, part, config.schemas, config.types.is_lossy);
    derivation.derive(schema, topic).map(Some).map_err(TableMismatch::Schema)
}
