//! A row that cannot be published stops its connector, with a fault that names the row and the cause.

use crate::rig::*;

/// Inserts a row whose random payload has about `bytes` bytes. The payload starts with `payload-marker`,
/// so that a test can check that no message quotes it.
fn insert_large(rig: &Rig, bytes: usize) {
    rig.pg.execute(&format!(
        "INSERT INTO outbox (payload) SELECT to_jsonb('payload-marker' || string_agg(md5(random()::text), '')) FROM generate_series(1, {})",
        bytes / 32
    ));
}

#[test]
fn an_event_too_large_for_its_topic_is_named_and_is_published_once_the_limit_is_raised() {
    for mode in ["", AT_LEAST_ONCE] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
        rig.catch_up();
        rig.insert(10);
        insert_large(&rig, 2_000_000);
        rig.pg.execute("INSERT INTO outbox DEFAULT VALUES");
        let words = [
            "id \"11\" of public.outbox",
            "at position 0001-",
            "larger than the topic",
            "(1.0 MiB)",
            "Raise that topic's max.message.bytes",
        ];
        rig.stops_with("bad-event", &words).never_says("payload-marker");
        assert_eq!(rig.findings().missing, 2, "only the bad event and the next event of its key wait");

        rig.kafka.set_topic_config(&rig.topic("account"), "max.message.bytes", "4000000");
        rig.catch_up();
        let findings = rig.findings();
        let allowed_repeats = if mode == AT_LEAST_ONCE { findings.repeated } else { 0 };
        assert_eq!(findings, Findings { repeated: allowed_repeats, ..Findings::default() });
    }
}

#[test]
fn small_events_are_published_to_a_topic_whose_size_limit_is_below_a_batch() {
    let rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[("max.message.bytes", "10000")]);
    rig.catch_up();
    for _ in 0..50 {
        insert_large(&rig, 2000);
    }
    rig.catch_up();
    rig.assert_exactly_once();
    insert_large(&rig, 20_000);
    rig.stops_with("bad-event", &["id \"51\""]);
}

#[test]
fn events_too_large_for_the_client_or_for_memory_are_named_in_stream_and_backfill() {
    for (bytes, is_backfill, cause) in [
        (9_000_000, false, "Kafka client accepts"),
        (40_000_000, false, "Outfall reads"),
        (40_000_000, true, "Outfall reads"),
    ] {
        let mut rig = Rig::new();
        rig.file.outbox = "backfill = true".into();
        if !is_backfill {
            // This creates the slot, so the rows below arrive through the stream.
            rig.catch_up();
        }
        rig.insert(2);
        rig.pg.execute(&format!("INSERT INTO outbox (payload) VALUES (to_jsonb(repeat('x', {bytes})))"));
        rig.stops_with("bad-event", &["id \"3\"", cause, "message.max.bytes"]);
        assert_eq!(rig.records().len(), 2);
    }
}

#[test]
fn a_bad_row_holds_back_its_own_transaction_and_none_before_it() {
    let cases = [
        ("aggregatetype", "'a b'", "only ASCII letters"),
        ("aggregatetype", "repeat('x', 250)", "at most 249"),
        ("aggregatetype", "NULL", "\"aggregatetype\" is NULL"),
        ("metadata", "'[\"payload-marker\"]'", "its metadata column"),
    ];
    for (column, value, cause) in cases {
        let rig = Rig::new();
        rig.catch_up();
        rig.insert(4);
        rig.pg.execute(&format!(
            "INSERT INTO outbox DEFAULT VALUES; INSERT INTO outbox ({column}) VALUES ({value})"
        ));
        rig.stops_with("bad-event", &["id \"6\" of public.outbox", "at position", cause])
            .never_says("payload-marker");
        assert_eq!(rig.records().len(), 4);
    }
}

#[test]
fn a_null_key_on_a_compacted_topic_is_named_without_waiting_for_other_events_to_time_out() {
    let mut rig = Rig::new();
    // A run that waited for this timeout would exceed the time that the test allows it.
    rig.file.kafka = "properties.'transaction.timeout.ms' = 600000".into();
    rig.kafka.create_topic(&rig.topic("account"), 1, &[("cleanup.policy", "compact")]);
    rig.catch_up();
    rig.insert(5);
    rig.pg.execute("INSERT INTO outbox (aggregateid) VALUES ('a'), (NULL), ('b')");
    rig.stops_with("bad-event", &["id \"7\"", "takes no NULL key"]);
}

#[test]
fn a_missing_topic_fails_the_connector_until_someone_creates_it() {
    let mut rig = Rig::new();
    rig.file.create_topics = false;
    let bridge = rig.start();
    rig.insert(3);
    bridge.wait_for_state("failed");
    bridge.wait_for_log(&format!("the topic \"{}\" does not exist", rig.topic("account")));
    rig.wait_for_free_slot();
    assert_eq!(rig.kafka.partition_count(&rig.topic("account")), 0);
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    bridge.wait_for_state("streaming");
    rig.wait_for_exactly_once();
}

#[test]
fn a_deleted_topic_is_not_recreated_silently() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(10);
    rig.catch_up();
    rig.kafka.delete_topic(&rig.topic("account"));
    rig.insert(1);
    rig.stops_with("topic", &["has been deleted", "with 3 partitions"]);

    // The new topic lacks the published events, and has fewer partitions than the pinned count.
    rig.kafka.create_topic(&rig.topic("account"), 2, &[]);
    rig.stops_with("topic-replaced", &["deleted and created again"]);
    rig.recover("--from-table");
    rig.stops_with("topic", &["Raise its partition count to 3"]);
    rig.kafka.grow_topic(&rig.topic("account"), 3);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn the_first_of_two_adjacent_bad_events_is_named() {
    let mut rig = Rig::new();
    rig.file.create_topics = false;
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.catch_up();
    rig.insert(2);
    // Row 3 is too large for its topic, and the topic of row 4 does not exist.
    insert_large(&rig, 1_900_000);
    rig.pg.execute("INSERT INTO outbox (aggregatetype) VALUES ('absent')");
    rig.stops_with("bad-event", &["id \"3\""]);
    assert_eq!(rig.records().len(), 2);
}
