//! `MaskField` replaces the values of some fields with a fixed one, or else with the zero of their type. A null stays null.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::hidden_fields::{check_hidden_fields, requires_fields};
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::transform::scalar::{Class, Scalar};
use crate::capture::typed::{self, Datum, Schema, time};

pub const KIND: Kind = Kind {
    name: "MaskField",
    package: KAFKA,
    has_parts: true,
    options: &["fields", "replacement", NULL_DEFAULTS, Kind::MISSING_FIELDS],
    parse,
};

#[derive(Debug)]
struct MaskField {
    part: Part,
    fields: Vec<String>,
    replacement: Option<String>,
    requires_fields: bool,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    Ok(Arc::new(MaskField {
        part,
        fields: options.require_list("fields")?,
        replacement: options.get("replacement").map(str::to_owned),
        requires_fields: requires_fields(options)?,
    }))
}

impl MaskField {
    /// Returns `None` if the type has no zero, or cannot hold the replacement.
    fn mask(&self, schema: &Schema) -> Option<Datum<'static>> {
        match (Class::of(schema), self.replacement.as_deref()) {
            (Class::Text, text) => Some(Datum::text(text.unwrap_or_default())),
            (Class::Integer | Class::Float | Class::Double, text) => {
                Scalar::Text(text.unwrap_or("0").into()).cast(schema.kind).ok()
            }
            (Class::Decimal { scale }, text) => typed::decimal(text.unwrap_or("0"), scale),
            (_, Some(_)) => None,
            (Class::Boolean, None) => Some(Datum::number(false)),
            (Class::Bytes, None) => Some(Datum::Bytes(Vec::new())),
            (Class::Date { .. }, None) => {
                Some(Datum::Logical(Box::new(Datum::number(0)), time::connect_text(0)?.into()))
            }
            (Class::Container, None) if schema.kind == "map" => Some(Datum::Map(Vec::new())),
            (Class::Container, None) => (schema.kind == "array").then_some(Datum::List(Vec::new())),
        }
    }
}

impl Transform for MaskField {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        if self.requires_fields {
            check_hidden_fields(&self.fields, record, self.part)?;
        }
        record.reshape(self.part, place, |whole| {
            let fields = whole.fields()?;
            let mask_field = |(name, field): (String, Typed)| {
                if !self.fields.contains(&name) {
                    return (name, field);
                }
                let schema = field.schema.clone();
                let mask = self.mask(&schema).ok_or("has a type that cannot hold the mask");
                let masked = field.convert(Some(&name), schema, Box::new(move |_| mask.clone()));
                (name, masked)
            };
            Typed::record_like(&whole.schema, fields.into_iter().map(mask_field).collect())
        })
    }

    fn hides_fields_of(&self) -> Option<Part> {
        Some(self.part)
    }

    fn hides(&self, field: &str) -> bool {
        self.fields.iter().any(|name| name == field)
    }
}
