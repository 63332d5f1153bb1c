//! `ReplaceField` removes or renames fields.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::hidden_fields::{check_hidden_fields, requires_fields};
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};

/// `whitelist` and `blacklist` are the older names of `include` and `exclude`.
const OPTIONS: &[&str] =
    &["include", "exclude", "renames", "whitelist", "blacklist", NULL_DEFAULTS, Kind::MISSING_FIELDS];
pub const KIND: Kind =
    Kind { name: "ReplaceField", package: KAFKA, has_parts: true, options: OPTIONS, parse };

#[derive(Debug)]
struct ReplaceField {
    part: Part,
    /// If this is empty, every field is included.
    include: Vec<String>,
    exclude: Vec<String>,
    /// Each old name with its new one.
    renames: Vec<(String, String)>,
    requires_fields: bool,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let rename = |entry: &String| match entry.split(':').collect::<Vec<_>>()[..] {
        [old, new] if !old.is_empty() && !new.is_empty() => Ok((old.to_owned(), new.to_owned())),
        _ => Err(BadOption::new("renames", "has an entry that cannot be used", "Write each as old:new.")),
    };
    Ok(Arc::new(ReplaceField {
        part,
        include: [options.list("include"), options.list("whitelist")].concat(),
        exclude: [options.list("exclude"), options.list("blacklist")].concat(),
        renames: options.list("renames").iter().map(rename).collect::<Result<_, _>>()?,
        requires_fields: requires_fields(options)?,
    }))
}

impl Transform for ReplaceField {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        if self.requires_fields {
            check_hidden_fields(&self.exclude, record, self.part)?;
        }
        record.reshape(self.part, place, |whole| {
            let mut fields = whole.fields()?;
            fields.retain(|(name, _)| !self.hides(name));
            for (name, _) in &mut fields {
                if let Some((_, new)) = self.renames.iter().rfind(|(old, _)| old == name) {
                    name.clone_from(new);
                }
            }
            Typed::record(&whole.schema, fields)
        })
    }

    fn hides_fields_of(&self) -> Option<Part> {
        (!self.include.is_empty() || !self.exclude.is_empty()).then_some(self.part)
    }

    fn hides(&self, field: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name == field);
        is_in(&self.exclude) || (!self.include.is_empty() && !is_in(&self.include))
    }
}
