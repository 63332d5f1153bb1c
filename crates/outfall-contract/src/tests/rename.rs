//! Tests what readers, events and schemas show about a rename.

use serde_json::json;

use super::schemas::{avro_record, json_schema, parse, proto_message, proto2_message};
use crate::Format;
use crate::compare::{compare, report_changed_defaults};
use crate::edit::{Edit, apply_to_each};
use crate::readers::Reader;
use crate::rename::{NamesUsed, ReaderStage, Rename, parents_of};

fn rename() -> Rename {
    Rename { parent: "/lines/*".into(), old: "old_sum".into(), new: "sum".into() }
}

fn reader(needed: &[&str], optional: &[&str]) -> Reader {
    let optional = Vec::from_iter(optional.iter().map(ToString::to_string));
    let reads = needed.iter().map(ToString::to_string).chain(optional.clone()).collect();
    Reader { service: "s".into(), owner: None, reads, optional, file: String::new() }
}

#[test]
fn a_reader_falls_back_only_if_it_has_both_names_as_optional() {
    const OLD: &str = "/lines/*/old_sum";
    const NEW: &str = "/lines/*/sum";
    let cases: [(&[&str], &[&str], _); 8] = [
        (&["/lines/*/old"], &[], ReaderStage::Unaffected),
        (&[OLD], &[], ReaderStage::NeedsOld),
        (&[""], &[], ReaderStage::NeedsOld),
        (&[], &[OLD], ReaderStage::NeedsOld),
        (&[OLD], &[NEW], ReaderStage::NeedsOld),
        (&[], &[OLD, NEW], ReaderStage::FallsBack),
        (&["/lines"], &[OLD, NEW], ReaderStage::FallsBack),
        (&[], &[NEW], ReaderStage::NeedsNew),
    ];
    for (needed, optional, expected) in cases {
        assert_eq!(rename().stage_of(&reader(needed, optional)), expected, "{needed:?} {optional:?}");
    }
}

#[test]
fn an_optional_field_may_become_nullable_but_not_change_its_type_or_go() {
    let with_type = |kind| avro_record(json!([{ "name": "a", "type": kind }]));
    let old = with_type(json!("long"));
    let nullable = with_type(json!(["null", "long"]));
    let is_broken = |reader: Reader, new| !reader.broken_fields(Some(&old), new).is_empty();
    assert!(is_broken(reader(&["/a"], &[]), &nullable));
    assert!(!is_broken(reader(&[""], &["/a"]), &nullable));
    for new in [with_type(json!(["null", "double"])), avro_record(json!([]))] {
        assert!(!reader(&[], &["/a"]).broken_fields(Some(&old), &new).is_empty());
    }
}

#[test]
fn an_event_has_only_the_old_name_if_any_item_lacks_the_new_one() {
    // Each case has a format, the items, and whether they have the old name, only that name, and two values.
    for (format, lines, expected) in [
        (Format::Avro, json!([{ "old_sum": 0, "sum": null }]), [true, true, false]),
        (Format::Avro, json!([{ "old_sum": null, "sum": 1 }]), [false, false, false]),
        (Format::Avro, json!({ "key": { "old_sum": 1, "sum": 2 } }), [true, false, true]),
        (Format::Json, json!([{ "sum": 1 }, { "old_sum": 1 }, 7]), [true, true, false]),
        (Format::Json, json!([{ "oldSum": 1 }]), [false, false, false]),
        (Format::Protobuf, json!([{ "oldSum": 1 }]), [true, true, false]),
        (Format::Protobuf, json!([{ "old_sum": 0, "sum": 1 }]), [false, false, false]),
        (Format::Protobuf, json!([{ "old_sum": [1], "sum": [] }]), [true, true, true]),
    ] {
        let mut used = NamesUsed::default();
        let schema = match format {
            Format::Avro => avro_record(json!([])),
            Format::Json => json_schema(json!({})),
            Format::Protobuf => proto_message(""),
        };
        rename().add_names_used(&schema, &json!({ "lines": lines }), &mut used);
        assert_eq!([used.has_old, used.has_only_old, used.disagrees], expected, "{lines}");
    }
}

#[test]
fn a_field_has_a_place_for_each_use_of_its_type_and_none_in_a_recursive_one() {
    let schema = proto_message(
        "message N { int32 a = 1; } message Tree { repeated Tree kids = 1; int32 b = 2; } \
         N one = 1; repeated N many = 2; Tree tree = 3;",
    );
    assert_eq!(parents_of(&schema, "a").unwrap(), ["/one", "/many/*"]);
    assert_eq!(parents_of(&schema, "b"), None);
}

fn a_to_b() -> Rename {
    Rename { parent: String::new(), old: "a".into(), new: "b".into() }
}

#[test]
fn an_avro_default_is_only_for_an_event_that_has_neither_name() {
    let currency = json!({ "type": "enum", "name": "Currency", "symbols": ["USD", "EUR"] });
    for kind in [json!(["string", "null"]), json!("string"), currency] {
        let mut versions = vec![avro_record(json!([{ "name": "a", "type": kind, "default": "EUR" }]))];
        for edit in [Edit::AddCopy("b"), Edit::MakeOptionalFor("b"), Edit::RemoveFor("b")] {
            let text = &versions.last().unwrap().document().text;
            let next = parse(Format::Avro, &apply_to_each(Format::Avro, text, "a", edit)[0], &[]).unwrap();
            let newest_first = versions.iter().rev().enumerate();
            let mut differences =
                Vec::from_iter(newest_first.map(|(age, old)| compare(old, &next, age == 0)));
            report_changed_defaults(&mut differences);
            assert!(
                differences.iter().all(|it| it.silent.is_empty() && it.backward.is_empty()),
                "{differences:?}"
            );
            versions.push(next);
        }
        assert!(a_to_b().is_old_always_filled(&versions[1]) && !a_to_b().is_old_always_filled(&versions[2]));
        for (version, payload, expected) in [
            (1, "{}", json!({ "a": "EUR", "b": null })),
            (2, "{}", json!({ "a": null, "b": "EUR" })),
            (2, r#"{"a": "USD"}"#, json!({ "a": "USD", "b": null })),
            (2, r#"{"a": null}"#, json!({ "a": null, "b": null })),
            (2, r#"{"b": "USD"}"#, json!({ "a": null, "b": "USD" })),
            (2, r#"{"b": null}"#, json!({ "a": null, "b": null })),
            (3, "{}", json!({ "b": "EUR" })),
            (3, r#"{"b": null}"#, json!({ "b": null })),
        ] {
            let mut body = Vec::new();
            versions[version].encode(payload.as_bytes(), &mut body).unwrap();
            let record: serde_json::Value =
                serde_json::from_str(&versions[version].decode(&body).unwrap()).unwrap();
            assert_eq!(record, expected, "{payload} as {kind} in version {version}");
        }
    }
}

#[test]
fn a_moved_default_must_name_another_field_and_fit_it() {
    for moved in
        [json!(1), json!({ "to": "a", "value": 1 }), json!({ "to": "b" }), json!({ "to": "b", "value": "x" })]
    {
        let fields = json!([{ "name": "a", "type": "long", "x-moved-default": moved }, { "name": "b", "type": "long" }]);
        let text = json!({ "type": "record", "name": "R", "fields": fields }).to_string();
        assert!(parse(Format::Avro, &text, &[]).unwrap_err().contains("default"), "{moved}");
    }
}

#[test]
fn null_or_zero_under_the_old_name_is_a_value_if_the_field_has_a_default() {
    let avro = avro_record(json!([{ "name": "a", "type": ["long", "null"], "default": 5 }]));
    let json = json_schema(json!({ "properties": { "a": { "default": 5 } } }));
    let proto = proto2_message("optional int32 a = 1 [default = 5];");
    let decoded_without_field = serde_json::from_str(&proto.decode(&[]).unwrap()).unwrap();
    for (schema, event, has_only_old) in [
        (&avro, json!({ "a": null }), true),
        (&avro, json!({ "a": null, "b": null }), false),
        (&json, json!({ "a": null }), true),
        (&json, json!({}), false),
        (&proto, json!({ "a": 0 }), true),
        (&proto, decoded_without_field, false),
    ] {
        let mut used = NamesUsed::default();
        a_to_b().add_names_used(schema, &event, &mut used);
        assert_eq!(used.has_only_old, has_only_old, "{event}");
    }
}

#[test]
fn a_new_field_may_not_bring_a_default_of_its_own() {
    let shared = json!({ "$ref": "#/definitions/n" });
    for schema in [
        json_schema(json!({ "properties": { "a": {}, "b": { "default": 5 } } })),
        json_schema(
            json!({ "properties": { "a": shared, "b": shared }, "definitions": { "n": { "default": 5 } } }),
        ),
        proto2_message("optional int32 a = 1 [default = 5]; optional int32 b = 2;"),
    ] {
        assert!(a_to_b().flaw_of_new(&schema).unwrap().contains("default"), "{}", schema.document().text);
    }
}
