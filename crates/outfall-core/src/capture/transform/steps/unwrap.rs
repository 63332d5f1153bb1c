//! Debezium's `ExtractNewRecordState` replaces the envelope with the row.
//!
//! Its settings are those of `format = "flat"`, and come with the record. So in a chain it only marks the place.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::table::flat::{FlatDeletes, FlatRows};
use crate::capture::transform::kind::{DEBEZIUM, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record, Unwrapping};
use crate::capture::typed::{Datum, Schema};

pub const KIND: Kind =
    Kind { name: "ExtractNewRecordState", package: DEBEZIUM, has_parts: false, options: &[], parse };

#[derive(Debug)]
pub struct Unwrap;

fn parse(_: &Options<'_>, _: Part) -> Parsed {
    Ok(Arc::new(Unwrap))
}

/// Debezium's transforms recognise an envelope by the name of its schema.
pub fn is_envelope(schema: &Schema) -> bool {
    schema.name.as_deref().is_some_and(|name| name.ends_with(".Envelope"))
}

impl Transform for Unwrap {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        let Some(Unwrapping { flat, is_delete, headers }) = record.unwrapping.take() else { return Ok(()) };
        record.headers.extend(headers);
        if record.value.is_null() || !is_envelope(&record.value.shape.schema) {
            return Ok(());
        }
        let bindings = record.bind(Part::Value, place, |envelope| {
            let delete = match flat.deletes {
                FlatDeletes::Marked => flat_row(&envelope, flat, true)?,
                FlatDeletes::Null => Typed::constant(envelope.field("after")?.schema, Datum::Null),
                FlatDeletes::Tombstone | FlatDeletes::Dropped => {
                    Typed::constant(Schema::default(), Datum::Null)
                }
            };
            Ok(vec![flat_row(&envelope, flat, false)?, delete])
        })?;
        record.value = record.build(Part::Value, &bindings[usize::from(is_delete)])?;
        Ok(())
    }
}

fn flat_row(envelope: &Typed, flat: &FlatRows, is_delete: bool) -> Result<Typed, String> {
    let row = envelope.field(if is_delete { "before" } else { "after" })?;
    let mut fields = row.fields()?;
    if flat.deletes == FlatDeletes::Marked {
        let flag = Typed::constant(Schema::of("string"), Datum::text(is_delete.to_string()));
        fields.push((FlatRows::DELETED_FIELD.to_owned(), flag));
    }
    for (name, added) in &flat.added_fields {
        let mut field = match added.block {
            Some(block) => envelope.field(block)?.field(added.name)?,
            None => envelope.field(added.name)?,
        };
        field.schema.is_optional = true;
        fields.push((name.clone(), field));
    }
    Typed::record(&row.schema, fields)
}
