//! Tests what readers, events and schemas show about a rename.

use serde_json::json;

use super::schemas::{avro_record, proto_message};
use crate::Format;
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
        rename().add_names_used(format, &json!({ "lines": lines }), &mut used);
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
