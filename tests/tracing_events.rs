//! `outfall trace`, and how `tail` and `verify` keep to one connector's records.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::rig::*;

/// Returns the place of the answer, and each place in which the event was seen.
fn places(rig: &Rig, flags: &[&str]) -> (Value, Vec<String>) {
    let report = rig.command("trace", &[flags, &["--json"]].concat()).succeeds().json();
    assert_eq!(report["problems"], json!([]));
    let seen =
        report["sightings"].as_array().unwrap().iter().map(|it| it["place"].as_str().unwrap().to_owned());
    (report["place"].clone(), seen.collect())
}

#[test]
fn an_event_is_followed_from_its_table_through_the_slot_and_the_dead_letters_to_kafka() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'\nbackfill = false".into();
    rig.pg.execute("INSERT INTO outbox (aggregateid) VALUES ('old')");
    rig.command("trace", &["--id", "1"]).succeeds().says(&["is in its table", "has not run yet"]);
    rig.catch_up();
    assert_eq!(places(&rig, &["--id", "1"]), (json!("table"), vec!["table".into()]));

    // Event 2 is bad, event 3 is held behind it, and the row of event 4 is deleted at once.
    rig.pg.execute(
        "INSERT INTO outbox (aggregateid, metadata) VALUES ('a', '[1]'), ('a', NULL), ('b', NULL); DELETE FROM outbox WHERE id = 4",
    );
    rig.wait_for_free_slot();
    rig.command("trace", &["--id", "2"]).succeeds().says(&[
        "waits in the slot",
        "is a bad event",
        "No worker is publishing",
    ]);
    assert_eq!(places(&rig, &["--id", "4"]), (json!("slot"), vec!["slot".into()]));

    let _bridge = rig.start();
    let record = rig.wait_for_records(1).remove(0);
    rig.command("trace", &["--id", "2"]).succeeds().says(&["The event is a dead letter", "JSON array"]);
    rig.command("trace", &["--id", "3"])
        .succeeds()
        .says(&["is held behind a dead letter", "behind the event 2"]);
    assert_eq!(places(&rig, &["--key", "a"]).1, ["table", "table", "held", "dead-letter"]);
    let place =
        format!("{}, partition {}, at offset {}", rig.topic("account"), record.partition, record.offset);
    rig.command("trace", &["--id", "4"]).succeeds().says(&["The event is published", &place]);

    let discard = ["dead-letters", "discard", &rig.connector_path(), "--id", "2", "--yes"];
    Bridge::spawn(outfall().args(discard)).finish().succeeds();
    assert_eq!(places(&rig, &["--id", "2"]).0, "discarded");
    assert_eq!(places(&rig, &["--id", "003"]).1, ["table", "published"]);
    for absent in ["99", "not a number'"] {
        rig.command("trace", &["--id", absent])
            .exits(1)
            .says(&["No such event", "every record"])
            .never_says("problem");
    }
}

#[test]
fn a_trace_says_which_groups_have_passed_an_event_and_which_sandbox_owns_it() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-12", "k7");
    let _bridge = rig.start();
    rig.pg.execute(
        r#"INSERT INTO outbox (metadata) VALUES ('{"routing-key": "k7"}'), ('{"routing-key": "k8"}')"#,
    );
    let second = rig.wait_for_records(2).remove(1);
    let group: BaseConsumer = rig.kafka.config().set("group.id", rig.topic("billing")).create().unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset(&map.topic, 0, Offset::Offset(second.offset)).unwrap();
    wait_for("the commit", || group.commit(&offsets, CommitMode::Sync).is_ok());

    let trace = |id| rig.command("trace", &["--id", id, "--routes-url", &map.url()]).succeeds();
    trace("1").says(&["billing has passed it", "the sandbox pr-12 owns it"]);
    trace("2").says(&["billing has not passed it yet"]).never_says("owns it");
}

#[test]
fn a_held_event_names_the_bad_event_of_its_own_topic() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, metadata) VALUES ('x', '[1]'), ('y', '[1]'), ('y', NULL)",
    );
    rig.catch_up();
    rig.command("trace", &["--id", "3"]).succeeds().says(&["behind the event 2"]);
    let discard = ["dead-letters", "discard", &rig.connector_path(), "--id", "2", "--yes"];
    Bridge::spawn(outfall().args(discard)).finish().succeeds();
    rig.command("trace", &["--id", "3"]).succeeds().says(&["no bad event is left"]);
}

#[test]
fn a_tables_row_is_found_by_the_value_of_its_key() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE orders (id int PRIMARY KEY)");
    rig.file.extra_sections = "[[table]]\ntable = 'public.orders'".into();
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (8), (80); DELETE FROM orders WHERE id = 80");
    assert_eq!(places(&rig, &["--key", "8"]).1, ["slot"]);
    let bridge = rig.start();
    wait_for("the changes", || bridge.published() == 4);
    assert_eq!(places(&rig, &["--key", "8"]).1, ["published"]);
    assert_eq!(
        rig.command("tail", &["--key", "8", "--since", "1h", "--until-end", "--json"]).json()["key"],
        r#"{"id":8}"#
    );
    let count =
        |operation| bridge.metric("outfall_topic_events_total", &format!("operation=\"{operation}\""));
    assert_eq!(
        ["insert", "delete", "tombstone", "update"].map(count),
        [Some(2.0), Some(1.0), Some(1.0), None]
    );
}

#[test]
fn tail_and_verify_leave_out_the_topics_of_a_neighbour_with_the_same_pattern() {
    let rig = Rig::new();
    let mut neighbour = Rig::new();
    neighbour.file.outbox = format!("topic = '{}'", rig.topic("{aggregatetype}"));
    for (rig, kind) in [(&rig, "account"), (&neighbour, "parcel")] {
        rig.command("trace", &["--id", "1"]).exits(1).says(&["No such event"]);
        rig.catch_up();
        rig.pg.execute(&format!(
            "INSERT INTO outbox (aggregatetype, type) VALUES ('{kind}', 'First'), ('{kind}', 'Second')"
        ));
        rig.catch_up();
    }
    rig.command("verify", &[]).succeeds().says(&["verified: 2"]);
    let tail = |flags: &[&str]| rig.command("tail", &[&["--until-end"], flags].concat()).succeeds();
    tail(&["--from-beginning"]).says(&[".account", "leaving out 1 matching topic"]).never_says(".parcel");
    tail(&["--from-beginning", "--topic", &rig.topic("parcel"), "--id", "2"])
        .says(&[".parcel", "Second"])
        .never_says("First");
    tail(&["--since", &jiff::Timestamp::now().to_string()]).never_says("First");
    rig.command("tail", &["--since", "yesterday"]).exits(2).says(&["like 15m"]);
    rig.command("tail", &["--topic", &rig.topic("absent")]).exits(1).says(&["does not exist"]);
}

#[test]
fn a_topic_that_becomes_the_connectors_own_during_a_tail_is_read_from_the_requested_start() {
    let rig = Rig::new();
    let mut earlier_writer = Rig::new();
    earlier_writer.file.outbox = format!("topic = '{}'", rig.topic("{aggregatetype}"));
    let publish = |rig: &Rig, kind: &str| {
        rig.catch_up();
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, type) VALUES ('a', '{kind}')"));
        rig.catch_up();
    };
    publish(&earlier_writer, "Earlier");
    let tails = [&["--from-beginning"][..], &["--since", "1h"], &[]].map(|flags| {
        let tail = Bridge::spawn(outfall().args(["tail", &rig.connector_path()]).args(flags));
        tail.wait_for_log("following 0 topics");
        tail
    });
    publish(&rig, "Later");
    let shows_earlier = tails.map(|tail| {
        wait_for("the later event", || tail.stdout().contains("Later"));
        tail.stdout().contains("Earlier")
    });
    assert_eq!(shows_earlier, [true, true, false]);
}
