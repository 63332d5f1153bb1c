//! JSON Schema. Its files are first joined into one document, so the validator never has anything to fetch.

pub mod model;

use jsonschema::error::ValidationErrorKind as Kind;
use jsonschema::{Draft, ValidationError};
use outfall_core::json::{Violation, check_limits, not_json};
use outfall_core::text::{printable, quoted};
use serde_json::{Map, Value};

use crate::model::Model;
use crate::schema::{DocumentCollector, parse_json};

/// Keywords whose values are data, and those whose values hold schemas by name.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
const BY_NAME: [&str; 6] =
    ["properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"];

/// The validator may recurse for each.
const MAX_REFERENCES: usize = 500;

pub struct Validator {
    inner: jsonschema::Validator,
    /// With the other files under `definitions`.
    pub whole: Value,
}

pub fn parse(text: &str, shelf: &mut DocumentCollector<'_>) -> Result<(Validator, Model), String> {
    let mut others = Map::new();
    let mut whole = join(text, "", shelf, &mut others)?;
    if let Some(root) = whole.as_object_mut().filter(|_| !others.is_empty()) {
        let definitions = root.entry("definitions").or_insert_with(|| Map::new().into());
        definitions.as_object_mut().ok_or("its \"definitions\" are not an object")?.extend(others);
    }
    // Draft 7 is what registries assume.
    let mut options = jsonschema::options().offline().should_validate_formats(true);
    if whole.get("$schema").is_none() {
        options = options.with_draft(Draft::Draft7);
    }
    let mut count = 0;
    each_reference(&mut whole, &mut |_| {
        count += 1;
        if count > MAX_REFERENCES { Err(format!("it has more than {MAX_REFERENCES} $refs")) } else { Ok(()) }
    })?;
    let model = model::of(&whole)?;
    let inner = options.build(&whole).map_err(|error| {
        format!(
            "at {}, {}",
            quoted(error.instance_path().as_str()),
            printable(error.masked().to_string().as_bytes())
        )
    })?;
    Ok((Validator { inner, whole }, model))
}

fn key_of(file: &str) -> String {
    let plain = |byte: u8| {
        if byte.is_ascii_alphanumeric() || byte == b'.' {
            char::from(byte).into()
        } else {
            format!("_{byte:02x}")
        }
    };
    format!("file.{}", file.bytes().map(plain).collect::<String>())
}

/// The document, with each `$ref` leading to where its target stands in the whole. It will itself stand at `place`.
fn join(
    text: &str,
    place: &str,
    shelf: &mut DocumentCollector<'_>,
    others: &mut Map<String, Value>,
) -> Result<Value, String> {
    let mut document = parse_json(text)?;
    let id = document.as_object_mut().and_then(|root| root.remove("$id"));
    let id = id.as_ref().and_then(Value::as_str).map(|id| id.trim_end_matches('#'));
    each_reference(&mut document, &mut |reference| {
        let (spelt, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        // A file beside this one may be named by the address that it has beside this one's.
        let folder = id.and_then(|id| id.get(..=id.rfind('/')?));
        let name = shelf.resolve(folder.and_then(|folder| spelt.strip_prefix(folder)).unwrap_or(spelt));
        let base = match name {
            _ if spelt.is_empty() || Some(spelt) == id || name.as_deref() == Some(shelf.current()) => {
                place.to_owned()
            }
            None => {
                return Err(format!(
                    "its $ref {} leads out of its folder, and nothing is fetched from there. Put a copy beside it",
                    quoted(spelt)
                ));
            }
            Some(name) => {
                let place = format!("/definitions/{}", key_of(&name));
                if !shelf.refer(spelt, &name) {
                    let mut other = join(&shelf.open(&name)?, &place, shelf, others)?;
                    other.as_object_mut().map(|root| root.remove("$schema"));
                    others.insert(key_of(&name), other);
                    shelf.close();
                    shelf.refer(spelt, &name);
                }
                place
            }
        };
        *reference = if fragment.is_empty() || fragment.starts_with('/') {
            format!("#{base}{fragment}")
        } else {
            format!("#{fragment}")
        };
        Ok(())
    })?;
    Ok(document)
}

fn each_reference(
    schema: &mut Value,
    visit: &mut dyn FnMut(&mut String) -> Result<(), String>,
) -> Result<(), String> {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => {
            return schemas.iter_mut().try_for_each(|schema| each_reference(schema, visit));
        }
        _ => return Ok(()),
    };
    keywords.iter_mut().try_for_each(|(keyword, value)| match value {
        Value::String(reference) if keyword == "$ref" => visit(reference),
        Value::Object(schemas) if BY_NAME.contains(&&**keyword) => {
            schemas.values_mut().try_for_each(|schema| each_reference(schema, visit))
        }
        _ if DATA.contains(&&**keyword) => Ok(()),
        _ => each_reference(value, visit),
    })
}

impl Validator {
    pub fn check(&self, payload: &[u8]) -> Result<(), Violation> {
        check_limits(payload)?;
        let value: Value = serde_json::from_slice(payload).map_err(|error| not_json(&error))?;
        self.inner.validate(&value).map_err(|error| breach(&error))
    }

    pub fn placed_at(&self, place: &str) -> Value {
        let mut whole = self.whole.clone();
        let _ = each_reference(&mut whole, &mut |reference| {
            if reference == "#" || reference.starts_with("#/") {
                reference.insert_str(1, place);
            }
            Ok(())
        });
        whole
    }
}

/// The validator's own messages quote the value.
fn breach(error: &ValidationError<'_>) -> Violation {
    let inner = match error.kind() {
        Kind::Required { property } => Violation::missing(property.as_str().unwrap_or_default()),
        Kind::AdditionalProperties { unexpected } | Kind::UnevaluatedProperties { unexpected } => {
            Violation::unknown(unexpected.first().map_or("", |name| name), [])
        }
        kind => Violation::new(format!(
            "breaks the rule {} at {}",
            quoted(kind.keyword()),
            quoted(format!("#{}", error.schema_path()))
        )),
    };
    Violation { path: format!("{}{}", masked(error), inner.path), ..inner }
}

/// The error's place, with `*` for each step that is no index and that the schema does not name, since a map's keys are data.
fn masked(error: &ValidationError<'_>) -> String {
    let named = error.evaluation_path().as_str();
    let is_shown = |step: &&str| {
        step.parse::<u16>().is_ok() && named.contains("tems")
            || named.contains(&format!("/properties/{step}/"))
    };
    error
        .instance_path()
        .as_str()
        .split('/')
        .skip(1)
        .map(|step| format!("/{}", Some(step).filter(is_shown).unwrap_or("*")))
        .collect()
}
