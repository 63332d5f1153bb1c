//! An operator's decision to retry or discard a dead letter survives crashes and repairs, even when no
//! checkpoint covers that dead letter yet.

use super::*;

/// How the connector reads a test's rows.
#[derive(PartialEq)]
enum RowsFrom {
    Stream,
    Backfill,
}

/// A connector that was killed after it stored three dead letters, and before it committed to Kafka.
///
/// The four rows are from one transaction. Entity `a` has a valid event (1), a bad one (2) and a held one (3).
/// Entity `b` has a bad event (4).
fn rig_killed_before_commit(rows_from: RowsFrom) -> Rig {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{ON_ERROR_DEAD_LETTER}\nbackfill = true");
    if rows_from == RowsFrom::Stream {
        rig.catch_up();
    }
    rig.pg.execute(
        "INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[1]'), ('a', NULL), ('b', '[1]')",
    );
    rig.crash_at("after-dead-letters");
    rig.wait_for_free_slot();
    assert_eq!(rig.waiting_dead_letters(), ["2:bad", "3:held", "4:bad"]);
    rig
}

fn correct_a_and_discard_b(rig: &Rig) {
    rig.dead_letters("retry", &["--id", "2", "--set", "metadata={}"]).succeeds();
    rig.dead_letters("discard", &["--id", "4", "--yes"]).succeeds();
}

/// Runs the connector, and checks that all of `a` is published in order and that `b` stays discarded.
#[track_caller]
fn assert_decisions_hold(rig: &Rig) {
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1", "2", "3"]);
    assert_eq!(rig.waiting_dead_letters(), Vec::<String>::new());
    assert_eq!(rig.pg.number("SELECT count(discarded_at) FROM outfall.dead_letters"), 1);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.refusals"), 0);
}

#[test]
fn a_discarded_event_stays_unpublished_when_its_transaction_is_read_again() {
    let mut rig = rig_with_dead_letters();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.file.create_topics = false;
    rig.file.kafka = "properties.'message.max.bytes' = 20000".into();
    // Event 1 is too large and becomes a dead letter. The missing topic of event 2 then stops the run before
    // its checkpoint.
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, payload) VALUES ('account', to_jsonb(repeat('x', 30000))), ('order', '{}'), ('account', '{}')",
    );
    rig.stops_with("topic", &["does not exist"]);
    rig.dead_letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.kafka.create_topic(&rig.topic("order"), 3, &[]);
    // Without the size limit, event 1 could be published when it is read again.
    rig.file.kafka = String::new();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["3"]);
    assert_eq!(rig.kafka.records(&rig.topic("order")).len(), 1);
}

#[test]
fn decisions_survive_crashes_and_an_earlier_signal_does_not_apply_them_out_of_order() {
    let rig = rig_with_dead_letters();
    rig.pg.execute(&format!(
        "SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {}'); \
         INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[1]'), ('a', NULL), ('b', '[1]')",
        rig.slot()
    ));
    rig.crash_at("after-dead-letters");
    rig.wait_for_free_slot();
    correct_a_and_discard_b(&rig);
    rig.crash_at("after-marks");
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_survive_repairs_that_read_the_same_wal_again() {
    let rig = rig_killed_before_commit(RowsFrom::Stream);
    correct_a_and_discard_b(&rig);
    for _ in 0..2 {
        // A changed publication counts as a gap, but the repair keeps the slot and its WAL.
        rig.pg.execute(&format!(
            "ALTER PUBLICATION {0} DROP TABLE outbox; ALTER PUBLICATION {0} ADD TABLE outbox",
            rig.slot()
        ));
        rig.recover("--accept-gap");
    }
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_survive_a_repair_that_publishes_from_the_table() {
    let rig = rig_killed_before_commit(RowsFrom::Stream);
    correct_a_and_discard_b(&rig);
    rig.drop_slot();
    rig.recover("--from-table");
    assert_decisions_hold(&rig);
}

#[test]
fn decisions_about_backfilled_rows_survive_a_repair_that_continues_the_backfill() {
    let rig = rig_killed_before_commit(RowsFrom::Backfill);
    correct_a_and_discard_b(&rig);
    rig.drop_slot();
    rig.recover("--accept-gap");
    assert_decisions_hold(&rig);
}

#[test]
fn discarding_lets_a_transaction_with_more_bad_rows_than_the_limit_through() {
    let mut rig = rig_with_dead_letters();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.pg.execute("INSERT INTO outbox (aggregateid, metadata) SELECT n, '[1]' FROM generate_series(1, 5) n");
    rig.stops_with("dead-letter-limit", &["Discard some"]);
    for id in ["1", "2"] {
        rig.dead_letters("discard", &["--id", id, "--yes"]).succeeds();
    }
    rig.catch_up();
    assert_eq!(rig.waiting_dead_letters(), ["3:bad", "4:bad", "5:bad"]);
}

#[test]
fn discarding_a_bad_event_releases_more_held_events_than_the_limit() {
    let mut rig = rig_with_dead_letters();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.pg.execute("INSERT INTO outbox (aggregateid) SELECT 'a' FROM generate_series(1, 5)");
    rig.stops_with("dead-letter-limit", &["Discard some"]);
    rig.dead_letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["2", "3", "4", "5", "6", "7"]);
}

#[test]
fn a_correction_made_during_an_earlier_retry_is_not_overwritten() {
    let rig = rig_with_dead_letters();
    rig.insert_each(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.wait_for_free_slot();
    let bridge = rig.start();
    // This lock blocks the run after it has read the dead letter, and before it stores the result of the retry.
    let mut lock_holder = rig.pg.client();
    lock_holder.batch_execute("BEGIN; SELECT FROM outfall.runs FOR UPDATE").unwrap();
    let retry = |flags: &[&str]| {
        Bridge::spawn(
            outfall().args(["dead-letters", "retry", &rig.connector_path(), "--id", "1"]).args(flags),
        )
    };
    let _first = retry(&[]);
    wait_for("the run to wait", || rig.pg.number("SELECT count(*) FROM pg_locks WHERE NOT granted") == 1);
    let _second = retry(&["--set", "metadata={}"]);
    wait_for("the correction", || rig.pg.number("SELECT count(original) FROM outfall.dead_letters") == 1);
    lock_holder.batch_execute("COMMIT").unwrap();
    wait_for("the corrected event", || bridge.published() == 1);
}
