//! The expected values here are what Kafka Connect gives. `tests/debezium/transforms` compares with it directly.

use proptest::prelude::*;

use super::*;
use crate::capture::format::Format;
use crate::capture::pattern::Pattern;
use crate::capture::typed::{Datum, Schema};

/// Reads a step such as `Cast$Value spec=id:string`.
fn step(text: &str, condition: Option<Condition>) -> Result<Step, BadOption> {
    let mut words = text.split(' ');
    let kind = Kind::find(words.next().unwrap()).unwrap();
    let options =
        words.filter_map(|word| word.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    Step::new(kind, &options.collect(), condition)
}

/// Passes an order through the steps, and returns its topic, key, value and headers as one line.
fn run(steps: Vec<Step>, is_tombstone: bool) -> Result<String, String> {
    let route = Route::new(&Chain::new(steps), "shop.orders", Format::Raw)?;
    let record_of = |fields: Vec<(&'static str, Schema)>| Schema::of("struct").with_fields(fields);
    let address = record_of(vec![("city", Schema::of("string"))]);
    let key = route.shape(record_of(vec![("id", Schema::of("int32"))]));
    let row = record_of(vec![
        ("id", Schema::of("int32")),
        ("time", Schema::of("int64")),
        ("note", Schema::of("string")),
        ("address", address),
    ]);
    let value = route.shape(if is_tombstone { Schema::default() } else { row });
    let id = || ("id".into(), Datum::number(300));
    let fields = vec![
        id(),
        ("time".into(), Datum::number(86_400_001)),
        ("note".into(), Datum::Null),
        ("address".into(), Datum::Struct(vec![("city".into(), Datum::text("Oslo"))])),
    ];
    let entering = Record::new(
        Content { shape: &key, datum: Datum::Struct(vec![id()]) },
        Content { shape: &value, datum: if is_tombstone { Datum::Null } else { Datum::Struct(fields) } },
        Vec::new(),
    );
    let Some(record) = route.run(entering).map_err(|bad| bad.0)? else { return Ok("dropped".into()) };
    let json = |content: &Content<'_>| String::from_utf8(content.datum.to_json()).unwrap().replace('"', "'");
    let mut line = format!("{} {} {}", route.topic, json(&record.key), json(&record.value));
    for header in &record.headers {
        line += &format!(
            " {}={}",
            header.name,
            String::from_utf8_lossy(header.value.as_deref().unwrap_or(b"null"))
        );
    }
    Ok(line)
}

fn run_chain(steps: &[&str]) -> Result<String, String> {
    run(steps.iter().map(|text| step(text, None).unwrap()).collect(), false)
}

/// Each step, and a part of the line that it gives.
const STEPS: [(&str, &str); 17] = [
    ("Cast spec=id:int8,note:int32", "{'id':44,'time':86400001,'note':null,"),
    ("Cast$Key spec=id:float64", " {'id':300.0} "),
    ("ExtractField$Key field=id", "shop.orders 300 {"),
    ("ExtractField field=address.city field.syntax.version=V2", "{'id':300} 'Oslo'"),
    ("Filter", "dropped"),
    ("Flatten delimiter=_", "'note':null,'address_city':'Oslo'}"),
    (
        "HeaderFrom fields=id,note headers=a,b operation=move",
        "{'time':86400001,'address':{'city':'Oslo'}} a=300 b=null",
    ),
    ("HoistField$Key field=key", " {'key':{'id':300}} "),
    ("InsertField topic.field=from static.field=v static.value=1", "'from':'shop.orders','v':'1'}"),
    ("InsertHeader header=a value.literal=01", "} a=1"),
    ("MaskField fields=id,note", "{'id':0,'time':86400001,'note':null,"),
    ("RegexRouter regex=shop.(.*) replacement=$1-v2", "orders-v2 {"),
    (
        "ByLogicalTableRouter topic.regex=.* topic.replacement=all key.field.name=t",
        "all {'id':300,'t':'shop.orders'}",
    ),
    ("ReplaceField include=id,note renames=id:number", " {'number':300,'note':null}"),
    ("TimestampConverter field=time target.type=string format=yyyy-MM-dd", "'time':'1970-01-02'"),
    ("TimestampConverter field=time target.type=Time", "'time':1,"),
    ("ValueToKey fields=note,time", " {'note':null,'time':86400001} "),
];

#[test]
fn each_step_changes_its_part_of_the_record() {
    for (text, expected) in STEPS {
        let line = run_chain(&[text]).unwrap();
        assert!(line.contains(expected), "{text} gives {line}");
    }
}

#[test]
fn a_step_sees_what_the_earlier_ones_have_made() {
    let steps = [
        "RegexRouter regex=.* replacement=all",
        "Flatten",
        "InsertField topic.field=from",
        "ValueToKey fields=address.city,from",
        "InsertHeader header=a value.literal=b",
        "DropHeaders headers=a",
        "ExtractField field=id",
    ];
    assert_eq!(run_chain(&steps).unwrap(), "all {'address.city':'Oslo','from':'all'} 300");
}

#[test]
fn a_step_that_cannot_apply_says_why_and_shows_no_value() {
    for (steps, expected) in [
        (&["ExtractField field=other"][..], "there is no field \"other\""),
        (&["MaskField fields=other"], "may be in another one"),
        (&["ReplaceField exclude=other"], "may be in another one"),
        (&["ReplaceField renames=id:time"], "two fields would have the name \"time\""),
        (&["ExtractField field=id", "Flatten"], "has the type int32"),
        (&["Flatten", "Cast spec=address.city:int32"], "\"address.city\" is not a number"),
        (&["InsertField partition.field=part!"], "required field \"part\""),
    ] {
        let error = run_chain(steps).unwrap_err();
        assert!(error.contains(expected) && !error.contains("Oslo"), "{steps:?}: {error}");
    }
}

#[test]
fn a_condition_decides_whether_a_step_applies() {
    let topic = |pattern| Predicate::TopicMatches(Pattern::new(pattern).unwrap());
    for (predicate, holds) in [
        (topic("shop[.].*"), true),
        (topic("shop"), false),
        (Predicate::HasHeader("a".into()), true),
        (Predicate::HasHeader("A".into()), false),
        (Predicate::IsTombstone, false),
    ] {
        for is_negated in [false, true] {
            let filter = step("Filter", Some(Condition { predicate: predicate.clone(), is_negated }));
            let steps = vec![step("InsertHeader header=a value.literal=b", None).unwrap(), filter.unwrap()];
            assert_eq!(run(steps, false).unwrap() == "dropped", holds != is_negated, "{predicate:?}");
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_tombstone_stays_one_and_a_removed_field_never_returns(picks in prop::collection::vec(0..STEPS.len(), 0..8)) {
        let steps = || picks.iter().map(|pick| step(STEPS[*pick].0, None).unwrap());
        if let Ok(line) = run(steps().collect(), true) {
            prop_assert!(line == "dropped" || line.split(' ').nth(2) == Some("null"), "{line}");
        }
        let removal = step("ReplaceField exclude=address", None).unwrap();
        let (Ok(text) | Err(text)) = run([removal].into_iter().chain(steps()).collect(), false);
        prop_assert!(!text.contains("Oslo"), "{text}");
    }

    #[test]
    fn no_value_of_an_option_causes_a_panic(pick in 0..STEPS.len(), value in "[a-z0-9:,.`$({!?é-]{0,12}") {
        let (start, _) = STEPS[pick].0.rsplit_once('=').unwrap_or(("Cast spec", ""));
        if let Ok(step) = step(&format!("{start}={value}"), None) {
            drop(run(vec![step], false));
        }
    }
}
