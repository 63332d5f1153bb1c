//! Tests that an edit changes one field, keeps the rest of the text, and gives a schema that can be parsed.

use super::schemas::parse;
use crate::Format;
use crate::edit::{Edit, apply_to_each};

/// Takes the field `a` through a rename to `b`, and compares the text after each edit. Each text is put in place
/// of `@` in `frame`.
#[track_caller]
fn assert_rename(format: Format, frame: &str, [first, later @ ..]: [&str; 4]) {
    let mut text = frame.replace('@', first);
    for (edit, expected) in
        [Edit::AddCopy("b"), Edit::MakeOptionalFor("b"), Edit::RemoveFor("b")].into_iter().zip(later)
    {
        let expected = frame.replace('@', expected);
        assert_eq!(apply_to_each(format, &text, "a", edit), [&*expected], "{edit:?}");
        parse(format, &expected, &[]).unwrap();
        text = expected;
    }
}

#[test]
fn an_avro_copy_keeps_the_attributes_and_takes_over_the_definitions() {
    let frame = r#"{"type": "record", "name": "R", "doc": "é", "fields": [@]}"#;
    let copy = r#"{"name": "b", "type": ["null", "long"], "default": null, "x-unit": "c"}"#;
    let first = r#"{"name": "a", "type": ["long", "null"], "aliases": ["z"], "x-unit": "c"}"#;
    let optional =
        r#"{"name": "a", "type": ["null", "long"], "default": null, "aliases": ["z"], "x-unit": "c"}"#;
    let texts = [
        format!("\n  {first}"),
        format!("\n  {first},\n  {copy}"),
        format!("\n  {optional},\n  {copy}"),
        format!("\n  {copy}"),
    ];
    assert_rename(Format::Avro, frame, texts.each_ref().map(String::as_str));

    let defined =
        r#"{"type": "array", "items": {"type": "enum", "name": "E", "namespace": "n", "symbols": ["X"]}}"#;
    let optional =
        |name: &str, of: &str| format!(r#"{{"name": "{name}", "type": ["null", {of}], "default": null}}"#);
    let first = format!(r#"{{"name": "a", "type": {defined}}}"#);
    let copy = optional("b", r#"{"type": "array", "items": "n.E"}"#);
    let texts = [
        first.clone(),
        format!("{first}, {copy}"),
        format!("{}, {copy}", optional("a", defined)),
        optional("b", defined),
    ];
    assert_rename(Format::Avro, frame, texts.each_ref().map(String::as_str));
}

#[test]
fn a_json_schema_copy_is_not_required_and_gets_the_default_last() {
    let texts = [
        r#""a": {"type": "integer", "default": 1}}, "required": ["a"]"#,
        r#""a": {"type": "integer", "default": 1}, "b": {"type": "integer"}}, "required": ["a"]"#,
        r#""a": {"type": "integer", "default": 1}, "b": {"type": "integer"}}"#,
        r#""b": {"type": "integer", "default": 1}}"#,
    ];
    assert_rename(Format::Json, r#"{"properties": {"c": true, @}"#, texts);
    let texts = [
        r#"["a", "c"], "properties": {"a": true"#,
        r#"["a", "c"], "properties": {"a": true, "b": true"#,
        r#"["c"], "properties": {"a": true, "b": true"#,
        r#"["c"], "properties": {"b": true"#,
    ];
    assert_rename(Format::Json, r#"{"required": @}}"#, texts);
}

#[test]
fn a_protobuf_copy_has_presence_and_a_number_that_is_free() {
    let frame =
        "syntax = \"proto3\";\nmessage M {\n  message N { /* é */ reserved 4 to 6; bool c = 3;\n\t@\n  }\n}";
    for (field, copy) in [
        ("int64 a = 1; // x-unit: é", "optional int64 b = 7; // x-unit: é"),
        (
            "optional .M a = 1 [json_name = 'x', deprecated = true];",
            "optional .M b = 7 [json_name = \"b\", deprecated = true];",
        ),
        ("repeated string a = 1;", "repeated string b = 7;"),
        ("map<string, M> a = 1;", "map<string, M> b = 7;"),
    ] {
        let both = format!("{field}\n\t{copy}");
        assert_rename(
            Format::Protobuf,
            frame,
            [field, &both, &both, &format!("reserved 1; reserved \"a\";\n\t{copy}")],
        );
    }
    let texts = [
        "required int32 a = 1;",
        "required int32 a = 1;\noptional int32 b = 2;",
        "optional int32 a = 1;\noptional int32 b = 2;",
        "reserved 1; reserved \"a\";\noptional int32 b = 2;",
    ];
    assert_rename(Format::Protobuf, "syntax = \"proto2\"; /* é */ message M { @ }", texts);
    let both = "optional int32 a = 1 [default = 5];\noptional int32 b = 2 [default = 5];";
    let last = "reserved 1; reserved \"a\";\noptional int32 b = 2 [default = 5];";
    let texts = ["optional int32 a = 1 [default = 5];", both, both, last];
    assert_rename(Format::Protobuf, "syntax = \"proto2\"; message M { @ }", texts);
}
