//! Each test provokes a fault, does what its message says, and sees the connector publish every event once.
//!
//! A command or a statement is taken from the message itself, so a test fails if the message suggests one that does not work.

use crate::rig::*;

/// Runs the connector until it stops with `code`, and returns the fault's line in the log.
#[track_caller]
fn message(rig: &Rig, code: &str) -> String {
    let log = rig.stops_with(code, &[]).stderr;
    rig.wait_for_free_slot();
    log.lines().rfind(|line| line.contains(&format!("code=\"{code}\""))).unwrap().to_owned()
}

/// Returns the first text between backticks that begins with `start`.
#[track_caller]
fn quoted_in<'a>(message: &'a str, start: &str) -> &'a str {
    let found = message.split('`').skip(1).step_by(2).find(|text| text.starts_with(start));
    found.unwrap_or_else(|| panic!("no `{start}` in: {message}"))
}

/// Runs the message's first command that begins with `start` in a shell, with `extra` appended.
#[track_caller]
fn run_command(message: &str, start: &str, extra: &str) -> Finished {
    let line = format!("outfall() {{ \"$0\" \"$@\"; }}; {} {extra}", quoted_in(message, start));
    Bridge::spawn(outfall_at("/bin/sh").args(["-c", &line]).arg(outfall().get_program())).finish().succeeds()
}

/// Runs the statement in the message that begins with `start`.
#[track_caller]
fn run_statement(rig: &Rig, message: &str, start: &str) {
    let from = message.find(start).unwrap_or_else(|| panic!("no {start} in: {message}"));
    rig.pg.execute(message[from..].split(';').next().unwrap());
}

#[track_caller]
fn assert_recovered(rig: &Rig) {
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
}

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

#[test]
fn source_missing() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE \"Old Orders\" (id int PRIMARY KEY)");
    rig.file.extra_sections = "[[table]]\ntable = '\"Old Orders\"'".into();
    let mut rig = rig.with_backlog();
    rig.file.extra_sections.clear();
    run_command(&message(&rig, "source-missing"), "outfall sources remove", "--yes");
    assert_recovered(&rig);
}

#[test]
fn name_clash() {
    let rig = Rig::new().with_backlog();
    let text = std::fs::read_to_string(rig.connector_path()).unwrap();
    let run = |text: &str| {
        Bridge::spawn(outfall().args(["run", &rig.write_file("renamed.toml", text), "--until-caught-up"]))
            .finish()
    };
    run(&text).exits(1).says(&["name-clash", "set `name` to the file's old name"]);
    run(&format!("name = '{}'\n{text}", rig.name)).succeeds();
    rig.assert_exactly_once();
}

#[test]
fn message_trust() {
    let mut rig = Rig::new();
    rig.file.extra_sections =
        format!("[[messages]]\nprefix = 'events'\ntopic = '{}'\ntrust = 'signed'", rig.topic("messages"));
    rig.pg.execute(&run_command(&message(&rig, "message-trust"), "outfall sql", "").stdout);
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn postgres_setup() {
    let mut rig = Rig::with(&["wal_level = replica"]);
    run_statement(&rig, &message(&rig, "postgres-setup"), "ALTER SYSTEM");
    rig.pg.stop();
    rig.pg.start();
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn postgres_denied() {
    let mut rig = Rig::new().with_backlog();
    rig.pg.execute("CREATE ROLE bridge LOGIN; GRANT SELECT ON outbox TO bridge");
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    run_statement(&rig, &message(&rig, "postgres-denied"), "ALTER ROLE");
    assert_recovered(&rig);
}

#[test]
fn synchronous_standby() {
    let rig = Rig::with(&["synchronous_commit = local"]).with_backlog();
    let set_names = |names: &str| {
        rig.pg.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
        rig.pg.execute("SELECT pg_reload_conf()");
        wait_for("the setting", || rig.pg.text("SHOW synchronous_standby_names") == names);
    };
    set_names("*");
    assert!(message(&rig, "synchronous-standby").contains("List the real standbys by name"));
    set_names("replica1");
    assert_recovered(&rig);
}

#[test]
fn kafka_setup() {
    let rig = Rig::new();
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &[("cleanup.policy", "delete")]);
    rig.command("check", &[]).exits(1).says(&["kafka-setup", "Set its cleanup.policy to compact"]);
    rig.kafka.set_topic_config(&rig.checkpoint_topic(), "cleanup.policy", "compact");
    wait_for("the check to pass", || !rig.command("check", &[]).output().contains("kafka-setup"));
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn table() {
    let mut rig = Rig::new().with_backlog();
    rig.catch_up();
    rig.pg.execute("DROP TRIGGER note ON outbox; ALTER TABLE outbox RENAME payload TO body; INSERT INTO outbox DEFAULT VALUES");
    assert!(message(&rig, "table").contains("Set `payload` in its [[outbox]] section"));
    rig.file.outbox = "payload = 'body'".into();
    rig.catch_up();
    assert_eq!(rig.records().len(), 16);
}

#[test]
fn contract() {
    let mut rig = Rig::new();
    rig.write_file("event.avsc", r#"{"type": "record", "name": "Event", "fields": []}"#);
    let (url, topic) = (Registry::shared().url(), rig.topic("account"));
    rig.file.extra_sections = format!(
        "[registry]\nurl = '{url}'\nregister = false\n[[contract]]\ntopic = '{topic}'\nschema = 'event.avsc'"
    );
    run_command(&message(&rig, "contract"), "outfall contracts register", "");
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox DEFAULT VALUES");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn schema_refused() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)");
    rig.file.extra_sections = format!(
        "[[table]]\ntable = 'orders'\nbackfill = true\npayload_format = 'avro'\n[registry]\nurl = '{}'\nregister = false",
        Registry::shared().url()
    );
    run_command(&message(&rig, "schema-refused"), "outfall contracts register", "");
    rig.catch_up();
    assert_eq!(rig.kafka.records(&rig.topic("public.orders")).len(), 1);
}
