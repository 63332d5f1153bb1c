//! Builds small schemas for the tests.

use serde_json::{Value, json};

use crate::{Format, Schema};

/// Parses a schema called `root`. `files` has the name and the text of each file that it may refer to.
pub fn parse(format: Format, text: &str, files: &[(&str, &str)]) -> Result<Schema, String> {
    let resolver = |name: &str| match files.iter().find(|(file_name, _)| *file_name == name) {
        Some((_, text)) => Ok(text.to_string()),
        None => Err("is absent".into()),
    };
    Schema::parse(format, "root", text, &resolver)
}

/// An Avro record called `R`.
pub fn avro_record(fields: Value) -> Schema {
    let schema = json!({ "type": "record", "name": "R", "fields": fields });
    parse(Format::Avro, &schema.to_string(), &[]).unwrap()
}

pub fn json_schema(schema: Value) -> Schema {
    parse(Format::Json, &schema.to_string(), &[]).unwrap()
}

/// A Protobuf message called `M`.
pub fn proto_message(body: &str) -> Schema {
    let text =
        format!("syntax = \"proto3\"; import \"google/protobuf/timestamp.proto\"; message M {{\n{body}\n}}");
    parse(Format::Protobuf, &text, &[]).unwrap()
}

/// A proto2 message called `M`.
pub fn proto2_message(body: &str) -> Schema {
    parse(Format::Protobuf, &format!("syntax = \"proto2\"; message M {{ {body} }}"), &[]).unwrap()
}

pub fn logical(base: &str, name: &str) -> Value {
    json!({ "type": base, "logicalType": name })
}

pub fn decimal(precision: u32, scale: u32) -> Value {
    json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
}
