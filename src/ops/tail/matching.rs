//! Compares a key or an id with the text that an operator has typed.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// Whether `found` is `wanted`, in any of the forms that a converter gives it. So `8` matches `"8"`, `{"id":8}` and
/// `Struct{id=8}`, also beside a schema. The values of several columns are joined with commas, as in `8,eu`.
pub fn is_same(wanted: &str, found: Option<&[u8]>) -> bool {
    let Some(found) = found else { return false };
    let is_uuid = wanted.len() == 36 && wanted.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    let equals =
        |text: &[u8]| text == wanted.as_bytes() || (is_uuid && text.eq_ignore_ascii_case(wanted.as_bytes()));
    equals(found)
        || str::from_utf8(found).ok().and_then(plain_values).is_some_and(|plain| equals(plain.as_bytes()))
}

/// Returns the values of a key, without their names and quotes.
fn plain_values(text: &str) -> Option<String> {
    if let Some(fields) = text.strip_prefix("Struct{").and_then(|rest| rest.strip_suffix('}')) {
        let values = fields.split(',').map(|field| field.split_once('=').map_or(field, |(_, value)| value));
        return Some(Vec::from_iter(values).join(","));
    }
    if !text.starts_with(['{', '"']) {
        return None;
    }
    let members = |json| serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok();
    let with_schema = members(text).filter(|outer| outer.len() == 2 && outer.contains_key("schema"));
    let payload = with_schema.and_then(|outer| Some(outer.get("payload").copied()?.get())).unwrap_or(text);
    let mut values =
        members(payload).map_or(vec![payload], |fields| fields.into_values().map(RawValue::get).collect());
    // Each value is a slice of `text`, so this restores the order of the columns.
    values.sort_by_key(|value| value.as_ptr());
    let unquote = |value: &str| serde_json::from_str::<String>(value).unwrap_or_else(|_| value.to_owned());
    Some(Vec::from_iter(values.into_iter().map(unquote)).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_found_in_each_of_its_forms_and_only_there() {
        for (wanted, found, expected) in [
            ("8", "8", true),
            ("8", "\"8\"", true),
            ("8", r#"{"id":8}"#, true),
            (r#"{"id":8}"#, r#"{"id":8}"#, true),
            ("8", r#"{"schema":{"type":"struct"},"payload":{"id":8}}"#, true),
            ("al", r#"{"schema":{"type":"string"},"payload":"al"}"#, true),
            ("8,eu", "Struct{id=8,region=eu}", true),
            ("eu,8", r#"{"region":"eu","id":8}"#, true),
            ("9007199254740993", r#"{"id":9007199254740993}"#, true),
            ("BBE56D9E-A972-4095-A247-4AAB02A36C77", "bbe56d9e-a972-4095-a247-4aab02a36c77", true),
            ("8", r#"{"id":80}"#, false),
            ("8", r#"{"region":"eu","id":8}"#, false),
            ("al", "AL", false),
            ("8", "{8", false),
        ] {
            assert_eq!(is_same(wanted, Some(found.as_bytes())), expected, "{wanted} in {found}");
        }
    }
}
