//! Whenever events may be missing, the connector stops, and `outfall recover` gets it running again.

use std::collections::HashSet;

use crate::rig::*;

/// Asserts that every run stops with this fault, that `status` and `check` report the same cause,
/// and that `recover --from-table` then publishes exactly the missing rows.
#[track_caller]
fn assert_stops_and_recovers(rig: &Rig, code: &str, cause: &str) {
    let published = rig.records().len();
    for _ in 0..2 {
        rig.stops_with(code, &[cause, &format!("outfall recover {} --from-table", rig.connector_path())]);
    }
    rig.command("status", &[]).exits(1).says(&[": failed", cause]);
    rig.command("check", &[]).exits(1).says(&[cause]);
    rig.command("recover", &["--from-table"]).exits(1).says(&["Nothing was changed"]);
    assert_eq!(rig.records().len(), published);
    rig.recover("--from-table");
    rig.insert(2);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_dropped_slot_is_not_made_again_unasked() {
    let rig = Rig::new().with_backlog();
    rig.drop_slot();
    rig.stops_with("slot-lost", &[]);
    assert_eq!(rig.slot_count(), 0);
    rig.command("recover", &["--adopt-slot", "--yes"]).exits(1).says(&["does not apply"]);
    rig.command("recover", &["--from-table"]).says(&["5 rows at present"]);
    assert_stops_and_recovers(&rig, "slot-lost", "is gone");
    let records = rig.kafka.records(&rig.checkpoint_topic());
    let audit = records.iter().find(|record| record.key.as_ref().unwrap().starts_with(b"audit")).unwrap();
    assert!(audit.text().contains("recover --from-table") && audit.text().contains("is gone"));
}

#[test]
fn a_recreated_slot_is_a_gap() {
    let rig = Rig::new().with_backlog();
    rig.drop_slot();
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    assert_stops_and_recovers(&rig, "slot-ahead", "past the checkpoint");
}

#[test]
fn accepting_an_advanced_slot_loses_only_the_rows_that_it_skipped() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())", rig.slot()));
    rig.insert(3);
    rig.stops_with("slot-ahead", &["--accept-gap"]);
    rig.recover("--accept-gap").says(&["never published"]);
    rig.command("recover", &["--accept-gap", "--yes"]).exits(1).says(&["has no gap"]);
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { missing: 5, ..Findings::default() });
}

#[test]
fn an_invalidated_slot_stops_with_its_reason() {
    let rig = Rig::with(&["max_slot_wal_keep_size = 16MB"]).with_backlog();
    wait_for("the slot to be invalidated", || {
        rig.pg.execute("SELECT pg_logical_emit_message(false, 'x', 'x'), pg_switch_wal(); CHECKPOINT");
        rig.slot_column("wal_status") == "lost"
    });
    let bridge = rig.spawn();
    bridge.wait_for_state("failed");
    assert_eq!(bridge.metric("outfall_slot_safe_wal_bytes", ""), Some(0.0));
    drop(bridge);
    assert_stops_and_recovers(&rig, "slot-invalidated", "max_slot_wal_keep_size");
}

#[test]
fn a_recreated_publication_is_a_gap() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("DROP PUBLICATION {}", rig.slot()));
    rig.stops_with("publication-lost", &["was dropped"]);
    rig.insert(3);
    rig.pg.execute(&format!("CREATE PUBLICATION {} FOR TABLE outbox", rig.slot()));
    assert_stops_and_recovers(&rig, "publication-lost", "dropped or replaced");
}

#[test]
fn changes_to_the_publication_stop_a_running_connector() {
    let changes = [
        "DROP PUBLICATION {}; INSERT INTO outbox DEFAULT VALUES",
        "ALTER PUBLICATION {} DROP TABLE outbox; INSERT INTO outbox DEFAULT VALUES; ALTER PUBLICATION {} ADD TABLE outbox",
    ];
    for change in changes {
        let rig = Rig::new().with_backlog();
        let bridge = rig.start();
        // Each statement runs in a transaction of its own.
        for statement in change.replace("{}", &rig.slot()).split(';') {
            rig.pg.execute(statement);
        }
        bridge.wait_for_log("code=\"publication-lost\"");
        drop(bridge);
        rig.recover("--from-table");
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

#[test]
fn accepting_a_table_that_left_the_publication_keeps_the_rows_in_the_slot() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("ALTER PUBLICATION {} DROP TABLE outbox", rig.slot()));
    rig.insert(2);
    rig.stops_with("publication-lost", &["has been out of the publication"]);
    rig.recover("--accept-gap");
    rig.insert(1);
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { missing: 2, ..Findings::default() });
}

#[test]
fn a_slot_older_than_its_publication_is_explained() {
    let rig = Rig::new();
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    rig.insert(3);
    rig.pg.execute(&format!("CREATE PUBLICATION {} FOR TABLE outbox", rig.slot()));
    rig.stops_with("no-checkpoint", &["--adopt-slot"]);
    rig.recover("--adopt-slot");
    rig.stops_with("publication-lost", &["when the publication did not exist"]);
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_deleted_checkpoint_topic_needs_a_decision_and_positions_still_rise() {
    let rig = Rig::new().with_backlog();
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    assert_stops_and_recovers(&rig, "no-checkpoint", "the checkpoint was deleted");

    // The slot is intact, so adopting it works too.
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.insert(5);
    rig.recover("--adopt-slot");
    rig.catch_up();
    rig.assert_exactly_once();
    rig.command("recover", &["--adopt-slot", "--yes"]).exits(1).says(&["has a checkpoint"]);
}

#[test]
fn a_checkpoint_topic_deleted_under_a_running_connector_stops_it() {
    let mut rig = Rig::new().with_backlog();
    rig.file.kafka = "properties.'transaction.timeout.ms' = 3000".into();
    let bridge = rig.start();
    rig.wait_for_exactly_once();
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.insert(5);
    bridge.wait_for_log("code=\"no-checkpoint\"");
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_restored_disk_copy_is_noticed_even_once_its_wal_has_passed_the_checkpoint() {
    let mut rig = Rig::new().with_backlog();
    let mut copy = rig.pg.disk_copy();
    for _ in 0..100 {
        rig.insert(1);
    }
    rig.catch_up();
    copy.start();
    rig.pg = copy;
    rig.file.url = rig.pg.url();
    rig.stops_with("restored", &["WAL ends at"]);

    // The restored database gives the same ids to other events, and its WAL grows past the checkpoint.
    for _ in 0..300 {
        rig.insert(1);
    }
    let before = rig.records().len();
    rig.stops_with("restored", &["other transactions than those that were published"]);
    assert_eq!(rig.records().len(), before);
    rig.recover("--from-table").says(&["300 rows at present"]);
    rig.catch_up();
    // Every payload is random.
    // There are 15 from before the copy, 100 from the original and 300 from the copy.
    let records = rig.records();
    let values: HashSet<_> = records.iter().map(|record| record.text().to_owned()).collect();
    assert_eq!(records.len(), 415);
    assert_eq!(values.len(), 415);
    assert!(rig.pg.column("SELECT payload FROM outbox").iter().all(|payload| values.contains(payload)));
}

#[test]
fn an_interrupted_recovery_is_atomic_or_asks_to_be_run_again() {
    let rig = Rig::new().with_backlog();
    let writers = Writers::start(&rig);
    // A deleted row cannot be recovered from the table.
    // So block deletes, and do not expect rows that are gone.
    rig.pg.execute("CREATE RULE keep AS ON DELETE TO outbox DO INSTEAD NOTHING; DELETE FROM ledger WHERE id NOT IN (SELECT id FROM outbox)");
    let interrupt_at = |step: &str| {
        Bridge::spawn(
            outfall()
                .args(["recover", &rig.connector_path(), "--from-table", "--yes"])
                .env("OUTFALL_CRASH_AT", step),
        )
        .finish()
        .was_killed();
    };
    // A recovery keeps a healthy slot, so it is a single write that either happens or does not.
    for step in ["after-fencing", "before-commit", "after-recovery-checkpoint"] {
        interrupt_at(step);
        rig.catch_up();
    }

    // Without a slot, a recovery has several steps, and the connector stops until all of them are done.
    rig.drop_slot();
    for step in ["after-recovery-checkpoint", "after-slot-drop"] {
        interrupt_at(step);
        rig.stops_with("unfinished-recovery", &["--from-table"]);
    }
    rig.recover("--from-table");
    rig.crash_at("after-batch");
    drop(writers);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn recover_takes_the_slot_from_running_workers_and_gives_it_back() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute("CREATE RULE keep AS ON DELETE TO outbox DO INSTEAD NOTHING");
    let _bridge = rig.start();
    let standby_worker = rig.spawn();
    let writers = Writers::start(&rig);
    standby_worker.wait_for_state("standby");
    rig.command("recover", &["--accept-gap", "--yes"]).exits(1).says(&["has no gap"]);
    rig.recover("--from-table").says(&["Take the slot from the running worker"]);
    writers.wait_for_more(200);
    drop(writers);
    rig.wait_for_exactly_once();
}

#[test]
fn the_where_flag_keeps_rows_out_of_a_recovery() {
    let mut rig = Rig::new();
    rig.insert(100);
    rig.file.outbox = "backfill = false".into();
    rig.catch_up();
    rig.insert(5);
    rig.drop_slot();
    rig.command("recover", &["--from-table", "--where", "nonsense", "--yes"])
        .exits(1)
        .says(&["\"nonsense\" does not exist"]);
    // Neither the OR nor the SQL comment may change the meaning of the query around the condition.
    rig.command("recover", &["--from-table", "--where", "id > 100 OR id < 0 -- new ones", "--yes"])
        .succeeds()
        .says(&["`backfill = false` left out"]);
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { missing: 100, ..Findings::default() });
}

/// Set `OUTFALL_PG_UPGRADE_TO` to upgrade to another major version. By default, the version stays the same.
#[test]
fn the_upgrade_runbook_loses_nothing() {
    let mut rig = Rig::new().with_backlog();
    let target_major = std::env::var("OUTFALL_PG_UPGRADE_TO").ok();
    let target_bin = target_major.map(|major| run(servers().args(["pg-bin", &major])));
    let mut new = Postgres::other_cluster(target_bin);
    rig.catch_up();
    rig.drop_slot();
    rig.pg.stop();
    let mut upgrade = new.tool("pg_upgrade");
    upgrade.args(["-U", "postgres", "-b", &rig.pg.bin, "-B", &new.bin]);
    upgrade.args(["-p", &rig.pg.port.to_string(), "-P", &new.port.to_string()]);
    upgrade.arg("-d").arg(&rig.pg.folder).arg("-D").arg(&new.folder);
    run(&mut upgrade);
    new.start();
    rig.pg = new;
    rig.file.url = rig.pg.url();
    rig.stops_with("other-database", &["upgraded or replaced"]);
    rig.recover("--accept-gap");
    rig.insert(5);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_table_that_left_the_publication_with_its_schema_or_its_parent_is_a_gap() {
    let mut entries = vec!["TABLE parent"];
    if Rig::new().pg.major_version() >= 15 {
        entries.push("TABLES IN SCHEMA public");
    }
    for entry in entries {
        let rig = Rig::new();
        let alter = |verb| rig.pg.execute(&format!("ALTER PUBLICATION {} {verb} {entry}", rig.slot()));
        rig.pg.execute(&format!(
            "CREATE TABLE parent (LIKE outbox) PARTITION BY RANGE (id); ALTER TABLE parent ATTACH PARTITION outbox DEFAULT; CREATE PUBLICATION {}",
            rig.slot()
        ));
        alter("ADD");
        rig.catch_up();
        alter("DROP");
        rig.insert(5);
        alter("ADD");
        rig.stops_with("publication-lost", &["has been out of the publication"]);
    }
}

#[test]
fn a_slot_is_not_adopted_over_an_unfinished_backfill() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    rig.insert(500);
    rig.crash_at("after-final-checkpoint");
    rig.command("recover", &["--accept-gap", "--yes"]).exits(1).says(&["has no gap"]);
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.command("recover", &["--adopt-slot", "--yes"]).exits(1).says(&["500 rows of an unfinished backfill"]);
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_gap_that_shows_only_in_the_stream_can_be_accepted() {
    let rig = Rig::new();
    // The slot has three rows from before the publication existed, and Postgres cannot decode them.
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", rig.slot()));
    rig.insert(3);
    rig.pg.execute(&format!("CREATE PUBLICATION {} FOR TABLE outbox", rig.slot()));
    rig.recover("--adopt-slot");
    rig.recover("--accept-gap");
    rig.insert(2);
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { missing: 3, ..Findings::default() });
}
