//! Tests the verdicts on changes to a schema.

use serde_json::{Value, json};

use super::schemas::{avro_record, decimal, json_schema, logical, proto_message, proto2_message};
use crate::compare::{Verdict, compare, report_changed_defaults};
use crate::{Level, Schema};

/// Summarizes a change as its backward and its forward compatibility, each as `yes`, `no` or `?`. It adds
/// `silent` if a meaning changes.
fn verdicts(old: &Schema, new: &Schema) -> String {
    let difference = compare(old, new, true);
    let word = |level| match difference.verdict(Level::parse(level).unwrap()) {
        Verdict::Compatible => "yes",
        Verdict::CannotTell => "?",
        Verdict::Incompatible => "no",
    };
    let silent = if difference.changes_meaning() { " silent" } else { "" };
    format!("{} {}{silent}", word("backward"), word("forward"))
}

#[test]
fn avro_changes_that_registries_accept_are_reported() {
    let field = |name: &str, avro_type: Value, attributes: Value| {
        let mut field = json!({ "name": name, "type": avro_type });
        field.as_object_mut().unwrap().extend(attributes.as_object().cloned().unwrap_or_default());
        avro_record(json!([field]))
    };
    let long = || json!("long");
    let none = || Value::Null;
    let default_zero = || json!({ "default": 0 });
    for (old, new, expected) in [
        (
            field("importe", long(), default_zero()),
            field("cantidad", long(), default_zero()),
            "yes yes silent",
        ),
        (field("importe", long(), none()), field("cantidad", long(), none()), "no no"),
        (
            field("importe", long(), none()),
            field("cantidad", long(), json!({ "aliases": ["importe"] })),
            "yes no",
        ),
        (
            field("importe", long(), default_zero()),
            field("cantidad", long(), json!({ "aliases": ["importe"] })),
            "yes yes silent",
        ),
        (
            field("a", long(), default_zero()),
            field("b", json!("string"), json!({ "default": "" })),
            "yes yes",
        ),
        (
            field(
                "a",
                json!({ "type": "enum", "name": "S", "symbols": ["OTHER", "PAID"], "default": "OTHER" }),
                none(),
            ),
            field(
                "a",
                json!({ "type": "enum", "name": "S", "symbols": ["OTHER", "SETTLED"], "default": "OTHER" }),
                none(),
            ),
            "yes yes silent",
        ),
        (field("a", decimal(9, 2), none()), field("a", decimal(9, 4), none()), "yes yes silent"),
        (field("a", decimal(9, 2), none()), field("a", decimal(12, 2), none()), "yes yes"),
        (
            field("a", logical("long", "timestamp-millis"), none()),
            field("a", json!(["null", logical("long", "timestamp-micros")]), none()),
            "yes no silent",
        ),
        (
            field("a", long(), json!({ "x-unit": "euros" })),
            field("a", json!({ "type": "long", "x-unit": "cents" }), none()),
            "yes yes silent",
        ),
        (field("a", long(), json!({ "x-unit": "euros" })), field("a", long(), none()), "yes yes silent"),
        (field("a", long(), none()), field("a", long(), json!({ "x-unit": "cents" })), "yes yes"),
    ] {
        assert_eq!(verdicts(&old, &new), expected, "{} to {}", old.document().text, new.document().text);
    }
}

#[test]
fn json_schema_changes_are_judged_by_what_each_side_allows() {
    let object = |properties: Value, required: &[&str], is_open: bool| json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": is_open });
    let text = json!({ "type": "string" });
    let field = |schema: Value| object(json!({ "a": schema }), &[], false);
    let tree = |leaf: &str| json!({ "properties": { "next": { "$ref": "#" }, "leaf": { "type": leaf } } });
    for (old, new, expected) in [
        (object(json!({}), &[], true), object(json!({ "a": text }), &[], true), "no yes"),
        (object(json!({}), &[], false), object(json!({ "a": text }), &[], false), "yes no"),
        (object(json!({}), &[], true), object(json!({ "a": {} }), &[], true), "yes yes"),
        (object(json!({ "a": text }), &["a"], true), object(json!({ "a": text }), &[], true), "yes no"),
        (object(json!({ "a": text }), &[], true), object(json!({ "b": text }), &[], true), "no no silent"),
        (field(json!({ "type": "integer" })), field(json!({ "type": ["number", "null"] })), "yes no"),
        (field(json!({ "enum": [1, 2] })), field(json!({ "enum": [1] })), "no yes"),
        (field(json!({ "const": "x" })), field(text.clone()), "yes no"),
        (field(json!({ "maxLength": 5 })), field(json!({ "maxLength": 9 })), "yes no"),
        (field(json!({ "minimum": 1 })), field(json!({ "exclusiveMinimum": 0 })), "? ?"),
        (field(json!({ "pattern": "a" })), field(json!({ "pattern": "a+" })), "? ?"),
        (field(json!({ "not": text })), field(json!({ "not": { "type": "null" } })), "? ?"),
        (field(json!({ "not": text })), field(json!({ "not": text, "title": "A" })), "yes yes"),
        (
            field(json!({ "type": "object", "if": text })),
            field(json!({ "type": "object", "if": text, "minProperties": 1 })),
            "no yes",
        ),
        (
            field(json!({ "type": "number", "x-unit": "euros" })),
            field(json!({ "type": "number", "x-unit": "cents" })),
            "yes yes silent",
        ),
        (
            field(
                json!({ "type": "object", "additionalProperties": { "type": "number", "x-unit": "euros" } }),
            ),
            field(
                json!({ "type": "object", "additionalProperties": { "type": "number", "x-unit": "cents" } }),
            ),
            "yes yes silent",
        ),
        (
            field(json!({ "anyOf": [{ "type": "null" }, { "type": "number", "x-unit": "euros" }] })),
            field(json!({ "type": ["null", "number"] })),
            "yes yes silent",
        ),
        (
            field(json!({ "allOf": [{ "x-unit": "euros" }, {}] })),
            field(json!({ "allOf": [{ "x-unit": "cents" }, {}] })),
            "? ? silent",
        ),
        (field(json!({ "enum": [1, 2, 3] })), field(json!({ "enum": [1, 2, 3], "maximum": 2 })), "? ?"),
        (field(json!({ "enum": [1, "a"] })), field(json!({ "enum": [1, "a"], "type": "string" })), "no yes"),
        (tree("integer"), tree("number"), "yes no"),
    ] {
        assert_eq!(
            verdicts(&json_schema(old.clone()), &json_schema(new.clone())),
            expected,
            "{old} to {new}"
        );
    }
}

#[test]
fn protobuf_changes_are_judged_by_number() {
    for (old, new, expected) in [
        ("int32 a = 1;", "int32 a = 1; string b = 2;", "yes yes"),
        ("int32 a = 1;", "int64 a = 1;", "yes yes"),
        ("int64 a = 1;", "int32 a = 1;", "yes yes silent"),
        ("int32 a = 1;", "sint32 a = 1;", "no no"),
        ("int32 a = 1;", "repeated int32 a = 1;", "no no"),
        ("int32 a = 1;", "int32 b = 1;", "yes yes silent"),
        ("int32 a = 1;", "int32 a = 2;", "yes yes silent"),
        ("int32 a = 1; // x-unit: euros", "// x-unit: cents\nint32 a = 1;", "yes yes silent"),
        ("enum E { A = 0; B = 1; } E e = 1;", "enum E { B = 0; A = 1; } E e = 1;", "yes yes silent"),
        ("", "message N {}", "yes no"),
        ("oneof o { int32 a = 1; }", "oneof o { int32 a = 1; string b = 2; }", "yes no"),
        ("int32 a = 1; int32 b = 2;", "oneof o { int32 a = 1; int32 b = 2; }", "no yes"),
    ] {
        assert_eq!(verdicts(&proto_message(old), &proto_message(new)), expected, "{old} to {new}");
    }
    assert_eq!(
        compare(&proto_message(""), &json_schema(json!({})), true).verdict(Level::FULL),
        Verdict::Incompatible
    );
}

#[test]
fn every_level_keeps_its_name() {
    assert_eq!(
        Level::NAMES.map(|name| Level::parse(&name.to_lowercase().replace('_', "-")).unwrap().name()),
        Level::NAMES
    );
}

#[test]
fn a_default_must_agree_with_the_newest_version_that_has_one() {
    let avro =
        |kind: Value, default: Value| avro_record(json!([{ "name": "a", "type": kind, "default": default }]));
    let text = |default: &str| avro(json!("string"), json!(default));
    let without_default = |kind: Value| avro_record(json!([{ "name": "a", "type": kind }]));
    let json = |default: i32| json_schema(json!({ "properties": { "a": { "default": default } } }));
    let proto = |option: &str| proto2_message(&format!("optional int32 a = 1 {option};"));
    // Each case has the versions with the new one last, and whether that one is a silent change.
    for (versions, is_silent) in [
        (vec![text("EUR"), text("USD")], true),
        (vec![text("EUR"), without_default(json!("string")), text("USD")], true),
        (vec![text("EUR"), avro_record(json!([])), text("USD")], true),
        (vec![text("EUR"), without_default(json!(["string", "null"]))], true),
        (vec![without_default(json!(["string", "null"])), text("EUR")], true),
        (vec![text("EUR"), text("USD"), text("USD")], false),
        (vec![without_default(json!("string")), text("EUR")], false),
        (vec![avro(json!("int"), json!(1)), avro(json!("double"), json!(1.0))], false),
        (vec![json(1), json(2)], true),
        (vec![proto("[default = 1]"), proto("[default = 2]")], true),
        (vec![proto("[default = 1]"), proto("")], true),
        (vec![proto(""), proto("[default = 0]")], false),
    ] {
        let (new, earlier) = versions.split_last().unwrap();
        let mut differences = Vec::from_iter(earlier.iter().rev().map(|old| compare(old, new, false)));
        report_changed_defaults(&mut differences);
        let texts = Vec::from_iter(versions.iter().map(|version| &version.document().text));
        assert_eq!(differences.iter().any(|it| it.changes_meaning()), is_silent, "{texts:?}");
    }
}
