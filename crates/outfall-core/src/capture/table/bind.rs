//! A table's settings, resolved against one version of its columns.

use super::config::{Deletes, TableConfig};
use super::encoder::ChangeEncoder;
use super::facts::{self, EnvelopeField, Names};
use super::form::{Form, Members};
use crate::capture::cell::{Cell, Format};
use crate::capture::columns::{Columns, MissingColumn};
use crate::capture::headers::{Routing, header};
use crate::capture::metadata::Rules;
use crate::capture::typed::Schema;
use crate::event::{Identifier, Operation, TableShape};

const DELETED: &str = "__deleted";

/// Why the settings do not fit a table.
#[derive(Debug)]
pub enum TableMismatch {
    Missing(MissingColumn),
    /// This column is part of the key, and is to be left out.
    ExcludedKey(String),
    Topic(&'static str),
}

impl ChangeEncoder {
    /// `row_key` is the table's own key.
    pub fn new(
        source: usize,
        settings: &TableConfig,
        routing: &Routing,
        shape: &TableShape,
        row_key: &[String],
        database: &str,
    ) -> Result<ChangeEncoder, TableMismatch> {
        let (table, types) = (&shape.table, settings.types);
        let mut columns = Columns { all: &shape.columns, lineage: None, types, missing: Vec::new() };
        let own_key = Vec::from_iter(row_key.iter().map(|name| Identifier::exact(name)));
        let key = settings.key_of(table).unwrap_or(own_key);
        let key = Vec::from_iter(key.iter().map(|column| columns.require("key", column, Format::Raw)));
        let metadata = columns.optional("metadata", settings.metadata.as_ref(), Format::Raw).filter(|cell| {
            settings.metadata.as_ref().is_some_and(|it| it.required) || settings.keeps(table, &cell.name)
        });
        if let Some(missing) = columns.missing.into_iter().next() {
            return Err(TableMismatch::Missing(missing));
        }
        if let Some(cell) =
            key.iter().find(|cell| !settings.keeps_excluded_key && !settings.keeps(table, &cell.name))
        {
            return Err(TableMismatch::ExcludedKey(cell.name.clone()));
        }
        let kept = shape.columns.iter().enumerate().filter(|(_, column)| settings.keeps(table, &column.name));
        let row = kept.map(|(at, column)| Cell::new(at, column, Format::Raw, types)).collect();
        let (key, row) = (Members::new(key, &settings.placeholder), Members::new(row, &settings.placeholder));
        let names = Names { prefix: &settings.prefix, database, table };
        let name = |kind: &str| format!("{}.{}.{}.{kind}", settings.prefix, table.schema, table.name);
        let key_form =
            |format| Form::new(format, || key.schema(name("Key")).required(), |form| form.record(Form::row));
        let header_form = |(name, fact): &(String, EnvelopeField)| {
            let format =
                if settings.header_format == Format::Raw { Format::String } else { settings.header_format };
            let is_null =
                format == Format::String && fact.constant(&names) == Some(crate::capture::typed::Datum::Null);
            (
                name.clone(),
                (!is_null).then(|| Form::new(format, || fact.schema(), |form| form.fact(*fact, &names))),
            )
        };
        let supplied = settings
            .fixed_headers
            .iter()
            .map(|(name, _)| name)
            .chain(settings.added_headers.iter().map(|(name, _)| name));
        let supplied = supplied.map(String::as_str).chain([
            header::ID,
            super::encoder::OLD_KEY,
            super::encoder::NEW_KEY,
        ]);
        let (value_form, null_form) = value_forms(settings, &row, &names, name);
        Ok(ChangeEncoder {
            source,
            table: table.clone(),
            topic: settings.topic_of(table).map_err(TableMismatch::Topic)?,
            key_form: (settings.key_format != Format::Raw || key.cells().len() > 1)
                .then(|| key_form(settings.key_format)),
            key_header_form: key_form(if settings.header_format == Format::String {
                Format::Raw
            } else {
                settings.header_format
            }),
            added_headers: settings.added_headers.iter().map(header_form).collect(),
            fixed_headers: settings.header_format.fix(&settings.fixed_headers),
            has_position: settings.has_position,
            default_timestamp: settings.default_timestamp,
            deletes: settings.flat.as_ref().map(|flat| flat.deletes),
            has_inserts: settings.operations.contains(&Operation::Insert),
            has_deletes: settings.operations.contains(&Operation::Delete),
            has_tombstones: settings.has_tombstones,
            metadata: metadata.map(|cell| (cell, settings.metadata_format)),
            rules: Rules::new(routing, settings.metadata_headers.clone(), supplied),
            key,
            row,
            value_form,
            null_form,
        })
    }
}

/// The value, and a null in its format where that has bytes.
fn value_forms(
    settings: &TableConfig,
    row: &Members,
    names: &Names<'_>,
    name: impl Fn(&str) -> String,
) -> (Form, Option<Form>) {
    let format = settings.value_format;
    let Some(flat) = &settings.flat else {
        let schema = || {
            let parts = [
                ("before", row.schema(name("Value"))),
                ("after", row.schema(name("Value"))),
                ("source", facts::source_schema()),
                ("transaction", facts::transaction_schema()),
            ];
            let fields = parts.into_iter().chain(facts::OUTER.map(|fact| (fact.name, fact.schema())));
            Schema {
                version: Some(2),
                ..Schema::record(Some(name("Envelope")), Vec::new()).required().with_fields(fields)
            }
        };
        let fill = |form: &mut Form| {
            form.both_rows();
            form.label("source");
            form.record(|form| facts::SOURCE.iter().for_each(|fact| form.member(fact.name, *fact, names)));
            form.null_member("transaction");
            facts::OUTER.iter().for_each(|fact| form.member(fact.name, *fact, names));
        };
        return (Form::new(format, schema, |form| form.record(fill)), None);
    };
    let is_marked = flat.deletes == Deletes::Marked;
    let schema = || {
        let mut schema = row.schema(name("Value")).required();
        schema.fields.extend(is_marked.then(|| (DELETED.to_owned(), Schema::of("string"))));
        schema.fields.extend(
            flat.added_fields
                .iter()
                .map(|(name, fact)| (name.clone(), Schema { is_optional: true, ..fact.schema() })),
        );
        schema
    };
    let fill = |form: &mut Form| {
        form.row();
        if is_marked {
            form.label(DELETED);
            form.is_deleted();
        }
        flat.added_fields.iter().for_each(|(name, fact)| form.member(name, *fact, names));
    };
    let null = (flat.deletes == Deletes::Null && format != Format::String)
        .then(|| Form::new(format, || row.schema(name("Value")), |form| form.text(b"null")));
    (Form::new(format, schema, |form| form.record(fill)), null)
}
