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
    rig.pg.execute("CREATE ROLE stranger; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO stranger");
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

#[test]
fn a_new_key_under_a_running_connector_loses_no_message() {
    let rig = with_stranger("");
    let _bridge = rig.start();
    rig.pg.execute(EMIT);
    rig.pg.execute("DELETE FROM outfall.message_key");
    rig.install_sql();
    rig.pg.execute(EMIT);
    assert_eq!(rig.wait_for_records(2).len(), 2);
}
