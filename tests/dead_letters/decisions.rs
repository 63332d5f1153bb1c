//! An operator's decision holds, even for a dead letter that no checkpoint covers yet.

use super::*;

/// The connector is killed before it commits one transaction, which has a
/// sound event of `a`, a bad one and a held one, and a bad event of `b`. With `backfill`, they are old rows.
fn killed_before_its_commit(backfill: bool) -> Rig {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{KEEP}\nbackfill = true");
    if !backfill {
        rig.catch_up();
    }
    rig.pg.execute(
        "INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[1]'), ('a', NULL), ('b', '[1]')",
    );
    rig.crash_at("after-dead-letters");
    rig.wait_for_free_slot();
    assert_eq!(rig.waiting(), ["2:bad", "3:held", "4:bad"]);
    rig
}

/// Corrects the event of `a`, and discards that of `b`.
fn decide(rig: &Rig) {
    rig.letters("retry", &["--id", "2", "--set", "metadata={}"]).succeeds();
    rig.letters("discard", &["--id", "4", "--yes"]).succeeds();
}

#[track_caller]
fn assert_decisions_hold(rig: &Rig) {
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1", "2", "3"]);
    assert_eq!(rig.waiting(), Vec::<String>::new());
    assert_eq!(rig.pg.number("SELECT count(discarded_at) FROM outfall.dead_letters"), 1);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.refusals"), 0);
}

#[test]
fn a_discarded_event_stays_unpublished_when_its_transaction_is_read_again() {
    let mut rig = keeping();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.file.create_topics = false;
    rig.file.kafka = "properties.'message.max.bytes' = 20000".into();
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, payload) VALUES ('account', to_jsonb(repeat('x', 30000))), ('order', '{}'), ('account', '{}')",
    );
    rig.stops_with("topic", &["does not exist"]);
    rig.letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.kafka.create_topic(&rig.topic("order"), 3, &[]);
    rig.file.kafka = String::new();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["3"]);
    assert_eq!(rig.kafka.records(&rig.topic("order")).len(), 1);
}

#[test]
fn decisions_outlast_crashes_and_an_earlier_signal_does_not_carry_them_out_of_order() {
    let rig = keeping();
    rig.pg.execute(&format!(
        "SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {}'); \
         INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[1]'), ('a', NULL), ('b', '[1]')",
        rig.slot()
    ));
    rig.crash_at("after-dead-letters");
    rig.wait_for_free_slot();
    decide(&rig);
    rig.crash_at("after-marks");
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_outlast_repairs_that_read_the_same_wal_again() {
    let rig = killed_before_its_commit(false);
    decide(&rig);
    for _ in 0..2 {
        rig.pg.execute(&format!(
            "ALTER PUBLICATION {0} DROP TABLE outbox; ALTER PUBLICATION {0} ADD TABLE outbox",
            rig.slot()
        ));
        rig.recover("--accept-gap");
    }
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_outlast_a_repair_that_publishes_from_the_table() {
    let rig = killed_before_its_commit(false);
    decide(&rig);
    rig.drop_slot();
    rig.recover("--from-table");
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_about_old_rows_outlast_a_repair_that_carries_the_backfill_on() {
    let rig = killed_before_its_commit(true);
    decide(&rig);
    rig.drop_slot();
    rig.recover("--accept-gap");
    assert_decisions_hold(&rig);
}

#[test]
fn discarding_some_gets_one_transaction_past_the_limit() {
    let mut rig = keeping();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.pg.execute("INSERT INTO outbox (aggregateid, metadata) SELECT n, '[1]' FROM generate_series(1, 5) n");
    rig.stops_with("dead-letter-limit", &["Discard some"]);
    for id in ["1", "2"] {
        rig.letters("discard", &["--id", id, "--yes"]).succeeds();
    }
    rig.catch_up();
    assert_eq!(rig.waiting(), ["3:bad", "4:bad", "5:bad"]);
}

#[test]
fn discarding_a_bad_event_frees_more_held_events_than_the_limit() {
    let mut rig = keeping();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.pg.execute("INSERT INTO outbox (aggregateid) SELECT 'a' FROM generate_series(1, 5)");
    rig.stops_with("dead-letter-limit", &["Discard some"]);
    rig.letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["2", "3", "4", "5", "6", "7"]);
}

#[test]
fn a_correction_that_comes_while_an_earlier_retry_is_tried_is_not_overwritten() {
    let rig = keeping();
    rig.emit(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.wait_for_free_slot();
    let bridge = rig.start();
    // The run has read the letter when it comes to wait for this lock.
    let mut holder = rig.pg.client();
    holder.batch_execute("BEGIN; SELECT FROM outfall.runs FOR UPDATE").unwrap();
    let retry = |flags: &[&str]| {
        Bridge::spawn(outfall().args(["dead-letters", "retry", &rig.path(), "--id", "1"]).args(flags))
    };
    let _first = retry(&[]);
    wait_for("the run to wait", || rig.pg.number("SELECT count(*) FROM pg_locks WHERE NOT granted") == 1);
    let _second = retry(&["--set", "metadata={}"]);
    wait_for("the correction", || rig.pg.number("SELECT count(original) FROM outfall.dead_letters") == 1);
    holder.batch_execute("COMMIT").unwrap();
    wait_for("the corrected event", || bridge.published() == 1);
}
