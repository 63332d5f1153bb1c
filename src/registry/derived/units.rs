//! Finds a field whose numbers mean something else in a new Avro schema.
//!
//! A registry accepts `numeric(12, 4)` after `numeric(12, 2)`, because both are bytes. A consumer that reads with its own
//! schema then takes 1.50 for 150.00. The same holds for a timestamp whose unit changes from milliseconds to microseconds.

use std::collections::BTreeMap;

use outfall_core::text::{printable, quoted};
use serde_json::Value;

/// Returns a clause about the first such field.
pub fn find_change(old_text: &str, new_text: &str) -> Option<String> {
    let old = units(old_text);
    units(new_text).into_iter().find_map(|(path, new_unit)| {
        let old_unit = old.get(&path).filter(|old_unit| **old_unit != new_unit)?;
        // An envelope defines its row under `before`, and `after` only refers to that.
        let field = quoted(path.strip_prefix("/before/").unwrap_or(&path[1.min(path.len())..]));
        Some(format!(
            "the field {field} changes from {} to {}",
            printable(old_unit.as_bytes()),
            printable(new_unit.as_bytes())
        ))
    })
}

/// Returns the unit of each number that has one, by the path of its field.
fn units(text: &str) -> BTreeMap<String, String> {
    let mut units = BTreeMap::new();
    collect(&serde_json::from_str(text).unwrap_or_default(), "", &mut units);
    units
}

fn collect(schema: &Value, path: &str, units: &mut BTreeMap<String, String>) {
    for branch in schema.as_array().into_iter().flatten().chain(schema.get("items")) {
        collect(branch, path, units);
    }
    for field in schema["fields"].as_array().into_iter().flatten() {
        collect(&field["type"], &format!("{path}/{}", field["name"].as_str().unwrap_or_default()), units);
    }
    let name = schema["connect.name"].as_str().and_then(|name| name.rsplit('.').next());
    let unit = match (schema["type"].as_str(), &schema["scale"], name) {
        (Some("bytes"), Value::Number(scale), _) => format!("the scale {scale}"),
        (Some("int" | "long"), _, Some(name)) => name.to_owned(),
        _ => return,
    };
    units.insert(path.to_owned(), unit);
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
            (json!("int"), json!("long"), None),
            (decimal(9, 2), decimal(9, 4), Some("the scale 2 to the scale 4")),
            (array(time("Timestamp")), array(time("MicroTimestamp")), Some("Timestamp to MicroTimestamp")),
        ] {
            let expected = expected.map(|change| format!("the field \"n\" changes from {change}"));
            assert_eq!(find_change(&row(&old).to_string(), &row(&new).to_string()), expected);
        }
    }
}
