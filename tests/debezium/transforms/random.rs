//! Seeded chains of transforms. Many of them cannot work, for example because one step needs a field that another has
//! removed. Then both programs must stop.

use std::ops::Range;

use fastrand::Rng;

use super::compare::{Comparison, Outcome};
use super::setup::{Converter, EXPANDING_ROUTER, Setup, UNWRAP, UNWRAP_ROWS};

/// Steps that need no particular field of the value.
const FOR_ANY_VALUE: [&str; 12] = [
    "RegexRouter regex=(.*)s replacement=$1",
    "InsertHeader header=trace value.literal=on",
    "DropHeaders headers=trace,customer",
    "InsertField$Value topic.field=topic static.field=origin! static.value=shop",
    "ReplaceField$Value exclude=ts_us,blob,tags renames=weight:mass",
    "Cast$Value spec=count:string,ratio:int32,is_paid:string,op:string",
    "Cast$Value spec=digits:int64,amount:float64,id:int64",
    "MaskField$Value fields=customer,ratio",
    "MaskField$Value fields=digits,op replacement=9",
    "TimestampConverter$Value field=due target.type=unix format=yyyy-MM-dd'T'HH:mm:ss",
    "TimestampConverter$Value field=created target.type=string format=yyyyMMddHHmmss",
    "HoistField$Key field=key",
];
/// Steps for a flat row or an expanded payload.
const FOR_ROWS: [&str; 7] = [
    "ValueToKey fields=id,customer",
    "HeaderFrom$Value fields=customer,count headers=customer,trace operation=copy",
    "HeaderFrom$Value fields=ratio headers=ratio operation=move",
    "Flatten$Value delimiter=_",
    "HoistField$Value field=row",
    "SetSchemaMetadata$Value schema.name=shop.Row schema.version=2",
    "ReplaceField$Value include=id,customer,count,row",
];
const FOR_TABLES: [&str; 4] = [
    "ByLogicalTableRouter topic.regex=(.*)_2 topic.replacement=$1_other",
    "ExtractField$Key field=id",
    "InsertField$Key static.field=tenant static.value=a",
    "Cast$Key spec=id:string",
];
const FILTERS: [&str; 3] =
    ["Filter predicate=tombstone", "Filter predicate=first negate=true", "Filter predicate=traced"];

/// What Kafka Connect says when a step meets a null. Outfall passes the null on.
const NULL_FAILURES: [&str; 1] = ["found: null"];

fn random_step(rng: &mut Rng, pool: &[&str]) -> String {
    let step = rng.choice(pool).unwrap();
    let predicates: &[&str] = match step.split(' ').next().unwrap() {
        "Filter" => return step.to_string(),
        // A wrapped tombstone is a documented difference.
        "HoistField$Value" => return format!("{step} predicate=tombstone negate=true"),
        "RegexRouter" | "ByLogicalTableRouter" => &["first", "first negate=true"],
        _ => &["first", "first negate=true", "tombstone negate=true", "traced", "traced negate=true"],
    };
    if rng.u8(..3) == 0 {
        format!("{step} predicate={}", rng.choice(predicates).unwrap())
    } else {
        step.to_string()
    }
}

fn random_setup(seed: u64) -> Setup {
    let rng = &mut Rng::with_seed(seed);
    let centre = rng.choice([None, Some(UNWRAP), Some(UNWRAP_ROWS), Some(EXPANDING_ROUTER)]).unwrap();
    let is_outbox = centre == Some(EXPANDING_ROUTER);
    let mut pool = [&FOR_ANY_VALUE[..], &FILTERS].concat();
    let mut steps = Vec::new();
    if !is_outbox {
        pool.extend(FOR_TABLES);
        steps.extend((0..rng.usize(..3)).map(|_| random_step(rng, &pool)));
    }
    steps.extend(centre.map(str::to_owned));
    pool.extend(if centre.is_some() { &FOR_ROWS[..] } else { &FOR_ROWS[3..] });
    steps.extend((0..rng.usize(2..6)).map(|_| random_step(rng, &pool)));
    let converters = [
        Converter::JsonWithSchemas,
        Converter::JsonWithSchemas,
        Converter::Json,
        Converter::Text,
        Converter::Avro,
    ];
    Setup { steps, ..Setup::of(&[]) }.written_as(rng.choice(converters).unwrap())
}

fn assert_same_outcomes(seeds: Range<u64>) {
    let mut comparison = Comparison::new();
    let mut differences = Vec::new();
    let (mut same, mut stopped, mut null_failures) = (0, 0, 0);
    for seed in seeds.clone() {
        let setup = random_setup(seed);
        match comparison.run(&setup) {
            Outcome::Same(topics) => same += usize::from(!topics.is_empty()),
            Outcome::BothStop => stopped += 1,
            Outcome::OnlyDebeziumStops(status) if NULL_FAILURES.iter().any(|text| status.contains(text)) => {
                null_failures += 1
            }
            Outcome::OnlyDebeziumStops(text) | Outcome::Different(text) => {
                differences.push(format!("seed {seed}: {setup:?}\n{text}"))
            }
        }
    }
    println!(
        "{seeds:?}: {same} give the same records, {stopped} stop both, {null_failures} stop only Debezium, at a null"
    );
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    assert!(same * 2 >= seeds.count(), "too few chains have records to compare");
}

#[test]
fn random_chains_give_the_same_bytes_as_in_debezium() {
    assert_same_outcomes(0..4);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn many_random_chains_give_the_same_bytes_as_in_debezium() {
    std::thread::scope(|scope| {
        for seeds in [4..44, 44..84, 84..124] {
            scope.spawn(|| assert_same_outcomes(seeds));
        }
    });
}
