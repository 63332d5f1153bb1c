//! Decides whether two texts are the same schema.
//!
//! One Avro schema has many spellings. A registry may reorder its members, a name may include its namespace, and
//! Apicurio's converter registers each nested record under a subject of its own. All of them give the same bytes.

use std::collections::HashMap;

use outfall_core::fault::Fault;
use serde_json::{Map, Value};

use super::super::client::{Registry, SubjectVersion};

/// A schema that refers to more schemas than this equals no other.
const MAX_REFERENCES: usize = 100;

/// A schema in which each record is replaced with its full name, and defined beside it.
#[derive(Debug, Default, PartialEq)]
pub struct Canonical {
    root: Value,
    records: HashMap<String, Value>,
}

impl Canonical {
    /// A JSON Schema has no Avro records, so it stays as it is.
    pub fn parse(text: &str) -> Option<Canonical> {
        let mut canonical = Canonical::default();
        canonical.root = canonical.add(serde_json::from_str(text).ok()?, "");
        Some(canonical)
    }

    /// Adds the records that `schema` defines, and returns it without them. serde_json has limited the depth.
    fn add(&mut self, schema: Value, namespace: &str) -> Value {
        match schema {
            Value::String(name) if !is_primitive(&name) => full_name(&name, namespace).into(),
            Value::Array(branches) => {
                branches.into_iter().map(|branch| self.add(branch, namespace)).collect()
            }
            Value::Object(members) if members.get("type").is_some_and(|kind| kind == "record") => {
                self.add_record(members, namespace).into()
            }
            Value::Object(mut members) => {
                if let Some(items) = members.get_mut("items") {
                    *items = self.add(items.take(), namespace);
                }
                members.into()
            }
            other => other,
        }
    }

    /// Returns the record's full name.
    fn add_record(&mut self, mut members: Map<String, Value>, outer_namespace: &str) -> String {
        let name = members.remove("name").unwrap_or_default();
        let namespace = members.remove("namespace").unwrap_or_default();
        let name =
            full_name(name.as_str().unwrap_or_default(), namespace.as_str().unwrap_or(outer_namespace));
        let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        for field in members.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(kind) = field.get_mut("type") {
                *kind = self.add(kind.take(), namespace);
            }
        }
        self.records.insert(name.clone(), members.into());
        name
    }
}

fn is_primitive(name: &str) -> bool {
    ["null", "boolean", "int", "long", "float", "double", "bytes", "string"].contains(&name)
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}

impl Registry {
    /// Whether a registered version, with the schemas that it refers to, is the schema `wanted`.
    pub(super) fn is_same_schema(&self, version: &SubjectVersion, wanted: &Canonical) -> Result<bool, Fault> {
        let Some(mut found) = Canonical::parse(&version.schema).filter(|found| found.root == wanted.root)
        else {
            return Ok(false);
        };
        let mut unread = version.references.clone().unwrap_or_default();
        for _ in 0..MAX_REFERENCES {
            unread.retain(|reference| !found.records.contains_key(&reference.name));
            let Some(reference) = unread.pop() else { return Ok(found == *wanted) };
            if !wanted.records.contains_key(&reference.name) {
                break;
            }
            let imported = self.imported_version(&version.subject, &reference)?;
            found.add(serde_json::from_str(&imported.schema).unwrap_or_default(), "");
            unread.extend(imported.references.into_iter().flatten());
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_spelling_of_a_schema_may_differ() {
        let row = r#"{"type":"record","name":"Row","fields":[{"name":"id","type":"int"}]}"#;
        let envelope = |name: &str, before: &str, after: &str| {
            let fields = format!(
                r#"[{{"name":"before","type":["null",{before}]}},{{"type":{after},"name":"after"}}]"#
            );
            Canonical::parse(&format!(r#"{{"type":"record",{name},"fields":{fields}}}"#)).unwrap()
        };
        let short = r#""name":"Envelope","namespace":"shop""#;
        let original = envelope(short, row, "\"Row\"");
        assert_eq!(
            original,
            envelope(r#""name":"shop.Envelope""#, &row.replace("Row", "shop.Row"), "\"shop.Row\"")
        );
        assert_ne!(original, envelope(&short.replace("shop", "bank"), row, "\"Row\""));
        assert_ne!(original, envelope(short, &row.replace("int", "long"), "\"Row\""));
    }
}
