//! `Flatten` replaces nested structs with their fields, under names such as `after.price`.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind =
    Kind { name: "Flatten", package: KAFKA, has_parts: true, options: &["delimiter"], parse };

#[derive(Debug)]
struct Flatten {
    part: Part,
    delimiter: String,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    Ok(Arc::new(Flatten { part, delimiter: options.text("delimiter").unwrap_or(".").to_owned() }))
}

impl Flatten {
    /// A field is optional if any struct around it is. The payload's limit on nesting bounds the recursion.
    fn add_leaves(
        &self,
        outer: &Typed,
        prefix: &str,
        leaves: &mut Vec<(String, Typed)>,
    ) -> Result<(), String> {
        for (name, mut field) in outer.fields()? {
            let name = format!("{prefix}{name}");
            field.schema.is_optional |= outer.schema.is_optional;
            if field.schema.kind == "struct" {
                self.add_leaves(&field, &format!("{name}{}", self.delimiter), leaves)?;
            } else {
                leaves.push((name, field));
            }
        }
        Ok(())
    }
}

impl Transform for Flatten {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.reshape(self.part, place, |whole| {
            let mut leaves = Vec::new();
            self.add_leaves(&whole, "", &mut leaves)?;
            Typed::record(&whole.schema, leaves)
        })
    }
}
