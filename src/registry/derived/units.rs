//! Finds a field whose numbers mean something else in a new Avro schema.
//!
//! A registry accepts `numeric(12, 4)` after `numeric(12, 2)`, because both are bytes. A consumer that reads with its own
//! schema then takes 1.50 for 150.00. The same holds for a timestamp whose unit changes from milliseconds to microseconds,
//! and for a decimal that becomes text, since Avro reads bytes as a string.

use std::collections::BTreeMap;

use outfall_core::text::{printable, quoted};
use serde_json::Value;

/// Returns a clause about the first such field.
pub fn find_change(old_text: &str, new_text: &str) -> Option<String> {
    let new = units(new_text);
    units(old_text).into_iter().find_map(|(path, old_unit)| {
        let old_unit = old_unit?;
        let new_unit = new.get(&path)?.as_deref().unwrap_or("a value without a unit");
        // An envelope defines its row under `before`, and `after` only refers to that.
        let field = quoted(path.trim_start_matches("/before/").trim_start_matches('/'));
        let change = format!("{old_unit} to {new_unit}");
        (old_unit != new_unit)
            .then(|| format!("the field {field} changes from {}", printable(change.as_bytes())))
    })
}

/// Returns the path of each field, with its unit if it has one.
fn units(text: &str) -> BTreeMap<String, Option<String>> {
    let mut units = BTreeMap::new();
    collect(&serde_json::from_str(text).unwrap_or_default(), "", &mut units);
    units
}

fn collect(schema: &Value, path: &str, units: &mut BTreeMap<String, Option<String>>) {
    let unit = units.entry(path.to_owned()).or_default();
    let name = schema["connect.name"].as_str().and_then(|name| name.rsplit('.').next());
    match (schema["type"].as_str(), &schema["scale"], name) {
        (Some("bytes"), Value::Number(scale), _) => *unit = Some(format!("the scale {scale}")),
        (Some("int" | "long"), _, Some(name)) => *unit = Some(name.to_owned()),
        _ => {}
    }
    for branch in schema.as_array().into_iter().flatten().chain(schema.get("items")) {
        collect(branch, path, units);
    }
    for field in schema["fields"].as_array().into_iter().flatten() {
        collect(&field["type"], &format!("{path}/{}", field["name"].as_str().unwrap_or_default()), units);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn another_scale_or_time_unit_is_found() {
        let row =
            |kind: &Value| json!({ "type": "record", "fields": [{ "name": "n", "type": ["null", kind] }] });
        let decimal = |precision, scale| json!({ "type": "bytes", "precision": precision, "scale": scale });
        let time = |name| json!({ "type": "long", "connect.name": format!("io.debezium.time.{name}") });
        let array = |items| json!({ "type": "array", "items": items });
        for (old, new, expected) in [
            (decimal(9, 2), decimal(12, 2), None),
            (decimal(9, 2), json!("string"), Some("the scale 2 to a value without a unit")),
            (json!("int"), json!("long"), None),
            (decimal(9, 2), decimal(9, 4), Some("the scale 2 to the scale 4")),
            (array(time("Timestamp")), array(time("MicroTimestamp")), Some("Timestamp to MicroTimestamp")),
        ] {
            let expected = expected.map(|change| format!("the field \"n\" changes from {change}"));
            assert_eq!(find_change(&row(&old).to_string(), &row(&new).to_string()), expected);
        }
    }
}
