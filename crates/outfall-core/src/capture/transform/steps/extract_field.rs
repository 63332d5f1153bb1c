//! `ExtractField` replaces a key or a value with one of its fields.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::record::{Place, Record};

pub const KIND: Kind = Kind {
    name: "ExtractField",
    package: KAFKA,
    has_parts: true,
    options: &["field", "field.syntax.version", NULL_DEFAULTS],
    parse,
};

#[derive(Debug)]
struct ExtractField {
    part: Part,
    path: Vec<String>,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let field = options.require("field")?;
    let is_path = options.choose("field.syntax.version", &[("V1", false), ("V2", true)])?;
    let path = if is_path { split_path(field) } else { Some(vec![field.to_owned()]) };
    let bad = || BadOption::new("field", "has a backtick that is not closed", "Write it like after.`a.b`.");
    Ok(Arc::new(ExtractField { part, path: path.ok_or_else(bad)? }))
}

/// Dots separate the names of a path. A name in backticks can contain dots.
fn split_path(mut rest: &str) -> Option<Vec<String>> {
    let mut path = Vec::new();
    while !rest.is_empty() {
        let name;
        (name, rest) = match rest.strip_prefix('`') {
            Some(quoted) => quoted.split_once("`.").or_else(|| Some((quoted.strip_suffix('`')?, "")))?,
            None => rest.split_once('.').unwrap_or((rest, "")),
        };
        path.push(name.to_owned());
    }
    Some(path)
}

impl Transform for ExtractField {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.reshape_even_null(self.part, place, |whole| {
            self.path.iter().try_fold(whole, |outer, name| outer.field(name))
        })
    }
}
