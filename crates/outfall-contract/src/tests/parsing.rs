//! Tests the errors of schemas that cannot be used, and the selection of a Protobuf message.

use super::schemas::parse;
use crate::{Format, wire};

#[test]
fn a_schema_that_cannot_be_used_says_why() {
    let deep = format!("syntax = \"proto3\"; // }}}}\n{}", "message A {".repeat(100_000));
    for (format, text, expected) in [
        (
            Format::Avro,
            r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "Money"}]}"#,
            "refers to \"Money\", which is absent",
        ),
        (
            Format::Avro,
            r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "int", "default": "x"}]}"#,
            "default of the field \"a\"",
        ),
        (
            Format::Avro,
            r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "R", "default": {}}]}"#,
            "takes too long",
        ),
        (
            Format::Avro,
            r#"{"type": "record", "name": "R", "fields": [{"name": "a", "type": "long", "logicalType": "date"}]}"#,
            "Move it inside",
        ),
        (Format::Avro, r#"{"type": "record", "name": "R", "fields": [7]}"#, "illegal name"),
        (Format::Avro, r#"["int", "int"]"#, "twice"),
        (Format::Json, r#"{"$ref": "https://127.0.0.1:1/a.json"}"#, "leads out of its folder"),
        (Format::Json, r#"{"$ref": "../a.json"}"#, "leads out of its folder"),
        (Format::Json, r#"{"$ref": "/etc/a.json"}"#, "leads out of its folder"),
        (Format::Json, r#"{"$ref": "loop.json"}"#, "refers back to it"),
        (Format::Json, r##"{"anyOf": [{"$ref": "#"}]}"##, "in a circle"),
        (Format::Json, r#"{"type": "money"}"#, "at \"/type\""),
        (Format::Protobuf, "syntax = \"proto3\";\nmessage M { Money a = 1; }", "root:2:13"),
        (Format::Protobuf, &deep, "nests deeper"),
    ] {
        let files = [
            ("loop.json", r#"{"items": {"$ref": "back.json"}}"#),
            ("back.json", r#"{"items": {"$ref": "loop.json"}}"#),
        ];
        let why = parse(format, text, &files).unwrap_err();
        assert!(why.contains(expected), "{text:.100}: {why}");
    }
}

#[test]
fn a_message_is_found_by_its_index_among_the_declared_messages() {
    let text = r#"syntax = "proto3"; package p;
        enum E { Z = 0; }
        message A {}
        message B { map<string, int32> m = 1; message C {} }"#;
    let file = parse(Format::Protobuf, text, &[]).unwrap();
    for (name, header) in [("A", "000000000700"), ("p.B", "00000000070202"), ("B.C", "0000000007040200")] {
        let mut out = Vec::new();
        wire::write_header(7, file.with_message_named(name).unwrap().message_path(), &mut out);
        assert_eq!(hex::encode(&out), header);
        let path = wire::read_message_path(&mut wire::read_schema_id(&out).unwrap().1).unwrap();
        assert!(file.with_message_at(&path).unwrap().record_name().unwrap().ends_with(name));
    }
}
