//! Writes a Kafka Connect schema as the Avro schema that Confluent's `AvroData` makes of it.
//!
//! The members of each object are in Confluent's order, because a registry recognises a schema by its text.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::names::legal_avro_name;
use crate::capture::typed::{CONNECT_TYPES, DECIMAL, Schema};
use crate::text::quoted;

/// The precision of a decimal whose column declares none.
const DEFAULT_PRECISION: i64 = 64;
const UNNAMED_RECORD: &str = "io.confluent.connect.avro.ConnectDefault";

/// The members of a JSON object, in order. Each value is JSON text.
type Members = Vec<(&'static str, String)>;

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub is_lossy: bool,
    /// The schema has no `connect.*` properties, as with `connect.meta.data=false`.
    pub is_plain: bool,
}

pub fn text(schema: &Schema, style: Style) -> Result<String, String> {
    Writer { style, records: HashMap::new(), unnamed_records: 0 }.write(schema, "")
}

/// The full name of the schema, if it is a record. An optional record is a union, which has no name.
pub fn record_name(schema: &Schema) -> Option<String> {
    (schema.kind == "struct" && !schema.is_optional).then(|| full_name(schema))
}

fn full_name(record: &Schema) -> String {
    let parts = record.name.as_deref().unwrap_or(UNNAMED_RECORD).split('.');
    Vec::from_iter(parts.map(legal_avro_name)).join(".")
}

struct Writer<'a> {
    style: Style,
    unnamed_records: usize,
    /// The records that have been written, by full name. Avro defines each once, and then refers to it by name.
    records: HashMap<String, &'a Schema>,
}

impl<'a> Writer<'a> {
    /// `namespace` is that of the enclosing record.
    fn write(&mut self, schema: &'a Schema, namespace: &str) -> Result<String, String> {
        let present = self.write_present(schema, namespace)?;
        // A field's default must have the type of its union's first branch.
        Ok(match (schema.is_optional, &schema.default) {
            (false, _) => present,
            (true, Some(_)) => format!("[{present},\"null\"]"),
            (true, None) => format!("[\"null\",{present}]"),
        })
    }

    /// Writes the type of the values that are not null.
    fn write_present(&mut self, schema: &'a Schema, namespace: &str) -> Result<String, String> {
        let kind = match schema.kind {
            "int8" | "int16" | "int32" => "int",
            "int64" => "long",
            "struct" => "record",
            kind => kind,
        };
        let mut members = vec![("type", string(kind))];
        if let Some(items) = &schema.items {
            members.push((if kind == "map" { "values" } else { "items" }, self.write(items, namespace)?));
        }
        if kind == "record" {
            let mut full_name = full_name(schema);
            // From the second one on, records without a name are numbered.
            if schema.name.is_none() {
                self.unnamed_records += 1;
                if self.unnamed_records > 1 {
                    full_name += &self.unnamed_records.to_string();
                }
            }
            let (own_namespace, name) = full_name.rsplit_once('.').unwrap_or(("", &full_name));
            match self.records.insert(full_name.clone(), schema) {
                Some(earlier) if earlier.fields != schema.fields => {
                    return Err(format!(
                        "two of its objects would be the Avro record {}",
                        quoted(&full_name)
                    ));
                }
                Some(_) => return Ok(string(if own_namespace == namespace { name } else { &full_name })),
                None => {}
            }
            members.push(("name", string(name)));
            if own_namespace != namespace {
                members.push(("namespace", string(own_namespace)));
            }
            members.push(("fields", self.write_fields(schema, own_namespace)?));
        }
        self.add_properties(schema, &mut members);
        Ok(if members.len() == 1 { string(kind) } else { object(&members) })
    }

    fn write_fields(&mut self, record: &'a Schema, namespace: &str) -> Result<String, String> {
        let mut names = HashSet::new();
        let mut fields = Vec::new();
        for (original, schema) in &record.fields {
            let name = legal_avro_name(original);
            if !names.insert(name.clone()) {
                return Err(format!("two of its fields would have the name {} in Avro", quoted(&name)));
            }
            let mut members = vec![("name", string(&name)), ("type", self.write(schema, namespace)?)];
            let starts_with_null = schema.is_optional && schema.default.is_none();
            let default = default_value(schema).or(starts_with_null.then(|| "null".into()));
            members.extend(default.map(|default| ("default", default)));
            fields.push(object(&members));
        }
        Ok(format!("[{}]", fields.join(",")))
    }

    /// Adds Avro's logical type, and the properties from which Kafka Connect restores its own schema.
    fn add_properties(&self, schema: &Schema, members: &mut Members) {
        let mut logical_type = match schema.name.as_deref().and_then(|name| name.strip_prefix(CONNECT_TYPES))
        {
            Some("Date") => Some("date"),
            Some("Time") => Some("time-millis"),
            Some("Timestamp") => Some("timestamp-millis"),
            _ => None,
        };
        if schema.name.as_deref() == Some(DECIMAL) {
            let number = |name| schema.parameter(name).and_then(|text| text.parse::<i64>().ok());
            let scale = number("scale").unwrap_or(0);
            let precision = number("connect.decimal.precision").unwrap_or(DEFAULT_PRECISION);
            members.extend([("scale", scale.to_string()), ("precision", precision.to_string())]);
            // Postgres allows `numeric(3, 5)` and `numeric(3, -2)`, but some Avro readers reject such a decimal.
            logical_type = (self.style.is_lossy || (0..=precision).contains(&scale)).then_some("decimal");
        }
        let parameters = Vec::from_iter(schema.parameters.iter().map(|(name, text)| (*name, string(text))));
        let properties = [
            ("connect.doc", schema.doc.map(string)),
            ("connect.version", schema.version.map(|version| version.to_string())),
            ("connect.parameters", (!parameters.is_empty()).then(|| object(&parameters))),
            ("connect.default", default_value(schema)),
            ("connect.name", schema.name.as_deref().map(string)),
            ("connect.type", matches!(schema.kind, "int8" | "int16").then(|| string(schema.kind))),
        ];
        if !self.style.is_plain {
            members.extend(properties.into_iter().filter_map(|(name, value)| Some((name, value?))));
        }
        members.extend(logical_type.map(|name| ("logicalType", string(name))));
    }
}

/// Returns the schema's default as Avro writes it, which is one character for each byte of a binary value.
fn default_value(schema: &Schema) -> Option<String> {
    let json = str::from_utf8(schema.default.as_deref()?).ok()?;
    Some(match json {
        _ if schema.kind == "bytes" => {
            let bytes = STANDARD.decode(json.trim_matches('"')).ok()?;
            string(&String::from_iter(bytes.into_iter().map(char::from)))
        }
        // JSON has no number for NaN or an infinity, and some Avro readers reject a string in its place.
        _ if matches!(schema.kind, "float" | "double") && !json.parse().is_ok_and(f64::is_finite) => {
            return None;
        }
        _ => json.to_owned(),
    })
}

fn string(text: &str) -> String {
    Value::from(text).to_string()
}

fn object(members: &Members) -> String {
    let members = Vec::from_iter(members.iter().map(|(name, value)| format!("{}:{value}", string(name))));
    format!("{{{}}}", members.join(","))
}
