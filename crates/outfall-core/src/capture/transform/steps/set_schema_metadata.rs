//! `SetSchemaMetadata` sets the name or the version of a key's or a value's schema.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind = Kind {
    name: "SetSchemaMetadata",
    package: KAFKA,
    has_parts: true,
    options: &["schema.name", "schema.version", NULL_DEFAULTS],
    parse,
};

#[derive(Debug)]
struct SetSchemaMetadata {
    part: Part,
    name: Option<String>,
    version: Option<i32>,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let version = options.get("schema.version").map(str::parse).transpose();
    let version =
        version.map_err(|_| BadOption::new("schema.version", "is not a whole number", "Correct it."))?;
    let name =
        if version.is_some() { options.get("schema.name") } else { Some(options.require("schema.name")?) };
    Ok(Arc::new(SetSchemaMetadata { part, name: name.map(str::to_owned), version }))
}

impl Transform for SetSchemaMetadata {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.reshape_even_null(self.part, place, |mut whole| {
            whole.schema.name = self.name.clone().or(whole.schema.name);
            whole.schema.version = self.version.or(whole.schema.version);
            Ok(whole)
        })
    }
}
