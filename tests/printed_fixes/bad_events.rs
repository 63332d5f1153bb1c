//! Faults about bad events and dead letters.

use super::*;

/// Corrects the bad event with the id 16, and asserts that all 17 events are then published.
#[track_caller]
fn assert_recovered_with_dead_letter(rig: &Rig) {
    rig.catch_up();
    let retry = ["dead-letters", "retry", &rig.connector_path(), "--id", "16", "--set", "metadata={}"];
    Bridge::spawn(outfall().args(retry)).finish().succeeds();
    rig.catch_up();
    assert_eq!(rig.records().len(), 17);
}

const BAD_AND_HELD: &str = "INSERT INTO outbox (aggregateid, metadata) VALUES ('a', '[1]'), ('a', NULL)";

#[test]
fn bad_event() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(BAD_AND_HELD);
    run_command(&message(&rig, "bad-event"), "outfall recover ", "--yes");
    assert_recovered_with_dead_letter(&rig);
}

#[test]
fn dead_letter_limit_and_then_dead_letters_lost() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'\n[dead_letters]\nlimit = 1".into();
    let mut rig = rig.with_backlog();
    rig.pg.execute(BAD_AND_HELD);
    let at_limit = message(&rig, "dead-letter-limit");
    rig.file.outbox =
        format!("on_error = 'dead-letter'\n[dead_letters]\n{} = 9", quoted_in(&at_limit, "limit"));
    rig.catch_up();
    rig.pg.execute("DROP SCHEMA outfall CASCADE");
    run_command(&message(&rig, "dead-letters-lost"), "outfall recover ", "--yes");
    assert_recovered_with_dead_letter(&rig);
}
