//! `HoistField` wraps a key or a value in a struct with one field. As in Kafka Connect, it wraps a tombstone too.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::typed::Schema;

pub const KIND: Kind =
    Kind { name: "HoistField", package: KAFKA, has_parts: true, options: &["field"], parse };

#[derive(Debug)]
struct HoistField {
    part: Part,
    field: String,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    Ok(Arc::new(HoistField { part, field: options.require("field")?.to_owned() }))
}

impl Transform for HoistField {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        let hoisted = record.derive(self.part, place, |mut whole| {
            // A registry needs a type even for the null of a tombstone.
            if whole.schema.kind.is_empty() {
                whole.schema = Schema::of("string");
            }
            Typed::record(&Schema::of("struct"), vec![(self.field.clone(), whole)])
        })?;
        record.set(self.part, hoisted);
        Ok(())
    }
}
