//! Kafka Connect's schemas, as its JSON converter writes them.

use super::datum::write_json_text;

/// The start of the names of Kafka Connect's own logical types.
pub const CONNECT_TYPES: &str = "org.apache.kafka.connect.data.";
pub const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schema {
    /// The name of the type in JSON, such as `int32`, `array` or `struct`.
    pub kind: &'static str,
    pub is_optional: bool,
    pub name: Option<String>,
    pub version: Option<i32>,
    pub doc: Option<&'static str>,
    pub parameters: Vec<(&'static str, String)>,
    /// The default value, as JSON text.
    pub default: Option<Vec<u8>>,
    /// The schema of an array's elements, or of a map's values.
    pub items: Option<Box<Schema>>,
    /// The name and the schema of each field of a struct.
    pub fields: Vec<(String, Schema)>,
}

impl Schema {
    /// An optional schema of this type.
    pub fn of(kind: &'static str) -> Schema {
        Schema { kind, is_optional: true, ..Schema::default() }
    }

    /// The schema of a logical type, which is a named use of the type `kind`.
    pub fn logical(kind: &'static str, name: String) -> Schema {
        Schema { name: Some(name), version: Some(1), ..Schema::of(kind) }
    }

    /// The schema of one of Kafka Connect's own logical types, such as `Date`.
    pub fn connect(kind: &'static str, name: &str) -> Schema {
        Schema::logical(kind, format!("{CONNECT_TYPES}{name}"))
    }

    /// The schema of a map whose keys are text.
    pub fn map(values: Schema) -> Schema {
        Schema { items: Some(Box::new(values)), ..Schema::of("map") }
    }

    pub fn array(items: Schema) -> Schema {
        Schema { items: Some(Box::new(items)), ..Schema::of("array") }
    }

    /// The schema of a struct.
    pub fn record(name: Option<String>, fields: Vec<(String, Schema)>) -> Schema {
        Schema { name, fields, ..Schema::of("struct") }
    }

    pub fn required(self) -> Schema {
        Schema { is_optional: false, ..self }
    }

    /// Adds a parameter.
    pub fn with(mut self, parameter: &'static str, value: impl ToString) -> Schema {
        self.parameters.push((parameter, value.to_string()));
        self
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(other, _)| *other == name).map(|(_, value)| &**value)
    }

    pub fn with_fields(self, fields: impl IntoIterator<Item = (&'static str, Schema)>) -> Schema {
        Schema {
            fields: fields.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect(),
            ..self
        }
    }

    /// Returns `{"schema":...,"payload":`, the text before a value that includes its schema. The caller must
    /// write the value and the closing `}`.
    pub fn preamble(&self) -> Vec<u8> {
        let mut out = b"{\"schema\":".to_vec();
        self.write(None, &mut out);
        out.extend_from_slice(b",\"payload\":");
        out
    }

    /// Appends the schema as JSON. `field` is its name in the enclosing struct, if there is one.
    fn write(&self, field: Option<&str>, out: &mut Vec<u8>) {
        write_string(out, "{\"type\":", Some(self.kind));
        if let Some(items) = &self.items {
            if self.kind == "map" {
                out.extend_from_slice(b",\"keys\":");
                Schema::of("string").required().write(None, out);
            }
            out.extend_from_slice(if self.kind == "map" { b",\"values\":" } else { b",\"items\":" });
            items.write(None, out);
        } else if self.kind == "struct" {
            out.extend_from_slice(b",\"fields\":[");
            for (index, (name, schema)) in self.fields.iter().enumerate() {
                if index > 0 {
                    out.push(b',');
                }
                schema.write(Some(name), out);
            }
            out.push(b']');
        }
        out.extend_from_slice(if self.is_optional { b",\"optional\":true" } else { b",\"optional\":false" });
        write_string(out, ",\"name\":", self.name.as_deref());
        if let Some(version) = self.version {
            out.extend_from_slice(format!(",\"version\":{version}").as_bytes());
        }
        write_string(out, ",\"doc\":", self.doc);
        for (index, (name, value)) in self.parameters.iter().enumerate() {
            write_string(out, if index == 0 { ",\"parameters\":{" } else { "," }, Some(name));
            write_string(out, ":", Some(value));
        }
        if !self.parameters.is_empty() {
            out.push(b'}');
        }
        if let Some(default) = &self.default {
            out.extend_from_slice(b",\"default\":");
            out.extend_from_slice(default);
        }
        write_string(out, ",\"field\":", field);
        out.push(b'}');
    }
}

/// Writes `prefix` and then `value` as a JSON string. Writes nothing if `value` is `None`.
fn write_string(out: &mut Vec<u8>, prefix: &str, value: Option<&str>) {
    if let Some(value) = value {
        out.extend_from_slice(prefix.as_bytes());
        write_json_text(value.as_bytes(), out);
    }
}
