//! Makes a step that hides fields fail if one of them is missing, as it is after a column's rename.

use super::kind::Kind;
use super::options::{BadOption, Options};
use super::record::Record;
use crate::capture::derived::Part;
use crate::text::quoted;

/// Reads [`Kind::MISSING_FIELDS`].
pub(super) fn requires_fields(options: &Options<'_>) -> Result<bool, BadOption> {
    options.choose(Kind::MISSING_FIELDS, &[("stop", true), ("ignore", false)])
}

/// Fails unless the record's `part` has each of the fields that are to be hidden.
pub(super) fn check_hidden_fields(hidden: &[String], record: &Record<'_>, part: Part) -> Result<(), String> {
    let content = record.part(part);
    if content.is_null() || record.is_never_written {
        return Ok(());
    }
    let fields = &content.shape.schema.fields;
    match hidden.iter().find(|name| fields.iter().all(|(other, _)| other != *name)) {
        Some(name) => Err(format!(
            "there is no field {}, so its contents may be in another one. To allow that, set `missing_fields = \"ignore\"`",
            quoted(name)
        )),
        None => Ok(()),
    }
}
