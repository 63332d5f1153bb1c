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

const LOSSY: Types = Types {
    decimals: Decimals::Precise,
    times: Times::Adaptive,
    binary: Binary::Bytes,
    intervals_as_text: false,
    hstore_as_map: false,
    is_lossy: true,
};

fn json_of(datum: &Datum<'_>) -> String {
    String::from_utf8(datum.to_json()).unwrap()
}

fn json(column: &ColumnType, types: Types, text: &str) -> String {
    json_of(&Field::new(column, types, false).read(text.as_bytes(), Notation::Json).unwrap())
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
        ("hstore", None, r#""b"=>NULL, "zebra"=>"1""#, r#""{\"zebra\":\"1\",\"b\":null}""#),
        ("text[]", None, r#"{"a b","",NULL,"NULL","q\"\\"}"#, r#"["a b","",null,"NULL","q\"\\"]"#),
        ("int4[]", None, "[0:1]={1,2}", "[1,2]"),
        ("int4[]", None, "{{1,2},{3,4}}", "[[1,2],[3,4]]"),
        ("numeric", numeric(5, -2), "1200", "\"DA==\""),
        ("int4range", None, "[1,3)", "\"[1,3)\""),
    ] {
        assert_eq!(json(&column(base, modifier), LOSSY, text), expected, "{base} {text}");
    }
}

#[test]
fn a_time_that_is_too_large_for_its_unit_is_rejected_and_not_null() {
    let types = Types { times: Times::Nanoseconds, ..Types::default() };
    for (base, text) in [("timestamp", "2263-01-01 00:00:00"), ("interval", "178000000 years")] {
        let field = Field::new(&column(base, None), types, false);
        assert_eq!(field.read(text.as_bytes(), Notation::Json), Err(Unfit::Unreadable));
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
        let default = |is_required, types| {
            let column = ColumnType { default: Some(sql.into()), is_required, ..column(base, None) };
            Field::new(&column, types, true).schema.default.map(|json| String::from_utf8(json).unwrap())
        };
        assert_eq!(default(true, Types::default()).as_deref(), expected, "{sql}");
        assert_eq!(default(false, LOSSY).as_deref(), expected, "{sql}");
        // Kafka Connect would read this column's NULL as the default.
        assert_eq!(default(false, Types::default()), None, "{sql}");
    }
}

#[test]
fn a_value_that_debezium_would_change_gets_an_exact_form_or_is_refused() {
    let types = Types::default();
    // Each case has the JSON without a schema and with one. An empty text is the value as Postgres prints it.
    for (base, modifier, text, plain, with_schema) in [
        ("varbit", None, "0010", "\"0010\"", Some("\"0010\"")),
        ("timetz", None, "01:02:03.45+02", "\"01:02:03.45+02:00\"", Some("\"01:02:03.45+02:00\"")),
        ("timetz", None, "24:00:00-05:30:15", "\"24:00:00-05:30:15\"", Some("\"24:00:00-05:30:15\"")),
        ("timetz", None, "01:02:03+00", "\"01:02:03Z\"", Some("\"01:02:03Z\"")),
        ("float8", None, "-Infinity", "\"-Infinity\"", Some("-1.0E999")),
        ("float4[]", None, "{1,NaN}", "[1.0,\"NaN\"]", None),
        ("int4[]", None, "{{1,2},{3,4}}", "[[1,2],[3,4]]", None),
        ("int4[]", None, "[0:1]={1,2}", "", None),
        ("numeric", Some((9 << 16 | 2) + 4), "NaN", "", None),
        ("numeric", None, "-Infinity", "", None),
        ("numeric[]", None, "{1,NaN}", "", None),
        ("interval", None, "1 day 00:00:01", "86401000000", Some("86401000000")),
        ("interval", None, "1 mon", "", None),
        ("interval", None, "-2 years", "", None),
        ("interval", None, "2562047788:00:54.775807", "", None),
        ("timestamp", None, "infinity", "9223372036854775807", Some("9223372036854775807")),
        ("timestamp", None, "294247-01-10 04:00:54.775807", "", None),
    ] {
        let column = column(base, modifier);
        let plain = if plain.is_empty() { format!(r#"{{"text":"{text}"}}"#) } else { plain.to_owned() };
        assert_eq!(json(&column, types, text), plain);
        let typed = Field::new(&column, types, true).read(text.as_bytes(), Notation::Json);
        assert_eq!(typed.ok().as_ref().map(json_of).as_deref(), with_schema, "{text}");
    }
    let doubles = Types { decimals: Decimals::Double, ..types };
    assert!(json(&column("numeric", None), doubles, &"9".repeat(400)).starts_with(r#"{"text":"999"#));
}

#[test]
fn money_has_the_scale_of_its_currency() {
    let as_text = Types { decimals: Decimals::String, ..Types::default() };
    for (base, scale, types, text, expected) in [
        ("money", 0, as_text, "$15.00", r#""1500""#),
        ("money", 0, as_text, "$0.00", r#""0""#),
        ("money[]", 3, as_text, r#"{-$0.05,NULL,"$1,234.56"}"#, r#"["-0.005",null,"123.456"]"#),
        ("money", 0, Types { decimals: Decimals::Double, ..as_text }, "-$15.00", "-1500.0"),
        ("money", 0, Types::default(), "$0.01", r#""AQ==""#),
        ("money", 0, LOSSY, "$0.01", r#""ZA==""#),
    ] {
        assert_eq!(json(&column(base, Some(scale)), types, text), expected);
    }
    let schema = Field::new(&column("money", Some(0)), Types::default(), true).schema;
    assert_eq!(schema.parameters, [("scale", "0".to_owned())]);
}

#[test]
fn the_placeholder_has_the_type_of_its_schema() {
    let placeholder = |base, types, has_schema| {
        Field::new(&column(base, None), types, has_schema)
            .unavailable(b"A", Notation::Json)
            .as_ref()
            .map(json_of)
    };
    for (base, expected) in [
        ("float8[]", "[65]"),
        ("date[]", "[65]"),
        ("bool[]", "[false,true,false,false,false,false,false,true]"),
        ("uuid[]", r#"["A"]"#),
        ("numeric", r#"{"scale":0,"value":"QQ=="}"#),
        ("point[]", r#"[{"x":0,"y":0,"wkb":"QQ==","srid":0}]"#),
    ] {
        assert_eq!(placeholder(base, Types::default(), true).unwrap(), expected);
    }
    assert_eq!(placeholder("float8[]", Types::default(), false).unwrap(), r#"["A"]"#);
    assert_eq!(placeholder("float8[]", LOSSY, true).unwrap(), r#"["A"]"#);
    assert_eq!(placeholder("numeric", Types { decimals: Decimals::Double, ..Types::default() }, true), None);
}

#[test]
fn an_array_is_printed_in_each_of_kafka_connects_notations() {
    let types = Types { times: Times::Connect, ..Types::default() };
    for (base, text, notation, expected) in [
        ("date[]", "{1970-01-02,NULL}", Notation::Json, "[1,null]"),
        ("date[]", "{1970-01-02,NULL}", Notation::Header, "[1970-01-02,null]"),
        ("text[]", "{a,b}", Notation::Header, r#"["a","b"]"#),
        ("text[]", "{{a,b},{c,d}}", Notation::String, "[[a, b], [c, d]]"),
        ("text[]", "[0:0]={a}", Notation::String, "[0:0]={a}"),
    ] {
        let mut out = Vec::new();
        let field = Field::new(&column(base, None), types, false);
        field.read(text.as_bytes(), notation).unwrap().write_string(&mut out);
        assert_eq!(out, expected.as_bytes());
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn any_text_gives_json_or_nothing(
        base in "(bool|bit|int4|float4|float8|numeric|money|bytea|hstore|point|date|time|timetz|timestamp|timestamptz|interval|text)(\\[\\])?",
        text in "(-|:|\\.|\\{|\\}|,|\"|\\\\x| | BC|\\+|e|\\$|inf| days|=>|99999999999|[0-9]{1,4}|é){0,9}",
        modifier in prop::option::of(any::<i32>()),
        times in prop::sample::select(&[Times::Adaptive, Times::Connect, Times::IsoString, Times::Nanoseconds][..]),
        is_lossy: bool,
        has_schema: bool,
    ) {
        if let Ok(datum) = Field::new(&column(&base, modifier), Types { times, is_lossy, ..Types::default() }, has_schema).read(text.as_bytes(), Notation::Json) {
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
