//! Tests which earlier version an old row may be published with.

use serde_json::{Value, json};

use super::schemas::avro_record;
use crate::{History, Version};

#[test]
fn an_old_payload_gets_the_newest_version_that_misleads_no_reader() {
    let optional = |name: &str| json!({ "name": name, "type": ["null", "long"], "default": null });
    let required = |name: &str, kind: &str| json!({ "name": name, "type": kind });
    let in_unit = |unit: &str| json!({ "name": "a", "type": "long", "x-unit": unit });
    let renamed = [json!([required("a", "long")]), json!([optional("a"), optional("b")])];
    let nullable = [json!([optional("a")]), json!([optional("a"), optional("b")])];
    let used_twice = |name: &str| {
        let shared = json!({ "type": "record", "name": "S", "fields": [optional(name)] });
        json!([{ "name": "one", "type": shared }, { "name": "two", "type": "S" }])
    };
    let unrelated = [json!([optional("a")]), json!([])];
    let status = |symbols: &[&str]| json!([{ "name": "s", "type": { "type": "enum", "name": "S", "symbols": symbols, "default": "X" } }]);
    // Each case has the earlier versions with the oldest first, the present one, a payload, and its version.
    let cases: [(&[Value], _, _, _); 14] = [
        (&nullable, json!([optional("b")]), r#"{"a": null}"#, Some(2)),
        (&nullable, json!([optional("b")]), r#"{"a": 0}"#, None),
        (&nullable, json!([{ "name": "b", "type": ["long", "null"], "default": 5 }]), r#"{"a": null}"#, None),
        (&[used_twice("a")], used_twice("b"), r#"{"one": {"a": null}, "two": {"a": 1}}"#, None),
        (&unrelated, json!([optional("b")]), r#"{"a": 1}"#, Some(1)),
        (&unrelated, json!([optional("b")]), r#"{"a": null}"#, Some(1)),
        (&[status(&["X", "A"]), status(&["X"])], status(&["X", "B"]), r#"{"s": "A"}"#, Some(1)),
        (&[status(&["X", "A"]), status(&["X", "A", "B"])], status(&["X", "B"]), r#"{"s": "A"}"#, None),
        (&[json!([optional("a")]), json!([optional("a"), optional("b")])], json!([]), r#"{"a": 1}"#, Some(2)),
        (&renamed, json!([optional("b")]), r#"{"a": 1, "b": 1}"#, Some(2)),
        (&renamed, json!([optional("b")]), r#"{"a": 1}"#, None),
        (&renamed, json!([optional("b")]), r#"{"c": 1}"#, None),
        (&[json!([])], json!([required("s", "string")]), "{}", None),
        (&[json!([in_unit("euros"), optional("b")])], json!([in_unit("cents")]), r#"{"a": 1, "b": 1}"#, None),
    ];
    for (earlier, present, payload, expected) in cases {
        let version =
            |(number, fields): (u32, &Value)| Version { number, id: 0, schema: avro_record(fields.clone()) };
        let mut versions = Vec::from_iter((1..).zip(earlier).map(version));
        versions.reverse();
        let history = History::new(&avro_record(present.clone()), versions);
        let chosen = history.version_for(payload.as_bytes()).map(|version| version.number);
        assert_eq!(chosen, expected, "{payload} for {present}");
    }
}
