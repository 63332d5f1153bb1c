//! `InsertField` adds fields with the record's topic, partition or timestamp, or with a fixed text.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::recipe::{Recipe, Typed};
use crate::capture::transform::record::{Place, Record};
use crate::capture::typed::{Datum, Schema};
use crate::text::quoted;

pub const KIND: Kind = Kind {
    name: "InsertField",
    package: KAFKA,
    has_parts: true,
    options: &[
        "topic.field",
        "partition.field",
        "offset.field",
        "timestamp.field",
        "static.field",
        "static.value",
        NULL_DEFAULTS,
    ],
    parse,
};

#[derive(Debug)]
struct InsertField {
    part: Part,
    insertions: Vec<Insertion>,
}

#[derive(Debug)]
struct Insertion {
    name: String,
    is_optional: bool,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Topic,
    Partition,
    Timestamp,
    Text(String),
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    if options.get("offset.field").is_some() {
        return Err(BadOption::new(
            "offset.field",
            "cannot be filled, because Kafka assigns the offset later",
            "Remove it.",
        ));
    }
    let text = options.text("static.value");
    if options.get("static.field").is_some() && text.is_none() {
        options.require("static.value")?;
    }
    let sources = [
        ("topic.field", Source::Topic),
        ("partition.field", Source::Partition),
        ("timestamp.field", Source::Timestamp),
        ("static.field", Source::Text(text.unwrap_or_default().to_owned())),
    ];
    let mut insertions = Vec::new();
    for (option, source) in sources {
        // A name that ends in `!` is that of a required field, and one that ends in `?` that of an optional one.
        let Some(field) = options.get(option) else { continue };
        let name = field.strip_suffix(['!', '?']).unwrap_or(field).to_owned();
        insertions.push(Insertion { name, is_optional: !field.ends_with('!'), source });
    }
    if insertions.is_empty() {
        options.require("static.field")?;
    }
    Ok(Arc::new(InsertField { part, insertions }))
}

impl Transform for InsertField {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        for Insertion { name, is_optional, source } in &self.insertions {
            let is_null = match source {
                Source::Partition => record.partition.is_none(),
                Source::Timestamp => record.timestamp_ms.is_none(),
                Source::Topic | Source::Text(_) => false,
            };
            if is_null && !is_optional && !record.part(self.part).is_null() {
                return Err(format!("the record has no value for the required field {}", quoted(name)));
            }
        }
        record.reshape(self.part, place, |whole| {
            let mut fields = whole.fields()?;
            for Insertion { name, is_optional, source } in &self.insertions {
                let mut field = match source {
                    Source::Topic => Typed::constant(Schema::of("string"), Datum::text(place.topic)),
                    Source::Text(text) => Typed::constant(Schema::of("string"), Datum::text(text)),
                    Source::Partition => Typed { schema: Schema::of("int32"), recipe: Recipe::Partition },
                    Source::Timestamp => {
                        Typed { schema: Schema::connect("int64", "Timestamp"), recipe: Recipe::Timestamp }
                    }
                };
                field.schema.is_optional = *is_optional;
                fields.push((name.clone(), field));
            }
            Typed::record(&whole.schema, fields)
        })
    }
}
