use serde_json::{Value, json};

use super::avro_schema::Style;
use super::*;
use crate::capture::typed::{Field, Notation, Times, Types, avro};
use crate::event::ColumnType;

fn column(base: &str, modifier: Option<i32>) -> ColumnType {
    ColumnType { base: base.into(), modifier, is_required: true, ..ColumnType::default() }
}

fn numeric(precision: i32, scale: i32) -> ColumnType {
    column("numeric", Some((precision << 16 | scale & 0x7ff) + 4))
}

fn with_default(column: ColumnType, default: &str) -> ColumnType {
    ColumnType { default: Some(default.into()), ..column }
}

fn nullable(column: ColumnType) -> ColumnType {
    ColumnType { is_required: false, ..column }
}

fn record(name: &str, fields: &[(&str, Schema)]) -> Schema {
    let fields = fields.iter().map(|(name, schema)| (name.to_string(), schema.clone()));
    Schema::record(Some(name.into()), fields.collect()).required()
}

#[test]
fn a_column_has_the_avro_field_that_confluents_converter_gives_it() {
    let exact = Types::default();
    let lossy = Types { is_lossy: true, ..exact };
    let decimal = r#""connect.name":"org.apache.kafka.connect.data.Decimal""#;
    for (column, types, expected) in [
        (column("int8", None), exact, r#""long""#.to_owned()),
        (nullable(column("text", None)), exact, r#"["null","string"],"default":null"#.into()),
        (column("int2", None), exact, r#"{"type":"int","connect.type":"int16"}"#.into()),
        (with_default(column("int4", None), "7"), exact, r#"{"type":"int","connect.default":7},"default":7"#.into()),
        (nullable(with_default(column("int4", None), "7")), exact, r#"["null","int"],"default":null"#.into()),
        (
            nullable(with_default(column("int4", None), "7")),
            lossy,
            r#"[{"type":"int","connect.default":7},"null"],"default":7"#.into(),
        ),
        (
            column("date", None),
            Types { times: Times::Connect, ..exact },
            r#"{"type":"int","connect.version":1,"connect.name":"org.apache.kafka.connect.data.Date","logicalType":"date"}"#.into(),
        ),
        (
            with_default(numeric(9, 2), "2.00"),
            exact,
            format!(
                r#"{{"type":"bytes","scale":2,"precision":9,"connect.version":1,"connect.parameters":{{"scale":"2","connect.decimal.precision":"9"}},"connect.default":"\u0000È",{decimal},"logicalType":"decimal"}},"default":"\u0000È""#
            ),
        ),
        (
            numeric(3, -2),
            exact,
            format!(
                r#"{{"type":"bytes","scale":-2,"precision":3,"connect.version":1,"connect.parameters":{{"scale":"-2","connect.decimal.precision":"3"}},{decimal}}}"#
            ),
        ),
        (ColumnType { is_array: true, ..column("bool", None) }, exact, r#"{"type":"array","items":["null","boolean"]}"#.into()),
    ] {
        let schema = record("Row", &[("c", Field::new(&column, types, true).schema)]);
        let expected = format!(r#"{{"type":"record","name":"Row","fields":[{{"name":"c","type":{expected}}}],"connect.name":"Row"}}"#);
        assert_eq!(avro_schema::text(&schema, Style { is_lossy: types.is_lossy, ..Style::default() }), Ok(expected));
    }
}

#[test]
fn a_record_is_defined_once_and_under_a_legal_name() {
    let row = Schema {
        is_optional: true,
        ..record("my-shop.2024.Value", &[("unit price", Schema::of("int32").required())])
    };
    let envelope = record("my-shop.2024.Envelope", &[("before", row.clone()), ("after", row)]);
    let written: Value =
        serde_json::from_str(&avro_schema::text(&envelope, Style::default()).unwrap()).unwrap();
    assert_eq!(written["namespace"], "my_shop._2024");
    assert_eq!(written["fields"][0]["type"][1]["fields"], json!([{ "name": "unit_price", "type": "int" }]));
    assert_eq!(written["fields"][1]["type"], json!(["null", "Value"]));

    let clash = record("Row", &[("a b", Schema::of("int32")), ("a-b", Schema::of("int32"))]);
    assert!(avro_schema::text(&clash, Style::default()).unwrap_err().contains("\"a_b\""));
}

#[test]
fn names_are_adjusted_as_debezium_does() {
    for (adjustment, name, as_field, as_schema) in [
        (NameAdjustment::None, "a-b.c", "a-b.c", "a-b.c"),
        (NameAdjustment::Avro, "a-b.c_1", "a_b_c_1", "a_b.c_1"),
        (NameAdjustment::Avro, "1st😀", "_1st__", "_1st__"),
        (NameAdjustment::AvroUnicode, "1a_b.客", "_u0031a_u005fb_u002e_u5ba2", "_u0031a_u005fb._u5ba2"),
    ] {
        assert_eq!([adjustment.field_name(name), adjustment.schema_name(name)], [as_field, as_schema]);
    }
}

#[test]
fn each_strategy_names_its_subject() {
    let key = record("shop.orders.Key", &[]);
    for (strategy, schema, expected) in [
        (SubjectStrategy::Topic, &key, Some("events-key")),
        (SubjectStrategy::Record, &key, Some("shop.orders.Key")),
        (SubjectStrategy::TopicRecord, &key, Some("events-shop.orders.Key")),
        (SubjectStrategy::Record, &Schema::of("string").required(), None),
    ] {
        let settings = SchemaSettings { key_subject: strategy, ..SchemaSettings::default() };
        let derived = Derivation::new(Language::Avro, Part::Key, settings, false).derive(schema, "events");
        assert_eq!(derived.ok().map(|derived| derived.subject).as_deref(), expected);
    }
}

#[test]
fn a_json_schema_has_confluents_form() {
    let amount = Field::new(&nullable(numeric(9, 2)), Types::default(), true).schema;
    let row = record("Row", &[("id", Schema::of("int32").required()), ("amount", amount)]);
    let written = |is_lossy| serde_json::from_str::<Value>(&json_schema::text(&row, is_lossy)).unwrap();
    let properties = &written(true)["properties"];
    assert_eq!(properties["id"], json!({ "type": "integer", "connect.type": "int32", "connect.index": 0 }));
    assert_eq!(properties["amount"]["connect.index"], 1);
    assert_eq!(properties["amount"]["oneOf"][1]["type"], "number");
    assert_eq!(written(false)["properties"]["amount"]["oneOf"][1]["type"], "string");
}

#[test]
fn a_value_is_encoded_in_avro_or_refused() {
    let array = |base| ColumnType { is_array: true, ..column(base, None) };
    for (column, text, expected) in [
        (column("int4", None), "-64", Some("7f")),
        (nullable(column("text", None)), "é", Some("0204c3a9")),
        (column("float4", None), "-Infinity", Some("000080ff")),
        (numeric(9, 2), "-1.50", Some("04ff6a")),
        (numeric(9, 2), "NaN", None),
        (array("text"), r#"{a,NULL,"NULL"}"#, Some("060202610002084e554c4c00")),
        (array("int4"), "{}", Some("00")),
        (array("int4"), "{{1},{2}}", None),
        (array("text"), r#"{"a"x}"#, None),
    ] {
        let field = Field::new(&column, Types::default(), true);
        let mut out = Vec::new();
        let written = field
            .read(text.as_bytes(), Notation::Avro)
            .and_then(|datum| avro::write(&field.schema, &datum, &mut out));
        assert_eq!(written.ok().map(|()| hex::encode(out)).as_deref(), expected, "{text}");
    }
}

#[test]
fn an_id_is_read_only_from_its_own_place() {
    let header = |name: &str| (name == "apicurio.key.globalId").then_some(&[0, 0, 0, 0, 0, 0, 1, 2][..]);
    for (place, part, bytes, expected) in [
        (IdPlace::Prefix, Part::Key, "0000000007ff", Some("0000000007ff")),
        (IdPlace::Prefix, Part::Key, "000007", None),
        (IdPlace::LongPrefix, Part::Key, "000000000000000007ff", Some("0000000007ff")),
        (IdPlace::LongPrefix, Part::Key, "0000000007ffffffffff", None),
        (IdPlace::Header, Part::Key, "ff", Some("0000000102ff")),
        (IdPlace::Header, Part::Value, "0000000007ff", None),
    ] {
        let form = IdForm { kind: IdKind::ApicurioGlobal, place };
        let converted = form.to_wire_format(part, &hex::decode(bytes).unwrap(), header).map(hex::encode);
        assert_eq!(converted.as_deref(), expected, "{place:?} {bytes}");
    }
}
