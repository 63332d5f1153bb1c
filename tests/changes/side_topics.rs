//! Heartbeats, and the `BEGIN` and `END` records around a transaction.

use super::*;

#[test]
fn a_transaction_has_one_begin_and_one_end_with_the_right_counts_through_kills() {
    let mut rig = capturing(ORDERS, "[[table]]\ntable = 'orders'\n[transactions]");
    rig.file.table = "public.outbox".into();
    rig.catch_up();
    // The rows are too large for one Kafka transaction, so a run starts in the middle of them.
    rig.pg.execute(
        "INSERT INTO orders SELECT n, repeat('x', 1000) FROM generate_series(1, 30000) n; INSERT INTO outbox DEFAULT VALUES",
    );
    rig.pg.execute("CREATE TABLE other AS SELECT 1");
    rig.pg.execute("DELETE FROM orders WHERE id = 1");
    for step in ["after-events", "after-commit"] {
        rig.crash_at(step);
    }
    rig.catch_up();

    let mut boundaries =
        Vec::from_iter(rig.kafka.records(&rig.topic("transaction")).iter().map(|it| json(&it.value)));
    let xid = |id: &Value| id.as_str().unwrap().split(':').next().unwrap().parse::<u64>().unwrap();
    boundaries.sort_by_key(|it| (xid(&it["id"]), it["status"].to_string()));
    let summary =
        boundaries.iter().map(|it| format!("{} {}", it["status"].as_str().unwrap(), it["event_count"]));
    assert_eq!(Vec::from_iter(summary), ["BEGIN null", "END 30001", "BEGIN null", "END 1"]);
    assert_eq!(boundaries[1]["data_collections"].as_array().unwrap().len(), 2);

    let envelopes = assert_folds_to_table(&rig, "orders");
    for (index, envelope) in envelopes[..30000].iter().enumerate() {
        assert_eq!(envelope["transaction"]["total_order"], index + 1);
        assert_eq!(xid(&envelope["transaction"]["id"]), xid(&boundaries[0]["id"]));
    }
    rig.assert_exactly_once();
}

#[test]
fn a_transaction_whose_first_change_is_left_out_still_has_its_begin() {
    let mut rig = capturing(
        "CREATE TABLE signals (id serial PRIMARY KEY, type text, data text)",
        "[[table]]\ntable = 'signals'\nsignals = true\n[transactions]",
    );
    rig.file.table = "public.outbox".into();
    rig.file.outbox = "where = \"type <> 'Hidden'\"".into();
    rig.catch_up();
    for first in
        ["INSERT INTO outbox (type) VALUES ('Hidden')", "INSERT INTO signals (type) VALUES ('stop-snapshot')"]
    {
        rig.pg.execute(&format!("{first}; INSERT INTO outbox DEFAULT VALUES"));
    }
    rig.catch_up();
    let records = rig.kafka.records(&rig.topic("transaction"));
    let mut counts =
        Vec::from_iter(records.iter().map(|record| json(&record.value)["event_count"].to_string()));
    counts.sort();
    assert_eq!(counts, ["1", "1", "null", "null"]);
}

#[test]
fn heartbeats_come_while_the_connector_streams_and_a_missing_topic_holds_up_no_event() {
    let mut rig = Rig::new();
    rig.file.create_topics = false;
    rig.file.extra_sections = "[heartbeat]\ninterval = '100ms'".into();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    let bridge = rig.start();
    rig.insert(3);
    rig.wait_for_exactly_once();
    bridge.wait_for_log("heartbeats are missing");

    let topic = format!("__debezium-heartbeat.{}", rig.name);
    rig.kafka.create_topic(&topic, 1, &[]);
    wait_for("heartbeats", || rig.kafka.visible_records(&topic).len() >= 3);
    let records = rig.kafka.visible_records(&topic);
    assert_eq!(json(&records[0].key)["serverName"], *rig.name);
    assert!(json(&records[0].value)["ts_ms"].as_i64() < json(&records[2].value)["ts_ms"].as_i64());
}
