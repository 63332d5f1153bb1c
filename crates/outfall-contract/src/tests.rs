use proptest::prelude::*;
use serde_json::{Value, json};

use crate::compare::{Verdict, compare};
use crate::readers::Reader;
use crate::*;

fn parse_with(format: Format, text: &str, files: &[(&str, &str)]) -> Result<Schema, String> {
    let source = |name: &str| {
        files
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, text)| text.to_string())
            .ok_or("is absent".into())
    };
    Schema::parse(format, "root", text, &source)
}

fn record(fields: Value) -> Schema {
    parse_with(Format::Avro, &json!({ "type": "record", "name": "R", "fields": fields }).to_string(), &[])
        .unwrap()
}

fn object(schema: Value) -> Schema {
    parse_with(Format::Json, &schema.to_string(), &[]).unwrap()
}

fn message(body: &str) -> Schema {
    let text =
        format!("syntax = \"proto3\"; import \"google/protobuf/timestamp.proto\"; message M {{\n{body}\n}}");
    parse_with(Format::Protobuf, &text, &[]).unwrap()
}

/// What comes back, or the breach.
fn round_trip(schema: &Schema, payload: &str) -> String {
    let mut body = Vec::new();
    schema
        .encode(payload.as_bytes(), &mut body)
        .map_or_else(|breach| breach.to_string(), |()| schema.decode(&body).unwrap().into())
}

fn logical(base: &str, name: &str) -> Value {
    json!({ "type": base, "logicalType": name })
}

fn decimal(precision: u32, scale: u32) -> Value {
    json!({ "type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale })
}

#[test]
fn avro_values_are_exact_or_refused() {
    let fixed = json!({ "type": "fixed", "name": "F", "size": 4, "logicalType": "decimal", "precision": 9, "scale": 1 });
    for (kind, value, expected) in [
        (json!("long"), "9223372036854775807", "9223372036854775807"),
        (json!("long"), "\"-9007199254740993\"", "-9007199254740993"),
        (json!("long"), "9007199254740993.00", "9007199254740993"),
        (json!("long"), "12e2", "1200"),
        (json!("long"), "9223372036854775808", "must be a whole number of 64 bits"),
        (json!("long"), "1e999999999", "must be a whole number of 64 bits"),
        (json!("int"), "1.5", "must be a whole number of 32 bits"),
        (
            decimal(40, 2),
            "12345678901234567890123456789012345678.9",
            "12345678901234567890123456789012345678.90",
        ),
        (decimal(5, 2), "\"-1.28\"", "-1.28"),
        (decimal(5, 2), "-0.000", "0.00"),
        (decimal(5, 2), "0.005", "has more than 2 decimal places"),
        (decimal(5, 2), "1000", "has more than 5 digits"),
        (fixed, "-0.1", "-0.1"),
        (json!("float"), "1e39", "floating point"),
        (json!("float"), "1234567.89", "without rounding"),
        (json!("float"), "0.100000001", "0.1"),
        (json!("double"), "9007199254740993", "without rounding"),
        (json!("double"), "1e-400", "without rounding"),
        (json!("double"), "0.10000000000000001", "0.1"),
        (json!("double"), "0.00", "0.0"),
        (json!("double"), "\"-Infinity\"", "\"-Infinity\""),
        (json!("bytes"), r#""\\x00ff""#, "\"AP8=\""),
        (json!("string"), r#""\u00e9\n""#, "\"é\\n\""),
        (json!("string"), r#""\ud800""#, "valid Unicode"),
        (logical("string", "uuid"), "\"nope\"", "must be a UUID"),
        (logical("long", "timestamp-micros"), "\"1970-01-01T01:00:00.000001+01:00\"", "1"),
        (logical("long", "timestamp-millis"), "\"1970-01-01T00:00:00.0001Z\"", "finer than"),
        (logical("long", "timestamp-millis"), "\"1970-01-01T00:00:00\"", "with its offset"),
        (logical("long", "local-timestamp-millis"), "\"1970-01-01T00:00:00+01:00\"", "with no offset"),
        (logical("int", "date"), "\"1969-12-31\"", "-1"),
        (logical("int", "time-millis"), "\"00:00:01\"", "1000"),
        (json!(["double", "long"]), "9007199254740993", "9007199254740993"),
        (json!(["long", "string"]), "\"7\"", "\"7\""),
        (json!(["null", "long", "boolean"]), "[]", "must be boolean or long or null"),
        (json!({ "type": "map", "values": "int" }), r#"{"secret": "x"}"#, "\"/v/*\" must be"),
        (
            json!({ "type": "array", "items": ["null", "R"] }),
            r#"[null, {"v": 1}]"#,
            "\"/v/1/v\" must be an array",
        ),
    ] {
        let found =
            round_trip(&record(json!([{ "name": "v", "type": kind }])), &format!("{{\"v\": {value}}}"));
        assert!(
            found == format!("{{\"v\":{expected}}}")
                || (expected.contains(' ') && !found.starts_with('{') && found.contains(expected)),
            "{value}: {found}"
        );
    }
}

#[test]
fn a_field_is_never_dropped_or_made_up() {
    let avro = record(
        json!([{ "name": "amount", "type": "long" }, { "name": "note", "type": ["null", "string"] }, { "name": "tag", "type": "bytes", "default": "\u{ff}" }]),
    );
    let proto = message(
        "int64 amount = 1; oneof how { string card = 2; string iban = 3; } map<int32, bool> flag_set = 4; google.protobuf.Timestamp at = 5;",
    );
    let strict = object(
        json!({ "required": ["amount"], "additionalProperties": false, "properties": { "amount": { "multipleOf": 0.01, "maximum": 50 } } }),
    );
    for (schema, payload, expected) in [
        (&avro, r#"{"amount": 1}"#, r#"{"amount":1,"note":null,"tag":"/w=="}"#),
        (&avro, "{}", "\"/amount\" is missing"),
        (&avro, r#"{"amout": 1}"#, "\"/amout\" is not in the schema, which has \"amount\""),
        (&avro, r#"{"amount": 1, "amount": 2}"#, "\"/amount\" is there twice"),
        (&avro, r#"{"amount": 4111"#, "the payload is not JSON that can be read, from line 1, column 15"),
        (
            &proto,
            r#"{"amount": 9007199254740993.0, "flagSet": {"2": true, "1": false}}"#,
            r#"{"amount":9007199254740993,"flag_set":{"1":false,"2":true}}"#,
        ),
        (&proto, r#"{"card": "", "iban": ""}"#, "\"/iban\" is a second member of its oneof"),
        (&proto, r#"{"at": "4111"}"#, "\"/at\" must be a google.protobuf.Timestamp in its JSON form"),
        (&proto, r#"{"x": 1}"#, "\"/x\" is not in the schema"),
        (&strict, r#"{"amount":  19.99}"#, r#"{"amount":  19.99}"#),
        (
            &strict,
            r#"{"amount": 4111}"#,
            "\"/amount\" breaks the rule \"maximum\" at \"#/properties/amount/maximum\"",
        ),
        (&strict, r#"{"amount": 1, "x": 2}"#, "\"/x\" is not in the schema"),
        (&strict, "{}", "\"/amount\" is missing"),
    ] {
        assert_eq!(round_trip(schema, payload), expected);
    }
}

#[test]
fn what_is_past_a_limit_is_refused_before_it_is_worked_on() {
    let twin =
        |name: &str| json!({ "type": "record", "name": name, "fields": [{ "name": "v", "type": "R" }] });
    let forking = record(json!([{ "name": "v", "type": [twin("A"), twin("B"), twin("C")] }]));
    let nest = |depth: usize| format!("{}1{}", "{\"v\":".repeat(depth), "}".repeat(depth));
    assert!(round_trip(&forking, &nest(64)).contains("takes too long"));
    for schema in [forking, object(json!({})), message("M v = 1;")] {
        assert_eq!(round_trip(&schema, &nest(1_000_000)), "the payload nests deeper than 64 levels");
        assert_eq!(round_trip(&schema, &" ".repeat(33 << 20)), "the payload is larger than 32 MiB");
    }
    assert_eq!(round_trip(&object(json!({})), &format!("\"{}\"", "[".repeat(100))).len(), 102);
    let link =
        |at: usize| (format!("d{at}"), json!({ "not": { "$ref": format!("#/definitions/d{}", at + 1) } }));
    let chain = serde_json::Map::from_iter((0..498).map(link).chain([("d498".into(), json!({}))]));
    assert_eq!(round_trip(&object(json!({ "$ref": "#/definitions/d0", "definitions": chain })), "1"), "1");
    let map = object(
        json!({ "properties": { "sums": { "items": { "additionalProperties": { "type": "number" } } } } }),
    );
    assert!(round_trip(&map, r#"{"sums": [{"ES91": "x"}]}"#).starts_with("\"/sums/0/*\" breaks"));
    let nulls = record(json!([{ "name": "v", "type": { "type": "array", "items": "null" } }]));
    assert_eq!(nulls.decode(&[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]), None);
}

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
        let why = parse_with(format, text, &files).unwrap_err();
        assert!(why.contains(expected), "{text:.100}: {why}");
    }
}

#[test]
fn a_message_is_found_by_its_place_among_the_declared_ones() {
    let file = parse_with(Format::Protobuf, "syntax = \"proto3\"; package p; enum E { Z = 0; } message A {} message B { map<string, int32> m = 1; message C {} }", &[]).unwrap();
    for (name, head) in [("A", "000000000700"), ("p.B", "00000000070202"), ("B.C", "0000000007040200")] {
        let mut out = Vec::new();
        wire::write_head(7, file.with_message(Ok(name)).unwrap().message_path(), &mut out);
        assert_eq!(hex::encode(&out), head);
        let path = wire::read_path(&mut wire::read_id(&out).unwrap().1).unwrap();
        assert!(file.with_message(Err(&path)).unwrap().record_name().unwrap().ends_with(name));
    }
}

/// Backward and forward, each as yes, no or ?, and then whether a meaning changes.
fn verdicts(old: &Schema, new: &Schema) -> String {
    let difference = compare(old, new, true);
    let word = |name| ["yes", "?", "no"][difference.verdict(Level::parse(name).unwrap()) as usize];
    format!(
        "{} {}{}",
        word("backward"),
        word("forward"),
        if difference.silent.is_empty() { "" } else { " silent" }
    )
}

#[test]
fn avro_changes_that_registries_let_through_are_told() {
    let field = |name: &str, kind: Value, more: Value| {
        let mut field = json!({ "name": name, "type": kind });
        field.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        record(json!([field]))
    };
    let (long, none, zero) = (|| json!("long"), || Value::Null, || json!({ "default": 0 }));
    for (old, new, expected) in [
        (field("importe", long(), zero()), field("cantidad", long(), zero()), "yes yes silent"),
        (field("importe", long(), none()), field("cantidad", long(), none()), "no no"),
        (
            field("importe", long(), none()),
            field("cantidad", long(), json!({ "aliases": ["importe"] })),
            "yes no",
        ),
        (
            field("importe", long(), zero()),
            field("cantidad", long(), json!({ "aliases": ["importe"] })),
            "yes yes silent",
        ),
        (field("a", long(), zero()), field("b", json!("string"), json!({ "default": "" })), "yes yes"),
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
    let of = |properties: Value, required: &[&str], is_open: bool| json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": is_open });
    let (text, a) = (json!({ "type": "string" }), |schema: Value| of(json!({ "a": schema }), &[], false));
    let tree = |leaf: &str| json!({ "properties": { "next": { "$ref": "#" }, "leaf": { "type": leaf } } });
    for (old, new, expected) in [
        (of(json!({}), &[], true), of(json!({ "a": text }), &[], true), "no yes"),
        (of(json!({}), &[], false), of(json!({ "a": text }), &[], false), "yes no"),
        (of(json!({}), &[], true), of(json!({ "a": {} }), &[], true), "yes yes"),
        (of(json!({ "a": text }), &["a"], true), of(json!({ "a": text }), &[], true), "yes no"),
        (of(json!({ "a": text }), &[], true), of(json!({ "b": text }), &[], true), "no no silent"),
        (a(json!({ "type": "integer" })), a(json!({ "type": ["number", "null"] })), "yes no"),
        (a(json!({ "enum": [1, 2] })), a(json!({ "enum": [1] })), "no yes"),
        (a(json!({ "const": "x" })), a(text.clone()), "yes no"),
        (a(json!({ "maxLength": 5 })), a(json!({ "maxLength": 9 })), "yes no"),
        (a(json!({ "minimum": 1 })), a(json!({ "exclusiveMinimum": 0 })), "? ?"),
        (a(json!({ "pattern": "a" })), a(json!({ "pattern": "a+" })), "? ?"),
        (a(json!({ "not": text })), a(json!({ "not": { "type": "null" } })), "? ?"),
        (a(json!({ "not": text })), a(json!({ "not": text, "title": "A" })), "yes yes"),
        (
            a(json!({ "type": "object", "if": text })),
            a(json!({ "type": "object", "if": text, "minProperties": 1 })),
            "no yes",
        ),
        (
            a(json!({ "type": "number", "x-unit": "euros" })),
            a(json!({ "type": "number", "x-unit": "cents" })),
            "yes yes silent",
        ),
        (
            a(json!({ "anyOf": [{ "type": "null" }, { "type": "number", "x-unit": "euros" }] })),
            a(json!({ "type": ["null", "number"] })),
            "yes yes silent",
        ),
        (
            a(json!({ "allOf": [{ "x-unit": "euros" }, {}] })),
            a(json!({ "allOf": [{ "x-unit": "cents" }, {}] })),
            "? ? silent",
        ),
        (a(json!({ "enum": [1, 2, 3] })), a(json!({ "enum": [1, 2, 3], "maximum": 2 })), "? ?"),
        (a(json!({ "enum": [1, "a"] })), a(json!({ "enum": [1, "a"], "type": "string" })), "no yes"),
        (tree("integer"), tree("number"), "yes no"),
    ] {
        assert_eq!(verdicts(&object(old.clone()), &object(new.clone())), expected, "{old} to {new}");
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
        assert_eq!(verdicts(&message(old), &message(new)), expected, "{old} to {new}");
    }
    assert_eq!(compare(&message(""), &object(json!({})), true).verdict(Level::FULL), Verdict::Incompatible);
}

#[test]
fn a_reader_keeps_all_that_lies_at_or_below_what_it_reads() {
    let order = |fields: Value| {
        record(
            json!([{ "name": "lines", "type": { "type": "array", "items": { "type": "record", "name": "L", "fields": fields } } }]),
        )
    };
    let old = order(json!([{ "name": "sku", "type": "string" }, { "name": "count", "type": "int" }]));
    let new = order(json!([{ "name": "count", "type": "long" }, { "name": "note", "type": "string" }]));
    for (path, expected) in [
        ("/lines/*/note", ""),
        ("/lines/*/sku", "\"/lines/*/sku\", which this schema removes"),
        ("/lines/*/count", "\"/lines/*/count\", which this schema changes from int to long"),
        ("", "\"/lines/*/sku\", which this schema removes"),
        ("/line", "\"/line\", which is not in this schema, though it has \"lines\""),
    ] {
        let reader =
            Reader { service: "s".into(), owner: None, reads: vec![path.into()], file: String::new() };
        assert_eq!(reader.losses(Some(&old), &new).concat(), expected);
    }
}

#[test]
fn every_level_keeps_its_name() {
    assert_eq!(
        Level::NAMES.map(|name| Level::parse(&name.to_lowercase().replace('_', "-")).unwrap().name()),
        Level::NAMES
    );
}

proptest! {
    #![proptest_config(outfall_core::testing::seeded())]

    #[test]
    fn a_decimal_is_its_twos_complement(number: i64, scale in 0u32..4) {
        let (schema, mut body) = (record(json!([{ "name": "v", "type": decimal(30, scale) }])), Vec::new());
        schema.encode(format!("{{\"v\": {number}e-{scale}}}").as_bytes(), &mut body).unwrap();
        prop_assert_eq!(body[1..].iter().fold(i128::from(body[1] as i8 >> 7), |sum, byte| sum << 8 | i128::from(*byte)), i128::from(number));
        prop_assert_eq!(schema.decode(&body).unwrap()[5..].replace(['.', '}'], "").parse::<i64>(), Ok(number));
    }

    #[test]
    fn no_bytes_make_a_decoder_panic(bytes in prop::collection::vec(prop_oneof![0u8..8, any::<u8>()], 0..40)) {
        let kinds = json!(["null", "R", "string", "double", decimal(9, 2), { "type": "map", "values": "R" }, { "type": "enum", "name": "E", "symbols": ["A"] }]);
        if let Some(text) = record(json!([{ "name": "v", "type": kinds }])).decode(&bytes) {
            prop_assert!(serde_json::from_str::<&serde_json::value::RawValue>(&text).is_ok(), "{}", text);
        }
    }
}
