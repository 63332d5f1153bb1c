//! Tests the conversion of Postgres values against what Debezium produces.

use proptest::prelude::*;

use super::*;
use crate::event::ColumnType;

fn column(base: &str, modifier: Option<i32>) -> ColumnType {
    ColumnType {
        base: base.trim_end_matches("[]").into(),
        is_array: base.ends_with("[]"),
        modifier,
        ..ColumnType::default()
    }
}

fn json(column: &ColumnType, types: Types, text: &str) -> String {
    String::from_utf8(Field::new(column, types).read(text.as_bytes()).unwrap().to_json()).unwrap()
}

/// The expected values are those of Debezium 3.7.1, except for the last three, which Debezium corrupts.
#[test]
fn values_are_mapped_as_debezium_maps_them() {
    let numeric = |precision: i32, scale: i32| Some((precision << 16 | scale & 0x7ff) + 4);
    for (base, modifier, text, expected) in [
        ("float4", None, "1e+10", "1.0E10"),
        ("float8", None, "-0", "-0.0"),
        ("float8", None, "123456.789", "123456.789"),
        ("float8", None, "0.001", "0.001"),
        ("float8", None, "-Infinity", "\"-Infinity\""),
        ("numeric", numeric(10, 2), "-0.01", "\"/w==\""),
        ("numeric", None, "1.500", r#"{"scale":1,"value":"Dw=="}"#),
        ("money", None, "$1,234.56", "\"AeJA\""),
        ("text", None, "a\"é\n\u{1f}😀", r#""a\"é\n\u001F\uD83D\uDE00""#),
        ("bit", Some(10), "1000000011", "\"AwI=\""),
        ("date", None, "0044-03-15 BC", "-735160"),
        ("timestamp", None, "12345-01-01 00:00:00", "327403382400000000"),
        ("timestamp", Some(3), "infinity", "9223372036825200000"),
        ("timestamptz", None, "0044-03-15 01:02:03+00 BC", "\"-0043-03-15T01:02:03.000000Z\""),
        ("timetz", None, "01:02:03.45+02", "\"23:02:03.45Z\""),
        ("interval", None, "-1 mons -100:00:00.000001", "-2989800000001"),
        ("hstore", None, r#""a"=>"1", "b"=>NULL"#, r#""{\"a\":\"1\",\"b\":null}""#),
        ("text[]", None, r#"{"a b","",NULL,"NULL","q\"\\"}"#, r#"["a b","",null,"NULL","q\"\\"]"#),
        ("int4[]", None, "[0:1]={1,2}", "[1,2]"),
        ("int4[]", None, "{{1,2},{3,4}}", "[[1,2],[3,4]]"),
        ("numeric", numeric(5, -2), "1200", "\"DA==\""),
        ("int4range", None, "[1,3)", "\"[1,3)\""),
    ] {
        assert_eq!(json(&column(base, modifier), Types::default(), text), expected, "{base} {text}");
    }
}

#[test]
fn a_time_that_is_too_large_for_its_unit_is_rejected_and_not_null() {
    let types = Types { times: Times::Nanoseconds, ..Types::default() };
    for (base, text) in [("timestamp", "2263-01-01 00:00:00"), ("interval", "178000000 years")] {
        assert_eq!(Field::new(&column(base, None), types).read(text.as_bytes()), None);
    }
}

#[test]
fn a_schema_shows_a_constant_default_and_a_zero_for_any_other() {
    for (base, sql, expected) in [
        ("varchar", "'it''s'::character varying", Some("\"it's\"")),
        ("int4", "'-1'::integer", Some("-1")),
        ("int8", "nextval('public.s'::regclass)", Some("0")),
        ("text", "md5('a'::text)", Some("\"\"")),
        ("timestamptz", "now()", Some("\"1970-01-01T00:00:00.000000Z\"")),
        ("bytea", "'\\x01'::bytea", None),
        ("text", "NULL::text", None),
    ] {
        let field =
            Field::new(&ColumnType { default: Some(sql.into()), ..column(base, None) }, Types::default());
        assert_eq!(field.schema.default.as_deref(), expected.map(str::as_bytes), "{sql}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn any_text_gives_json_or_nothing(
        base in "(bool|bit|int4|float4|float8|numeric|bytea|hstore|point|date|time|timetz|timestamp|timestamptz|interval|text)(\\[\\])?",
        text in "(-|:|\\.|\\{|\\}|,|\"|\\\\x| | BC|\\+|e|inf| days|=>|99999999999|[0-9]{1,4}|é){0,9}",
        modifier in prop::option::of(any::<i32>()),
        times in prop::sample::select(&[Times::Adaptive, Times::Connect, Times::IsoString, Times::Nanoseconds][..]),
    ) {
        if let Some(datum) = Field::new(&column(&base, modifier), Types { times, ..Types::default() }).read(text.as_bytes()) {
            let json = datum.to_json();
            // Postgres prints no leading zero.
            let is_padded = base.starts_with("int4") && text.contains('0');
            prop_assert!(is_padded || serde_json::from_slice::<serde::de::IgnoredAny>(&json).is_ok(), "{}", String::from_utf8_lossy(&json));
        }
    }

    #[test]
    fn a_double_reads_back_from_javas_form(number in prop::num::f64::NORMAL | prop::num::f64::ZERO, small in -1e8..1e8f64) {
        for number in [number, small, small.round()] {
            prop_assert_eq!(java_double(&format!("{number:e}")).parse(), Ok(number));
        }
    }
}
