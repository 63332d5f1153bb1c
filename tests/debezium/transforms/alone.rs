//! Each transform and each option, with as little else as it needs.

use serde_json::json;

use super::compare::{Comparison, Outcome};
use super::setup::Converter::{Avro, Json, Text};
use super::setup::{EXPANDING_ROUTER, ROUTER, Setup, UNWRAP, UNWRAP_ROWS};

const DECODE: &str = "DecodeLogicalDecodingMessageContent";
const LOGICAL_ROUTER: &str =
    "ByLogicalTableRouter topic.regex=(.*)[.]orders.* topic.replacement=$1.all-orders";

/// Transforms of the envelope, the key, the headers and the topic.
fn around_rows() -> Vec<Setup> {
    vec![
        Setup::of(&[LOGICAL_ROUTER]),
        Setup::of(&[
            &format!("{LOGICAL_ROUTER} key.field.name=shard key.field.regex=.*[.](.*) key.field.replacement=$1 schema.name.adjustment.mode=avro"),
            UNWRAP,
        ])
        .written_as(Avro),
        Setup::of(&[UNWRAP, &format!("{LOGICAL_ROUTER} key.enforce.uniqueness=false")]),
        Setup::of(&["RegexRouter regex=([^.]+)[.][^.]+[.](?<table>.*) replacement=$1.${table} predicate=first"]),
        Setup::of(&["Filter predicate=tombstone", "Filter predicate=first negate=true"]),
        Setup::of(&[
            "InsertHeader header=trace value.literal=on predicate=first",
            "Filter predicate=traced negate=true",
            "DropHeaders headers=trace,__debezium.context.taskId,__debezium.oldkey",
        ]),
        Setup::of(&[
            "InsertHeader header=a value.literal=01",
            "InsertHeader header=a value.literal=1.50",
            "InsertHeader header=b value.literal=TRUE",
            "InsertHeader header=c value.literal=v1.2",
            "InsertHeader header=d value.literal=5000000000",
        ]),
        Setup::of(&["ExtractField$Key field=id", "ExtractField$Value field=after"]),
        Setup::of(&["ExtractField$Value field=source.table field.syntax.version=V2", "ExtractField$Key field=id", "Cast$Key spec=string"]).written_as(Text),
        Setup::of(&["Flatten$Value delimiter=_", "Flatten$Key"]),
        Setup::of(&["HoistField$Value field=change", "HoistField$Key field=key"]),
        Setup::of(&["ReplaceField$Value exclude=source,transaction renames=after:row", "ReplaceField$Key renames=id:order_id"]),
        Setup::of(&["SetSchemaMetadata$Value schema.name=shop.Order schema.version=3", "SetSchemaMetadata$Key schema.name=shop.Key"]),
        Setup::of(&["HeaderFrom$Value fields=op headers=operation operation=copy predicate=tombstone negate=true", "HeaderFrom$Key fields=id headers=order operation=copy", UNWRAP]),
    ]
}

/// Transforms of a flat row's fields.
fn of_fields() -> Vec<Setup> {
    let converters = |targets: &[&str]| {
        let steps = targets.iter().map(|options| format!("TimestampConverter$Value {options}"));
        Setup { steps: [UNWRAP.to_owned()].into_iter().chain(steps).collect(), ..Setup::of(&[]) }
    };
    let to_text = "Cast$Value spec=id:string,amount:string,ratio:string,weight:string,is_paid:string,day:string,created:string,blob:string,level:string";
    vec![
        Setup::of(&[UNWRAP, to_text]).with_defaults(),
        Setup::of(&[UNWRAP, "Cast$Value spec=amount:int8,ratio:int32,weight:int64,count:int16,is_paid:int8,day:int32,created:int64,digits:int16,level:float64"]).with_defaults(),
        Setup::of(&[UNWRAP, "Cast$Value spec=id:float32,amount:float64,ratio:float32,weight:float64,count:boolean,customer:boolean,digits:float64"]).written_as(Avro),
        Setup::of(&[UNWRAP_ROWS, "MaskField$Value fields=customer,ratio,weight,count,is_paid,day,created,tags,state,other"]).with_defaults(),
        Setup::of(&[UNWRAP_ROWS, "MaskField$Value fields=customer,ratio,count replacement=7", "MaskField$Value fields=amount replacement=1.50"]).written_as(Text),
        Setup::of(&[UNWRAP, "InsertField$Value topic.field=topic! partition.field=part timestamp.field=time static.field=origin? static.value=shop", "InsertField$Key static.field=tenant! static.value=1"]),
        Setup::of(&[UNWRAP, "ReplaceField$Value include=id,customer,amount,other exclude=amount renames=customer:buyer"]).written_as(Avro),
        Setup::of(&[UNWRAP_ROWS, "ValueToKey fields=customer,day"]),
        Setup::of(&[UNWRAP_ROWS, "HeaderFrom$Value fields=customer,amount,ratio,is_paid,day,created,tags,blob headers=a,b,c,d,e,f,g,h operation=move predicate=first negate=true"]),
        converters(&[
            "field=created target.type=string format=EEE,dd.MMM.yyyy'T'hh:mm:ss.SSSaXXX",
            "field=day target.type=unix unix.precision=seconds",
            "field=due target.type=Timestamp format=yyyy-MM-dd'T'HH:mm:ss",
            "field=count target.type=Date",
        ]),
        converters(&[
            "field=created target.type=Time",
            "field=day target.type=Timestamp",
            "field=count target.type=Timestamp unix.precision=microseconds",
        ])
        .written_as(Json),
    ]
}

fn around_the_router() -> Vec<Setup> {
    let with_orders = json!({ "table.include.list": "NAME.outbox,NAME.orders" });
    vec![
        Setup::of(&[
            EXPANDING_ROUTER,
            "Flatten$Value",
            "MaskField$Value fields=customer replacement=x",
            "HeaderFrom$Value fields=count headers=count operation=move",
            "InsertField$Value timestamp.field=x_ts_ms topic.field=topic",
        ]),
        Setup::of(&[EXPANDING_ROUTER, "ValueToKey fields=id", "SetSchemaMetadata$Value schema.name=shop.Event"]).written_as(Avro),
        Setup::of(&[ROUTER, "HoistField$Value field=event", "Cast$Key spec=int32", "Filter predicate=first"]).written_as(Json),
        Setup::of(&["InsertHeader header=origin value.literal=shop", ROUTER, "InsertHeader header=trace value.literal=1"]).written_as(Text),
        Setup::of(&[&format!("{ROUTER} predicate=outbox"), "ExtractField$Key field=id predicate=first"])
            .with(json!({ "table.include.list": "NAME.outbox,NAME.orders", "predicates.first.pattern": ".*[.]orders" })),
        Setup::of(&["Filter predicate=outbox negate=true", ROUTER]).with(with_orders),
    ]
}

fn options() -> Vec<Setup> {
    let messages = || json!({ "message.prefix.exclude.list": null, "message.prefix.include.list": "aud.*" });
    let transactions = || json!({ "provide.transaction.metadata": true, "message.prefix.exclude.list": null, "message.prefix.include.list": "audit" });
    let heartbeat = || json!({ "heartbeat.interval.ms": 100 });
    let hstore = || json!({ "hstore.handling.mode": "map" });
    vec![
        Setup::of(&[]).with(transactions()),
        Setup::of(&[]).with(heartbeat()),
        Setup::of(&[UNWRAP]).with(hstore()),
        Setup::of(&[DECODE, EXPANDING_ROUTER]).with(messages()),
        Setup::of(&[&format!("{UNWRAP} add.fields=transaction.total_order add.headers=transaction.id")]).with(transactions()).written_as(Avro),
        Setup::of(&[ROUTER, "InsertField$Value static.field=a static.value=b predicate=first"])
            .with(json!({ "heartbeat.interval.ms": 100, "topic.heartbeat.prefix": "heartbeats", "predicates.first.pattern": "heart.*" }))
            .written_as(Avro),
        Setup::of(&[UNWRAP]).with(hstore()).written_as(Avro),
        Setup::of(&[UNWRAP, "Cast$Value spec=id:string,level:string"]).with_defaults().with(json!({ "column.mask.hash.SHA-256.with.salt.a": ".*[.]customer" })).written_as(Avro),
        Setup::of(&[UNWRAP]).with(hstore()).written_as(Text),
        Setup::of(&[UNWRAP]).with(hstore()).written_as(Json),
        Setup::of(&[]).with(messages()).written_as(Text),
        Setup::of(&["Filter predicate=tombstone", DECODE]).with(messages()),
 Setup::of(&[]).with(messages()),
        Setup::of(&[&format!("{DECODE} fields.null.include=true"), ROUTER]).with(messages()).written_as(Json),
        Setup::of(&[UNWRAP]).with(json!({
            "snapshot.mode": "initial", "snapshot.select.statement.overrides": "NAME.orders",
            "snapshot.select.statement.overrides.NAME.orders": "SELECT * FROM NAME.orders WHERE customer <> 'older'",
        })),
        Setup::of(&[UNWRAP]).with(json!({ "snapshot.mode": "initial_only", "snapshot.include.collection.list": "NAME.orders_2" })),
    ]
}

fn assert_same_records(setups: &[Setup]) {
    let mut comparison = Comparison::new();
    let mut differences = Vec::new();
    for setup in setups {
        match comparison.run(setup) {
            Outcome::Same(topics) if !topics.is_empty() => {}
            Outcome::Different(text) | Outcome::OnlyDebeziumStops(text) => {
                differences.push(format!("{setup:?}\n{text}"))
            }
            outcome => differences.push(format!("{setup:?}\n{outcome:?}")),
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[test]
fn a_sample_of_the_transforms_gives_the_same_bytes_as_in_debezium() {
    assert_same_records(&[&around_rows()[..1], &of_fields()[..1], &around_the_router()[..1]].concat());
}

#[test]
fn transactions_heartbeats_maps_and_messages_have_the_same_bytes_as_in_debezium() {
    assert_same_records(&options()[..4]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_transforms_of_records_give_the_same_bytes_as_in_debezium() {
    assert_same_records(&[&around_rows()[1..], &around_the_router()[1..]].concat());
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_transforms_of_fields_give_the_same_bytes_as_in_debezium() {
    assert_same_records(&of_fields()[1..]);
}

#[test]
#[ignore = "scripts/debezium runs it"]
fn the_other_options_give_the_same_bytes_as_in_debezium() {
    assert_same_records(&options()[4..]);
}
