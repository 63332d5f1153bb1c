//! Validates payloads against a JSON Schema, and reports a violation without quoting any of the payload's values.

use jsonschema::error::ValidationErrorKind;
use jsonschema::{Draft, ValidationError};
use outfall_core::json::{Violation, check_limits, not_json};
use outfall_core::text::{printable, quoted};
use serde_json::Value;

use super::{bundle, model};
use crate::documents::DocumentCollector;
use crate::model::Model;

pub struct Validator {
    compiled: jsonschema::Validator,
    /// The schema as one document, with its other files under `definitions`.
    bundled: Value,
}

pub fn parse(text: &str, documents: &mut DocumentCollector<'_>) -> Result<(Validator, Model), String> {
    let bundled = bundle::bundle(text, documents)?;
    // The model comes first, because building it refuses references that the validator would follow forever.
    let model = model::build(&bundled)?;
    let mut options = jsonschema::options().offline().should_validate_formats(true);
    if bundled.get("$schema").is_none() {
        // Registries assume draft 7 for a schema that does not name its draft.
        options = options.with_draft(Draft::Draft7);
    }
    let compiled = options.build(&bundled).map_err(|error| {
        let location = quoted(error.instance_path().as_str());
        format!("at {location}, {}", printable(error.masked().to_string().as_bytes()))
    })?;
    Ok((Validator { compiled, bundled }, model))
}

impl Validator {
    pub fn validate(&self, payload: &[u8]) -> Result<(), Violation> {
        check_limits(payload)?;
        let value: Value = serde_json::from_slice(payload).map_err(|error| not_json(&error))?;
        self.compiled.validate(&value).map_err(|error| to_violation(&error))
    }

    pub fn title(&self) -> Option<&str> {
        self.bundled["title"].as_str()
    }

    /// Returns the bundled schema, ready to embed in another document at the JSON pointer `location`.
    pub fn embedded_at(&self, location: &str) -> Value {
        let mut bundled = self.bundled.clone();
        bundle::relocate(&mut bundled, location);
        bundled
    }
}

/// Describes an error by its keyword and its path, because the jsonschema crate's own messages quote the value.
fn to_violation(error: &ValidationError<'_>) -> Violation {
    let violation = match error.kind() {
        ValidationErrorKind::Required { property } => {
            Violation::missing(property.as_str().unwrap_or_default())
        }
        ValidationErrorKind::AdditionalProperties { unexpected }
        | ValidationErrorKind::UnevaluatedProperties { unexpected } => {
            Violation::unknown(unexpected.first().map_or("", String::as_str), [])
        }
        kind => {
            let location = format!("#{}", error.schema_path());
            Violation::new(format!("breaks the rule {} at {}", quoted(kind.keyword()), quoted(location)))
        }
    };
    Violation { path: format!("{}{}", masked_path(error), violation.path), ..violation }
}

/// Returns the path of the invalid value. A map's keys are payload data, so a segment becomes `*` unless it is
/// an array index or a property that the schema names. An example is `/sums/0/*`.
fn masked_path(error: &ValidationError<'_>) -> String {
    let keywords = error.evaluation_path().as_str();
    // This matches `items`, and also `prefixItems`, `additionalItems` and the like.
    let is_within_array = keywords.contains("tems");
    let mut path = String::new();
    for segment in error.instance_path().as_str().split('/').skip(1) {
        let is_index = is_within_array && segment.parse::<u16>().is_ok();
        let is_property = keywords.contains(&format!("/properties/{segment}/"));
        path.push('/');
        path.push_str(if is_index || is_property { segment } else { "*" });
    }
    path
}
