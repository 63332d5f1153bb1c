//! Only a role that may write events can write one as a WAL message.

use crate::rig::*;

const FORGED: &str = r#"{"id": "forged", "aggregatetype": "account", "aggregateid": "k", "payload": "{}"}"#;
const EMIT: &str = "SELECT outfall.emit_message('account', 'k', 'Moved', '{}')";

fn trusting(rig: &mut Rig, trust: &str) {
    rig.file.table.clear();
    rig.file.tail = format!("[[messages]]\ntopic = '{}'\n{trust}", rig.topic("{aggregatetype}"));
}

/// `content` is SQL.
fn write_as_stranger(rig: &Rig, content: &str) {
    rig.pg.execute(&format!("SET ROLE stranger; SELECT pg_logical_emit_message(true, 'outbox', {content})"));
}

fn with_stranger(trust: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(
        "CREATE ROLE stranger; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO stranger;
         ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO stranger",
    );
    rig.install_sql();
    rig.pg.execute("GRANT USAGE ON SCHEMA outfall TO stranger");
    trusting(&mut rig, trust);
    rig
}

#[test]
fn a_role_without_grants_can_neither_forge_an_event_nor_stop_the_connector() {
    let rig = with_stranger("");
    let bridge = rig.start();
    rig.pg.execute("SELECT pg_create_logical_replication_slot('spy', 'test_decoding')");
    rig.pg.execute(EMIT);
    let genuine = rig.pg.text("SELECT split_part(data, 'content:', 2) FROM pg_logical_slot_get_changes('spy', NULL, NULL) WHERE data ~ 'Moved'");
    for content in [
        format!("'{FORGED}'"),
        "'x'".into(),
        format!("'{genuine}'"),
        format!("'{genuine}' || repeat(' ', 40000000)"),
    ] {
        write_as_stranger(&rig, &content);
    }
    for sql in [EMIT, "TABLE outfall.message_key"] {
        let error = rig.pg.client().batch_execute(&format!("SET ROLE stranger; {sql}")).unwrap_err();
        assert_eq!(error.code().unwrap().code(), "42501");
    }
    rig.pg.execute(&format!("BEGIN; GRANT EXECUTE ON FUNCTION outfall.emit_message TO stranger; SET ROLE stranger; SAVEPOINT s; {EMIT}; COMMIT"));
    rig.catch_up();
    assert_eq!(rig.records().len(), 2);
    assert_eq!(bridge.metric("outfall_unsigned_messages_total", ""), Some(4.0));
    bridge.wait_for_log("had not signed");
}

#[test]
fn a_connector_that_has_trusted_every_role_waits_for_a_choice_and_loses_no_backlog() {
    for (choice, published) in [("trust = 'signed'", 2), ("trust = 'every-role'", 3)] {
        let mut rig = with_stranger("trust = 'every-role'");
        rig.catch_up();
        write_as_stranger(&rig, &format!("'{FORGED}'"));
        trusting(&mut rig, "");
        rig.stops_with("message-trust", &["signed", "every-role"]);
        trusting(&mut rig, choice);
        rig.catch_up();
        write_as_stranger(&rig, &format!("'{FORGED}'"));
        rig.pg.execute(EMIT);
        rig.catch_up();
        assert_eq!(rig.records().len(), published);
    }
}

const REPLACE_KEY: &str = "SELECT outfall.replace_message_key()";

#[test]
fn a_new_key_under_a_running_connector_loses_no_message_of_an_open_transaction() {
    let rig = with_stranger("");
    let _bridge = rig.start();
    let (mut writer, mut administrator) = (rig.pg.client(), rig.pg.client());
    writer.batch_execute(&format!("BEGIN; {EMIT}")).unwrap();
    let replacing = std::thread::spawn(move || administrator.batch_execute(REPLACE_KEY).unwrap());
    wait_for("a wait for the writer", || {
        rig.pg.number("SELECT count(*) FROM pg_locks WHERE NOT granted") > 0
    });
    writer.batch_execute("COMMIT").unwrap();
    replacing.join().unwrap();
    rig.pg.execute(EMIT);
    assert_eq!(rig.wait_for_records(2).len(), 2);
}

#[test]
fn an_old_key_vouches_for_the_backlog_and_for_nothing_later() {
    let rig = with_stranger("");
    rig.catch_up();
    rig.pg.execute(EMIT);
    write_as_stranger(&rig, &format!("'{FORGED}'"));
    rig.pg.execute("CREATE TABLE leaked AS TABLE outfall.message_key");
    rig.pg.execute(REPLACE_KEY);
    rig.pg.execute(EMIT);
    rig.pg.execute(
        "UPDATE outfall.message_key SET (inner_pad, outer_pad) = (SELECT inner_pad, outer_pad FROM leaked)",
    );
    rig.pg.execute(EMIT);
    rig.catch_up();
    assert_eq!(rig.records().len(), 2);
}

#[test]
fn messages_that_cannot_be_checked_any_more_wait_for_a_choice() {
    let lost_key = "DROP SCHEMA outfall CASCADE";
    let older_function =
        "CREATE OR REPLACE FUNCTION outfall.emit_message(aggregatetype text, aggregateid text, type text,
        payload jsonb, metadata jsonb DEFAULT NULL, prefix text DEFAULT 'outbox') RETURNS uuid LANGUAGE sql
        AS $$ SELECT pg_logical_emit_message(true, prefix, 'FORGED'); SELECT gen_random_uuid() $$";
    for change in [lost_key, older_function] {
        let mut rig = with_stranger("");
        rig.catch_up();
        if change == lost_key {
            rig.pg.execute(&format!("{EMIT}; {change}"));
            rig.install_sql();
            rig.stops_with("message-trust", &["every-role"]);
        } else {
            let bridge = rig.start();
            rig.pg.execute(&format!("{}; {EMIT}", change.replace("FORGED", FORGED)));
            bridge.wait_for_log("does not sign");
        }
        trusting(&mut rig, "trust = 'every-role'");
        rig.catch_up();
        assert_eq!(rig.records().len(), 1, "{change}");
    }
}
