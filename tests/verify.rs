//! `outfall verify` reports every difference between the outbox and the topic, and raises no false alarm.

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use crate::rig::*;

/// Recreates the topic, and fills it with these records in this order.
fn rewrite_topic(rig: &Rig, records: &[Record]) {
    let topic = rig.topic("account");
    rig.kafka.delete_topic(&topic);
    rig.kafka.create_topic(&topic, 3, &[]);
    let producer: BaseProducer =
        rig.kafka.config().set("enable.idempotence", "true").set("max.in.flight", "1").create().unwrap();
    for Record { partition, key, value, headers, .. } in records {
        let mut kafka_headers = OwnedHeaders::new();
        for (key, value) in headers {
            kafka_headers = kafka_headers.insert(Header { key, value: Some(value) });
        }
        let record = BaseRecord::to(&topic)
            .partition(*partition)
            .key(key.as_ref().unwrap())
            .payload(value.as_ref().unwrap())
            .headers(kafka_headers);
        producer.send(record).unwrap();
    }
    producer.flush(std::time::Duration::from_secs(60)).unwrap();
}

#[test]
fn each_planted_fault_is_found_by_its_id() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(700);
    rig.catch_up();
    let mut records = rig.records();
    // A faithful copy passes, so the faults below do not come from the rewriting itself.
    rewrite_topic(&rig, &records);
    rig.command("verify", &[]).succeeds().says(&[": passed", "verified: 700"]);

    let index_of = |records: &[Record], id: &str| {
        records.iter().position(|record| record.header("id").unwrap() == id).unwrap()
    };
    // The rows cycle through seven keys, so 100 and 107 have the same key.
    let first = index_of(&records, "100");
    let second = index_of(&records, "107");
    let altered = index_of(&records, "300");
    let rerouted = index_of(&records, "301");
    records.swap(first, second);
    records[altered].value.as_mut().unwrap().push(b' ');
    records[rerouted].headers.push(("routing-key".into(), b"k7".into()));
    records.push(records[index_of(&records, "200")].clone());
    records.remove(index_of(&records, "700"));
    rewrite_topic(&rig, &records);
    let report = rig.command("verify", &["--json"]).exits(1).json();
    assert_eq!(
        report["ids"],
        json!({ "missing": ["700"], "repeated": ["200"], "altered": ["300", "301"], "out_of_order": ["100"] })
    );
    assert_eq!(report["counts"]["verified"], 695);
    rig.command("verify", &["--max-ids", "1"]).exits(1).says(&[
        "did not pass",
        "out of order: 1\n  100",
        "and 1 more",
    ]);
    rig.command("verify", &["--where", "id BETWEEN 400 AND 499"]).succeeds().says(&["verified: 100"]);
}

#[test]
fn a_clean_topic_passes_under_live_traffic_and_behind_a_stopped_connector() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    // The writers delete some of their rows, and `verify` cannot check a row that is gone.
    rig.pg.execute("CREATE RULE keep AS ON DELETE TO outbox DO INSTEAD NOTHING");
    rig.insert(1000);
    // Asserts that `verify` passes, and returns the number of rows that are still waiting to be published.
    let verify_and_count_waiting =
        || rig.command("verify", &["--json"]).succeeds().json()["counts"]["on_its_way"].as_u64().unwrap();
    rig.command("verify", &[]).exits(1).says(&["has never run"]);
    rig.crash_at("after-final-checkpoint");
    rig.insert(5);
    assert_eq!(verify_and_count_waiting(), 1005);
    let bridge = rig.start();
    let writers = Writers::start(&rig);
    for _ in 0..6 {
        writers.wait_for_more(300);
        verify_and_count_waiting();
    }
    bridge.terminate().never_says("WARN");
    writers.wait_for_more(100);
    assert!(verify_and_count_waiting() >= 100);
    wait_for("the copies of the slot to go", || rig.slot_count() == 1);
}

#[test]
fn rows_in_a_gap_are_missing_and_not_on_their_way() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(2);
    rig.wait_for_free_slot();
    rig.pg.execute(&format!("SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())", rig.slot()));
    rig.insert(3);
    let report = rig.command("verify", &["--json"]).exits(1).json();
    assert_eq!(report["ids"]["missing"], json!(["1", "2"]));
    assert_eq!(report["counts"]["on_its_way"], 3);
}

#[test]
fn events_that_retention_or_clean_up_removed_are_unverifiable_and_do_not_pass() {
    let rig = Rig::new();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox SELECT FROM generate_series(1, 10)");
    rig.catch_up();
    rig.kafka.delete_records(&rig.topic("account"), java_partition(b"k", 3), 2);
    rig.pg.execute("DELETE FROM outbox WHERE id = 10");
    let report = rig.command("verify", &["--json"]).exits(1).json();
    assert_eq!(report["ids"], json!({ "unverifiable": ["1", "2", "10"] }));
    assert_eq!(report["counts"]["verified"], 7);
    rig.command("verify", &["--where", "id > 2"]).succeeds();
}

#[test]
fn a_connector_that_is_stuck_on_a_bad_row_does_not_pass() {
    let rig = Rig::new();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (metadata) VALUES ('[1]'), (NULL)");
    rig.command("verify", &[]).exits(1).says(&["missing: 1\n  1", "on its way: 1"]);
}

#[test]
fn a_falling_sequence_is_out_of_order_only_within_one_entity() {
    // All three rows have the same key and topic. In the second case the third row has another aggregate type.
    for (topic, third_type, exit) in [("{aggregatetype}", "account", 1), ("{type}", "order", 0)] {
        let mut rig = Rig::new();
        rig.file.outbox = format!("topic = '{}'", rig.topic(topic));
        rig.pg.execute("ALTER TABLE outbox ADD sequence int");
        rig.catch_up();
        rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, sequence) VALUES ('account', 1), ('account', 3), ('{third_type}', 2)"));
        rig.catch_up();
        rig.command("verify", &[]).exits(exit);
    }
}

#[test]
fn the_flag_table_chooses_one_outbox_for_verify_and_replay() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL, region text DEFAULT 'east')");
    rig.file.extra_sections =
        format!("[[outbox]]\ntable = 'second'\ntopic = '{}'", rig.topic("{aggregatetype}"));
    rig.catch_up();
    rig.insert(3);
    // Both outboxes have these ids, in one topic.
    rig.pg.execute("INSERT INTO second OVERRIDING SYSTEM VALUE SELECT * FROM outbox WHERE id <= 2");
    rig.catch_up();
    rig.command("verify", &["--table", "second"]).succeeds().says(&["verified: 2"]);
    rig.command("verify", &["--table", "outbox"]).succeeds().says(&["verified: 3"]);

    let condition = ["--where", "region = 'east'"];
    rig.command("verify", &condition).exits(1).says(&["public.outbox", "--table"]);
    rig.command("replay", &[&condition[..], &["--yes"]].concat())
        .exits(1)
        .says(&["public.outbox", "--table"]);
    rig.command("replay", &[&condition[..], &["--yes", "--table", "second"]].concat())
        .succeeds()
        .says(&["2 rows"]);
    rig.catch_up();
    assert_eq!(rig.records().iter().filter(|record| record.header("replay-id").is_some()).count(), 2);
}
