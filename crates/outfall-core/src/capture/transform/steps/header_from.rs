//! `HeaderFrom` copies or moves fields into headers.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::event::Header;

pub const KIND: Kind = Kind {
    name: "HeaderFrom",
    package: KAFKA,
    has_parts: true,
    options: &["fields", "headers", "operation", NULL_DEFAULTS],
    parse,
};

#[derive(Debug)]
struct HeaderFrom {
    part: Part,
    fields: Vec<String>,
    /// The header for each of `fields`.
    headers: Vec<String>,
    is_move: bool,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let fields = options.require_list("fields")?;
    let headers = options.require_list("headers")?;
    if fields.len() != headers.len() {
        return Err(BadOption::new(
            "headers",
            "is not as long as `fields`",
            "Name one header for each field.",
        ));
    }
    options.require("operation")?;
    let is_move = options.choose("operation", &[("copy", false), ("move", true)])?;
    Ok(Arc::new(HeaderFrom { part, fields, headers, is_move }))
}

impl Transform for HeaderFrom {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        if record.part(self.part).is_null() {
            return Ok(());
        }
        // There is one binding for each header, and for a move one more for the fields that stay.
        let bindings = record.bind(self.part, place, |whole| {
            let mut outputs =
                self.fields.iter().map(|name| whole.field(name)).collect::<Result<Vec<_>, _>>()?;
            if self.is_move {
                let mut staying = whole.fields()?;
                staying.retain(|(name, _)| !self.fields.contains(name));
                outputs.push(Typed::record(&whole.schema, staying)?);
            }
            Ok(outputs)
        })?;
        for (name, binding) in self.headers.iter().zip(bindings) {
            let content = record.build(self.part, binding)?;
            let value = place.header_format.encode_header(&content.datum, || content.shape.preamble());
            record.headers.push(Header { name: name.clone(), value });
        }
        if let Some(staying) = bindings.get(self.headers.len()) {
            record.set(self.part, record.build(self.part, staying)?);
        }
        Ok(())
    }

    fn header_names(&self) -> &[String] {
        &self.headers
    }
}
