//! Builds the templates for the value of a table's records, together with their schemas.

use super::envelope_field::{self, SOURCE_FIELDS, SourceNames, TOP_LEVEL_FIELDS};
use super::flat::{FlatDeletes, FlatRows};
use super::record_template::RecordTemplate;
use super::struct_columns::StructColumns;
use crate::capture::format::Format;
use crate::capture::typed::Schema;

/// The schema of Debezium's envelope around rows of the schema `row`.
pub fn envelope_schema(row: Schema, names: &SourceNames<'_>) -> Schema {
    let structs = [
        ("before", row.clone()),
        ("after", row),
        ("source", envelope_field::source_schema()),
        ("transaction", envelope_field::transaction_schema()),
    ];
    let fields = structs.into_iter().chain(TOP_LEVEL_FIELDS.map(|field| (field.name, field.schema())));
    let envelope = Schema::record(Some(names.schema_name("Envelope")), Vec::new());
    Schema { version: Some(2), ..envelope.required().with_fields(fields) }
}

/// Debezium's envelope, with `before`, `after`, `source`, `transaction`, `op` and the times.
pub fn envelope(format: Format, row: &StructColumns, names: &SourceNames<'_>) -> RecordTemplate {
    let schema = || envelope_schema(row.schema(names.schema_name("Value")), names);
    let add_fields = |template: &mut RecordTemplate| {
        template.add_before_and_after();
        template.add_label("source");
        template.add_struct(|template| {
            for field in SOURCE_FIELDS {
                template.add_field(field.name, field, names);
            }
        });
        template.add_null_field("transaction");
        for field in TOP_LEVEL_FIELDS {
            template.add_field(field.name, field, names);
        }
    };
    RecordTemplate::new(format, schema, |template| template.add_struct(add_fields))
}

/// The row's own columns, followed by the fields that `flat` adds.
pub fn flat_row(
    format: Format,
    flat: &FlatRows,
    row: &StructColumns,
    names: &SourceNames<'_>,
) -> RecordTemplate {
    let has_deleted_field = flat.deletes == FlatDeletes::Marked;
    let schema = || {
        let mut schema = row.schema(names.schema_name("Value")).required();
        if has_deleted_field {
            schema.fields.push((FlatRows::DELETED_FIELD.to_owned(), Schema::of("string")));
        }
        for (name, field) in &flat.added_fields {
            schema.fields.push((name.clone(), field.optional().schema()));
        }
        schema
    };
    let add_fields = |template: &mut RecordTemplate| {
        template.add_row_fields();
        if has_deleted_field {
            template.add_label(FlatRows::DELETED_FIELD);
            template.add_deleted_flag();
        }
        for (name, field) in &flat.added_fields {
            template.add_field(name, field.optional(), names);
        }
    };
    RecordTemplate::new(format, schema, |template| template.add_struct(add_fields))
}

/// A null in place of a flat row. Returns `None` for a format in which a null has no bytes.
pub fn null_row(format: Format, row: &StructColumns, names: &SourceNames<'_>) -> Option<RecordTemplate> {
    if !matches!(format, Format::Json { .. }) {
        return None;
    }
    let schema = || row.schema(names.schema_name("Value"));
    Some(RecordTemplate::new(format, schema, |template| template.add_text(b"null")))
}
