//! Faults after which events may be missing.

use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::*;

#[track_caller]
fn assert_printed_recovery_works(rig: &Rig, code: &str) {
    run_command(&message(rig, code), "outfall recover ", "--yes");
    assert_recovered(rig);
}

#[test]
fn slot_lost() {
    let rig = Rig::new().with_backlog();
    rig.drop_slot();
    assert_printed_recovery_works(&rig, "slot-lost");
}

#[test]
fn slot_ahead() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("SELECT pg_replication_slot_advance('{}', pg_current_wal_lsn())", rig.slot()));
    assert_printed_recovery_works(&rig, "slot-ahead");
}

#[test]
fn slot_invalidated() {
    let rig = Rig::with(&["max_slot_wal_keep_size = 16MB"]).with_backlog();
    wait_for("the slot to be invalidated", || {
        rig.pg.execute("SELECT pg_logical_emit_message(false, 'x', 'x'), pg_switch_wal(); CHECKPOINT");
        rig.slot_column("wal_status") == "lost"
    });
    assert_printed_recovery_works(&rig, "slot-invalidated");
}

#[test]
fn restored() {
    let mut rig = Rig::new().with_backlog();
    let mut copy = rig.pg.disk_copy();
    rig.pg.execute("CREATE TABLE filler AS SELECT generate_series(1, 100000)");
    rig.catch_up();
    copy.start();
    rig.pg = copy;
    rig.file.url = rig.pg.url();
    assert_printed_recovery_works(&rig, "restored");
}

#[test]
fn other_database() {
    let mut rig = Rig::new().with_backlog();
    rig.pg.execute("CREATE DATABASE copied TEMPLATE postgres");
    rig.drop_slot();
    rig.file.url = format!("{}/copied", rig.file.url.rsplit_once('/').unwrap().0);
    run_command(&message(&rig, "other-database"), "outfall recover ", "--yes");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn publication_lost() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("DROP PUBLICATION {}", rig.slot()));
    rig.insert(2);
    assert_printed_recovery_works(&rig, "publication-lost");
}

#[test]
fn publication_changed() {
    let rig = Rig::new().with_backlog();
    rig.pg.execute(&format!("ALTER PUBLICATION {} SET (publish = 'insert, truncate')", rig.slot()));
    assert_printed_recovery_works(&rig, "publication-changed");
}

#[test]
fn publication() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE PUBLICATION own FOR TABLE outbox WITH (publish = 'update')");
    rig.file.postgres = "publication = 'own'".into();
    run_statement(&rig, &message(&rig, "publication"), "ALTER PUBLICATION");
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn topic_and_then_topic_replaced() {
    let rig = Rig::new().with_backlog();
    rig.kafka.delete_topic(&rig.topic("account"));
    assert!(message(&rig, "topic").contains("with 3 partitions"));
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    assert_printed_recovery_works(&rig, "topic-replaced");
}

#[test]
fn no_checkpoint() {
    let rig = Rig::new().with_backlog();
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    assert_printed_recovery_works(&rig, "no-checkpoint");
}

#[test]
fn old_rows_and_then_backfill_lost() {
    let mut rig = Rig::new();
    rig.insert(20);
    rig.file.outbox = quoted_in(&message(&rig, "old-rows"), "backfill").into();
    rig.crash_at("after-final-checkpoint");
    rig.pg.execute("TRUNCATE outfall.backfill");
    assert_printed_recovery_works(&rig, "backfill-lost");
}

#[test]
fn unfinished_recovery() {
    let rig = Rig::new().with_backlog();
    rig.drop_slot();
    let recover = ["recover", &rig.connector_path(), "--from-table", "--yes"];
    Bridge::spawn(outfall().args(recover).env("OUTFALL_CRASH_AT", "after-recovery-checkpoint"))
        .finish()
        .was_killed();
    assert_printed_recovery_works(&rig, "unfinished-recovery");
}

#[test]
fn unreadable_checkpoint() {
    let mut rig = Rig::new().with_backlog();
    let producer: BaseProducer = rig.kafka.config().create().unwrap();
    let topic = rig.checkpoint_topic();
    producer.send(BaseRecord::to(&topic).key("checkpoint").payload("another program's")).unwrap();
    producer.flush(Duration::from_secs(30)).unwrap();
    let key = quoted_in(&message(&rig, "unreadable-checkpoint"), "kafka.").replace("kafka.", "");
    rig.file.kafka = format!("{key} = '{}-own'", rig.name);
    assert_printed_recovery_works(&rig, "no-checkpoint");
}

#[test]
fn slot_lost_with_only_wal_messages() {
    let rig = Rig::new();
    let topic = rig.topic("messages");
    let text = format!(
        "[postgres]\nurl = '{}'\n[kafka]\nbrokers = '{}'\n[[messages]]\nprefix = 'events'\nformat = 'bytes'\ntopic = '{topic}'\ntrust = 'every-role'",
        rig.file.url, rig.file.brokers
    );
    rig.kafka.create_topic(&topic, 1, &[]);
    let file = rig.write_file(&format!("{}.toml", rig.name), text);
    let run = || Bridge::spawn(outfall().args(["run", &file, "--until-caught-up"])).finish();
    run().succeeds();
    rig.drop_slot();
    let log = run().exits(1).says(&["slot-lost"]).never_says("--from-table").stderr;
    run_command(&log, "outfall recover ", "--yes");
    rig.pg.execute("SELECT pg_logical_emit_message(true, 'events', 'x')");
    run().succeeds();
    assert_eq!(rig.kafka.records(&topic).len(), 1);
}
