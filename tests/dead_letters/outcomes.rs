//! A replay reports what really happened to its rows, even when no command is waiting for the result.

use super::*;

/// Starts a replay of every row, without waiting for the command to exit.
fn spawn_replay(rig: &Rig) -> Bridge {
    Bridge::spawn(outfall().args(["replay", &rig.connector_path(), "--where", "true", "--yes"]))
}

#[test]
fn a_queued_replay_reports_the_rows_that_it_could_not_publish() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = false".into();
    rig.insert_each(&[("a", "NULL"), ("b", BAD_METADATA), ("c", BAD_METADATA)]);
    rig.catch_up();
    rig.wait_for_free_slot();
    let queued = rig.command("replay", &["--where", "true", "--yes", "--json"]).succeeds().json();
    let id = queued["outcome"]["replay_id"].as_str().unwrap();
    rig.command("status", &[]).succeeds().says(&[&format!("{id}: 3 rows to go")]);
    rig.catch_up().says(&[&format!("the replay {id} leaves out 2 rows"), "its metadata column"]);
    rig.command("status", &[]).succeeds().says(&[&format!("{id}: 2 rows could not be published")]);
    assert_eq!(rig.published_ids(), ["1"]);

    // Failures that are eight days old are forgotten at the next replay.
    rig.pg.execute("UPDATE outfall.replays SET timestamp_ms = timestamp_ms - 8 * 24 * 3600 * 1000");
    rig.command("replay", &["--key", "a", "--yes"]).succeeds();
    rig.catch_up();
    rig.command("status", &[]).succeeds().never_says(id);
}

#[test]
fn a_replay_is_not_reported_as_published_when_the_slot_passes_its_signal_before_its_commit() {
    let rig = rig_with_dead_letters();
    rig.insert(3);
    rig.catch_up();
    // This trigger blocks the command after it has written its signal, and before it commits.
    rig.pg.execute(
        "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON outfall.audit INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pause()",
    );
    let mut lock_holder = rig.pg.client();
    lock_holder.batch_execute("SELECT pg_advisory_lock(7)").unwrap();
    let replay = spawn_replay(&rig);
    wait_for("the command to wait", || rig.pg.number("SELECT count(*) FROM pg_locks WHERE NOT granted") == 1);
    // Publishing one more row moves the slot past the uncommitted signal.
    rig.insert(1);
    rig.catch_up();
    rig.wait_for_free_slot();
    drop(lock_holder);
    replay.finish().succeeds().says(&["Queued 3 rows"]);
    assert_eq!(rig.records().len(), 4);
    rig.catch_up();
    assert_eq!(rig.records().len(), 7);
}

#[test]
fn a_replay_is_not_reported_as_published_when_the_connector_skips_its_signal() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.insert(3);
    // The worker logs in as a role that cannot use Outfall's tables. The command logs in as a superuser.
    rig.pg.execute("CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON outbox TO app");
    let operator_url = rig.file.url.clone();
    rig.file.url = operator_url.replace("postgres@", "app@");
    let bridge = rig.start();
    rig.file.url = operator_url;
    spawn_replay(&rig).finish().succeeds().says(&["Queued 3 rows"]);
    bridge.wait_for_log("skipping a signal");
    assert_eq!(rig.records().len(), 3);

    // The first run sends the skipped signal again, and the second is sure to read it.
    drop(bridge);
    rig.catch_up();
    rig.catch_up();
    assert_eq!(rig.records().len(), 6, "a run with permission to use the tables must publish the replay");
}

#[test]
fn a_replay_counts_its_failures_however_many_causes_they_have() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = false".into();
    // Each row has a different invalid topic name, and so a different cause.
    rig.pg
        .execute("INSERT INTO outbox (aggregatetype) SELECT 'no good ' || n FROM generate_series(1, 150) n");
    let _bridge = rig.start();
    spawn_replay(&rig).finish().exits(1).says(&["Published 0 rows"]);
}

#[test]
fn a_replay_reported_as_published_is_complete_despite_crashes_retries_and_repartitions() {
    let rig = rig_with_dead_letters();
    rig.insert(200);
    rig.catch_up();
    let topic = rig.topic("account");
    let count_replayed = |id: &str| {
        rig.records().iter().filter(|record| record.header("replay-id").as_deref() == Some(id)).count()
    };
    let mut ids = Vec::new();
    for round in 0..sized(6, 75) {
        let step = ["after-marks", "before-commit:2", "after-commit:2", "after-marks:2"][round % 4];
        let bridge = rig.spawn_with(&[("OUTFALL_CRASH_AT", step)]);
        rig.insert_each(&[(&format!("bad{round}"), BAD_METADATA)]);
        let retry = Bridge::spawn(outfall().args(["dead-letters", "retry", &rig.connector_path(), "--all"]));
        let replayed = rig.command("replay", &["--where", "id <= 200", "--yes", "--json"]).succeeds().json();
        retry.finish();
        drop(bridge);
        if round % 3 == 2 {
            rig.kafka.grow_topic(&topic, 4 + round as i32 / 3);
            rig.command("repartition", &["--topic", &topic, "--yes"]).succeeds();
        }
        let id = replayed["outcome"]["replay_id"].as_str().unwrap().to_owned();
        // No worker is running now, so a replay that was reported as published must already be in Kafka.
        if replayed["outcome"]["is_carried_out"] == true {
            let is_from_this_replay = |record: &&Record| record.header("replay-id").as_ref() == Some(&id);
            wait_for("the replay", || {
                rig.kafka.visible_records(&topic).iter().filter(is_from_this_replay).count() == 200
            });
        }
        ids.push(id);
    }
    rig.catch_up();
    assert_eq!(Vec::from_iter(ids.iter().map(|id| count_replayed(id))), vec![200; ids.len()]);
}
