//! Tests that a payload is either encoded exactly or refused.

use proptest::prelude::*;
use serde_json::json;

use super::schemas::{avro_record, decimal, json_schema, logical, parse, proto_message};
use crate::{Format, Schema};

/// Encodes a payload and decodes it again. If it is refused, returns the violation's text instead.
fn round_trip(schema: &Schema, payload: &str) -> String {
    let mut body = Vec::new();
    match schema.encode(payload.as_bytes(), &mut body) {
        Ok(()) => schema.decode(&body).unwrap().into(),
        Err(violation) => violation.to_string(),
    }
}

#[test]
fn avro_values_are_exact_or_refused() {
    let fixed = json!({
        "type": "fixed", "name": "F", "size": 4, "logicalType": "decimal", "precision": 9, "scale": 1,
    });
    // The last column is the decoded value. If it contains a space, it is part of the error instead.
    for (avro_type, value, expected) in [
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
        let schema = avro_record(json!([{ "name": "v", "type": avro_type }]));
        let found = round_trip(&schema, &format!("{{\"v\": {value}}}"));
        let is_expected_value = found == format!("{{\"v\":{expected}}}");
        let is_expected_error = expected.contains(' ') && !found.starts_with('{') && found.contains(expected);
        assert!(is_expected_value || is_expected_error, "{value}: {found}");
    }
}

#[test]
fn an_avro_uuid_must_have_the_hyphenated_form() {
    let schema = avro_record(json!([{ "name": "v", "type": logical("string", "uuid") }]));
    for (uuid, is_accepted) in [
        ("67e55044-10b1-426f-9247-bb680e5fe0c8", true),
        ("67E55044-10B1-426F-9247-BB680E5FE0C8", true),
        ("00000000-0000-0000-0000-000000000000", true),
        ("67e5504410b1426f9247bb680e5fe0c8", false),
        ("{67e55044-10b1-426f-9247-bb680e5fe0c8}", false),
        ("urn:uuid:67e55044-10b1-426f-9247-bb680e5fe0c8", false),
        ("67e5504-410b1-426f-9247-bb680e5fe0c8", false),
        ("67e55044-10b1-426f-9247-bb680e5fe0cg", false),
    ] {
        let payload = json!({ "v": uuid }).to_string();
        let expected = if is_accepted { &payload } else { "\"/v\" must be a UUID" };
        assert_eq!(round_trip(&schema, &payload), expected);
    }
}

#[test]
fn a_field_is_never_dropped_or_invented() {
    let avro = avro_record(json!([
        { "name": "amount", "type": "long" },
        { "name": "note", "type": ["null", "string"] },
        { "name": "tag", "type": "bytes", "default": "\u{ff}" },
    ]));
    let proto = proto_message(
        "int64 amount = 1;
         oneof how { string card = 2; string iban = 3; }
         map<int32, bool> flag_set = 4;
         google.protobuf.Timestamp at = 5;",
    );
    let strict = json_schema(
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
fn a_payload_that_exceeds_a_limit_is_refused() {
    // Each level of this union has three branches that all fail at the innermost value.
    let branch =
        |name: &str| json!({ "type": "record", "name": name, "fields": [{ "name": "v", "type": "R" }] });
    let ambiguous = avro_record(json!([{ "name": "v", "type": [branch("A"), branch("B"), branch("C")] }]));
    let nest = |depth: usize| format!("{}1{}", "{\"v\":".repeat(depth), "}".repeat(depth));
    assert!(round_trip(&ambiguous, &nest(64)).contains("takes too long"));
    for schema in [ambiguous, json_schema(json!({})), proto_message("M v = 1;")] {
        assert_eq!(round_trip(&schema, &nest(1_000_000)), "the payload nests deeper than 64 levels");
        assert_eq!(round_trip(&schema, &" ".repeat(33 << 20)), "the payload is larger than 32 MiB");
    }
    // Brackets within a string do not count as nesting.
    assert_eq!(round_trip(&json_schema(json!({})), &format!("\"{}\"", "[".repeat(100))).len(), 102);
}

#[test]
fn the_longest_chain_of_references_does_not_overflow_the_stack() {
    let link =
        |at: usize| (format!("d{at}"), json!({ "not": { "$ref": format!("#/definitions/d{}", at + 1) } }));
    let chain = serde_json::Map::from_iter((0..498).map(link).chain([("d498".into(), json!({}))]));
    assert_eq!(
        round_trip(&json_schema(json!({ "$ref": "#/definitions/d0", "definitions": chain })), "1"),
        "1"
    );
}

#[test]
fn a_json_schema_error_does_not_show_a_maps_key() {
    let map = json_schema(
        json!({ "properties": { "sums": { "items": { "additionalProperties": { "type": "number" } } } } }),
    );
    assert!(round_trip(&map, r#"{"sums": [{"ES91": "x"}]}"#).starts_with("\"/sums/0/*\" breaks"));
}

#[test]
fn only_an_avro_schema_that_is_wholly_bytes_has_no_length() {
    for (schema, payload, expected) in [
        (json!("bytes"), "\"AP8=\"", "00ff"),
        (json!({ "type": "bytes" }), "\"\"", ""),
        (decimal(5, 2), "1.28", "0080"),
        (json!({ "type": "fixed", "name": "F", "size": 2 }), "\"AP8=\"", "00ff"),
        (json!(["null", "bytes"]), "\"AP8=\"", "020400ff"),
        (json!("string"), "\"a\"", "0261"),
    ] {
        let schema = parse(Format::Avro, &schema.to_string(), &[]).unwrap();
        let mut body = Vec::new();
        schema.encode(payload.as_bytes(), &mut body).unwrap();
        assert_eq!(hex::encode(&body), expected);
        assert_eq!(schema.decode(&body).unwrap(), payload);
    }
}

#[test]
fn an_avro_array_that_declares_endless_nulls_is_not_decoded() {
    let nulls = avro_record(json!([{ "name": "v", "type": { "type": "array", "items": "null" } }]));
    assert_eq!(nulls.decode(&[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]), None);
}

proptest! {
    #![proptest_config(outfall_core::testing::seeded())]

    #[test]
    fn a_decimal_is_its_twos_complement(number: i64, scale in 0u32..4) {
        let schema = avro_record(json!([{ "name": "v", "type": decimal(30, scale) }]));
        let mut body = Vec::new();
        schema.encode(format!("{{\"v\": {number}e-{scale}}}").as_bytes(), &mut body).unwrap();
        // The first byte is the length.
        let sign = i128::from(body[1] as i8 >> 7);
        let stored = body[1..].iter().fold(sign, |sum, byte| sum << 8 | i128::from(*byte));
        prop_assert_eq!(stored, i128::from(number));
        let decoded = schema.decode(&body).unwrap();
        let digits = decoded["{\"v\":".len()..].replace(['.', '}'], "");
        prop_assert_eq!(digits.parse::<i64>(), Ok(number));
    }

    #[test]
    fn no_bytes_make_a_decoder_panic(bytes in prop::collection::vec(prop_oneof![0u8..8, any::<u8>()], 0..40)) {
        let union = json!([
            "null", "R", "string", "double", decimal(9, 2),
            { "type": "map", "values": "R" },
            { "type": "enum", "name": "E", "symbols": ["A"] },
        ]);
        if let Some(text) = avro_record(json!([{ "name": "v", "type": union }])).decode(&bytes) {
            prop_assert!(serde_json::from_str::<&serde_json::value::RawValue>(&text).is_ok(), "{}", text);
        }
    }
}
