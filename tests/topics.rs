//! No event is lost silently to a topic's retention, to its limits on records, or when the topic is recreated.

use std::time::{Duration, SystemTime};

use crate::rig::*;

const USE_DEAD_LETTERS: &str = "on_error = 'dead-letter'";
const DAY_MS: i64 = 86_400_000;

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// Commits rows in a session whose commits are dated ten days ago, which is how they look after a long outage.
fn insert_late(rig: &Rig, rows: usize) {
    rig.pg.execute(
        "SELECT pg_replication_origin_create('late') WHERE pg_replication_origin_oid('late') IS NULL",
    );
    rig.pg.execute(&format!(
        "SELECT pg_replication_origin_session_setup('late'); BEGIN; \
         SELECT pg_replication_origin_xact_setup('0/1', now() - interval '10 days'); \
         INSERT INTO outbox (aggregateid) SELECT 'k' || n FROM generate_series(1, {rows}) n; COMMIT; \
         SELECT pg_replication_origin_session_reset()"
    ));
}

fn dead_letter_count(rig: &Rig) -> i64 {
    rig.pg.number("SELECT count(*) FROM outfall.dead_letters")
}

#[test]
fn a_late_event_has_the_time_of_publishing_and_its_commit_time_in_a_header() {
    let mut rig = Rig::new();
    rig.file.outbox = USE_DEAD_LETTERS.into();
    // The topic refuses a record whose timestamp is more than ten minutes old.
    rig.kafka.create_topic(&rig.topic("account"), 3, &[("message.timestamp.before.max.ms", "600000")]);
    rig.catch_up();
    insert_late(&rig, 20);
    let began_ms = now_ms();
    rig.catch_up();
    rig.assert_exactly_once();
    for record in rig.records() {
        let commit_ms: i64 = record.header("commit-time").unwrap().parse().unwrap();
        assert!(record.timestamp_ms >= began_ms);
        assert!((began_ms - commit_ms - 10 * DAY_MS).abs() < DAY_MS / 24);
    }
}

#[test]
fn a_commit_time_that_the_topic_would_delete_or_refuse_stops_the_connector_and_makes_no_dead_letter() {
    let mut rig = Rig::new();
    let topic = rig.topic("account");
    rig.file.outbox = format!("{USE_DEAD_LETTERS}\ndefault_timestamp = 'commit'");
    rig.catch_up();
    insert_late(&rig, 20);
    rig.stops_with("topic", &["10 days old", "would delete it at once", "retention.ms"]);
    rig.kafka.set_topic_config(&topic, "message.timestamp.before.max.ms", "600000");
    rig.stops_with("topic", &["message.timestamp.before.max.ms"]);
    assert_eq!((rig.records().len(), dead_letter_count(&rig)), (0, 0));

    rig.kafka.set_topic_config(&topic, "retention.ms", "-1");
    rig.catch_up();
    rig.assert_exactly_once();
    for record in rig.records() {
        assert_eq!(record.header("commit-time"), Some(record.timestamp_ms.to_string()));
    }
}

#[test]
fn a_backfill_of_rows_older_than_the_retention_stops_before_it_publishes_any() {
    let mut rig = Rig::new();
    rig.pg.execute("ALTER TABLE outbox ADD created_at timestamptz DEFAULT now() - interval '10 days'");
    rig.insert(20);
    rig.file.outbox = "backfill = true\ntimestamp = 'created_at'".into();
    rig.stops_with("topic", &["would delete it at once", "remove `timestamp`"]);
    assert_eq!(rig.records().len(), 0);
    rig.file.outbox = "backfill = true".into();
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn two_refused_records_in_one_batch_stop_the_connector_at_the_first() {
    for delivery in ["", AT_LEAST_ONCE] {
        let mut rig = Rig::new();
        rig.file.kafka = delivery.into();
        // A compacted topic refuses a record without a key.
        rig.kafka.create_topic(&rig.topic("account"), 1, &[("cleanup.policy", "compact")]);
        rig.catch_up();
        rig.insert(20);
        rig.pg.execute("INSERT INTO outbox (aggregateid) VALUES (NULL), (NULL)");
        rig.stops_with("bad-event", &["the row with id \"21\"", "its key is NULL"]);
        let published = rig.records().len();
        rig.stops_with("bad-event", &["the row with id \"21\""]);
        assert!(published >= 20);
        assert_eq!(rig.records().len(), published, "a retry publishes nothing again");
    }
}

#[test]
fn many_refused_records_become_dead_letters_without_a_restart_for_each() {
    // The topic refuses every 25th row, because it has no key, or because it is too large even when compressed.
    let incompressible =
        "(SELECT string_agg(md5(n || ' ' || m), '') FROM generate_series(1, 3000 + n % 700) m)";
    for (config, key, payload) in [
        (("cleanup.policy", "compact"), "CASE WHEN n % 25 > 0 THEN 'k' || n END", "'1'".to_owned()),
        (
            ("max.message.bytes", "30000"),
            "'k' || n",
            format!("CASE WHEN n % 25 = 0 THEN {incompressible} ELSE repeat('x', n % 2 * n * 10) END"),
        ),
    ] {
        let mut rig = Rig::new();
        rig.file.outbox = USE_DEAD_LETTERS.into();
        rig.kafka.create_topic(&rig.topic("account"), 3, &[config]);
        rig.catch_up();
        rig.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT {key}, to_jsonb({payload}::text) FROM generate_series(1, 5000) n"
        ));
        rig.catch_up();
        let restarts = rig.pg.log().matches("starting logical decoding").count();
        assert_eq!((rig.records().len(), dead_letter_count(&rig)), (4800, 200), "{config:?}");
        assert!((2..20).contains(&restarts), "{restarts} starts");
    }
}

#[test]
fn a_topic_that_is_created_again_with_the_same_partitions_is_a_gap() {
    let rig = Rig::new();
    let topic = rig.topic("account");
    let replace_topic = || {
        rig.kafka.delete_topic(&topic);
        rig.kafka.create_topic(&topic, 3, &[]);
    };
    rig.catch_up();
    rig.insert(20);
    rig.catch_up();
    replace_topic();
    rig.insert(5);
    rig.stops_with("topic-replaced", &[&topic, "--from-table"]);
    rig.command("check", &[]).exits(1).says(&["deleted and created again"]);
    rig.recover("--from-table").says(&["20 rows"]);
    let bridge = rig.start();
    rig.wait_for_exactly_once();

    replace_topic();
    wait_within(Duration::from_secs(60), "the watch to notice", || bridge.log().contains("topic-replaced"));
    drop(bridge);
    rig.recover("--accept-gap");
    rig.insert(3);
    rig.catch_up();
    assert_eq!(rig.records().len(), 3);
}

#[test]
fn a_row_cannot_write_to_a_reserved_topic() {
    let mut rig = Rig::new();
    rig.file.outbox = "topic = '{aggregatetype}'".into();
    rig.catch_up();
    // Only the last topic is allowed.
    for topic in [
        &rig.checkpoint_topic(),
        "outfall.checkpoints.other",
        "outfall.connectors",
        "__consumer_offsets",
        &rig.topic("account"),
    ] {
        rig.pg.execute(&format!(
            "INSERT INTO outbox (aggregatetype, aggregateid) VALUES ('{topic}', 'checkpoint')"
        ));
    }
    rig.stops_with("bad-event", &["reserved"]);
    rig.file.outbox += &format!("\n{USE_DEAD_LETTERS}");
    rig.catch_up();
    rig.catch_up();
    assert_eq!((rig.records().len(), dead_letter_count(&rig)), (1, 4));
}
