//! Writes a Kafka Connect schema as the JSON Schema that Confluent's `JsonSchemaData` makes of it.

use serde_json::{Map, Value, json};

use crate::capture::typed::{DECIMAL, Schema};

pub fn text(schema: &Schema, is_lossy: bool) -> String {
    convert(schema, is_lossy).to_string()
}

fn convert(schema: &Schema, is_lossy: bool) -> Value {
    let (kind, connect_type) = match schema.kind {
        "int8" | "int16" | "int32" | "int64" => ("integer", Some(schema.kind)),
        "float" => ("number", Some("float32")),
        "double" => ("number", Some("float64")),
        // Confluent declares a decimal to be a number, although it writes base64.
        "bytes" if is_lossy && schema.name.as_deref() == Some(DECIMAL) => ("number", Some("bytes")),
        "bytes" => ("string", Some("bytes")),
        "struct" => ("object", None),
        "map" => ("object", Some("map")),
        kind => (kind, None),
    };
    let property = |(index, (name, field)): (usize, &(String, Schema))| {
        let mut property = convert(field, is_lossy);
        property["connect.index"] = index.into();
        (name.clone(), property)
    };
    let properties = Map::from_iter(schema.fields.iter().enumerate().map(property));
    let parameters =
        Map::from_iter(schema.parameters.iter().map(|(name, text)| (name.to_string(), json!(text))));
    let members = [
        ("type", Some(kind.into())),
        ("connect.type", connect_type.map(Value::from)),
        (
            if schema.kind == "map" { "additionalProperties" } else { "items" },
            schema.items.as_ref().map(|items| convert(items, is_lossy)),
        ),
        ("properties", (!properties.is_empty()).then(|| properties.into())),
        ("title", schema.name.as_deref().map(Value::from)),
        ("description", schema.doc.map(Value::from)),
        ("connect.version", schema.version.map(Value::from)),
        ("connect.parameters", (!parameters.is_empty()).then(|| parameters.into())),
        ("default", schema.default.as_ref().and_then(|json| serde_json::from_slice(json).ok())),
    ];
    let present = Map::from_iter(members.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    if schema.is_optional { json!({ "oneOf": [{ "type": "null" }, present] }) } else { present.into() }
}
