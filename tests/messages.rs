//! Only a role that may write events can publish one as a WAL message.
//!
//! By default, Postgres lets every role write WAL messages. So `outfall.emit_message` signs each of its
//! messages, and the connector checks the signature.

use crate::rig::*;

/// A well-formed event without a signature.
const FORGED: &str = r#"{"id": "forged", "aggregatetype": "account", "aggregateid": "k", "payload": "{}"}"#;
const EMIT: &str = "SELECT outfall.emit_message('account', 'k', 'Moved', '{}')";

/// Makes WAL messages the connector's only source. `trust` is its `trust` line, or empty for the default.
fn set_trust(rig: &mut Rig, trust: &str) {
    rig.file.table.clear();
    rig.file.extra_sections = format!("[[messages]]\ntopic = '{}'\n{trust}", rig.topic("{aggregatetype}"));
}

/// Writes a WAL message directly, as the unprivileged role. `content` is an SQL expression.
fn write_as_unprivileged(rig: &Rig, content: &str) {
    rig.pg.execute(&format!(
        "SET ROLE unprivileged; SELECT pg_logical_emit_message(true, 'outbox', {content})"
    ));
}

/// Returns a connector whose database has a role that may not write events. The default privileges would
/// give that role every new table and function, so Outfall's SQL has to revoke them.
fn with_unprivileged_role(trust: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(
        "CREATE ROLE unprivileged; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO unprivileged;
         ALTER DEFAULT PRIVILEGES GRANT EXECUTE ON FUNCTIONS TO unprivileged",
    );
    rig.install_sql();
    rig.pg.execute("GRANT USAGE ON SCHEMA outfall TO unprivileged");
    set_trust(&mut rig, trust);
    rig
}

#[test]
fn a_role_without_grants_can_neither_forge_an_event_nor_stop_the_connector() {
    let rig = with_unprivileged_role("");
    let bridge = rig.start();
    // A second slot gives the test the content of a signed message.
    rig.pg.execute("SELECT pg_create_logical_replication_slot('spy', 'test_decoding')");
    rig.pg.execute(EMIT);
    let genuine = rig.pg.text("SELECT split_part(data, 'content:', 2) FROM pg_logical_slot_get_changes('spy', NULL, NULL) WHERE data ~ 'Moved'");
    // The messages are: an unsigned event, garbage, a copy of the signed message, and an oversized copy.
    for content in [
        format!("'{FORGED}'"),
        "'x'".into(),
        format!("'{genuine}'"),
        format!("'{genuine}' || repeat(' ', 40000000)"),
    ] {
        write_as_unprivileged(&rig, &content);
    }
    // The role can neither call the function nor read the key. 42501 is insufficient_privilege.
    for sql in [EMIT, "TABLE outfall.message_key"] {
        let error = rig.pg.client().batch_execute(&format!("SET ROLE unprivileged; {sql}")).unwrap_err();
        assert_eq!(error.code().unwrap().code(), "42501");
    }
    // Once the role is granted the function, it can write an event, even inside a savepoint.
    rig.pg.execute(&format!("BEGIN; GRANT EXECUTE ON FUNCTION outfall.emit_message TO unprivileged; SET ROLE unprivileged; SAVEPOINT s; {EMIT}; COMMIT"));
    rig.catch_up();
    assert_eq!(rig.records().len(), 2);
    assert_eq!(bridge.metric("outfall_unsigned_messages_total", ""), Some(4.0));
    bridge.wait_for_log("had not signed");
}

#[test]
fn a_connector_that_has_trusted_every_role_waits_for_a_choice_and_loses_no_backlog() {
    for (choice, published) in [("trust = 'signed'", 2), ("trust = 'every-role'", 3)] {
        let mut rig = with_unprivileged_role("trust = 'every-role'");
        rig.catch_up();
        write_as_unprivileged(&rig, &format!("'{FORGED}'"));
        set_trust(&mut rig, "");
        rig.stops_with("message-trust", &["signed", "every-role"]);
        // With either choice, the unsigned message in the backlog is published.
        // The choice decides about the next one.
        set_trust(&mut rig, choice);
        rig.catch_up();
        write_as_unprivileged(&rig, &format!("'{FORGED}'"));
        rig.pg.execute(EMIT);
        rig.catch_up();
        assert_eq!(rig.records().len(), published);
    }
}

const REPLACE_KEY: &str = "SELECT outfall.replace_message_key()";

#[test]
fn a_new_key_under_a_running_connector_loses_no_message_of_an_open_transaction() {
    let rig = with_unprivileged_role("");
    let _bridge = rig.start();
    let mut writer = rig.pg.client();
    let mut administrator = rig.pg.client();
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
fn a_replaced_key_is_valid_for_the_backlog_but_not_for_later_messages() {
    let rig = with_unprivileged_role("");
    rig.catch_up();
    rig.pg.execute(EMIT);
    write_as_unprivileged(&rig, &format!("'{FORGED}'"));
    rig.pg.execute("CREATE TABLE leaked AS TABLE outfall.message_key");
    rig.pg.execute(REPLACE_KEY);
    rig.pg.execute(EMIT);
    // The last message is signed with the old key, as if that key had leaked, and must not be published.
    rig.pg.execute(
        "UPDATE outfall.message_key SET (inner_pad, outer_pad) = (SELECT inner_pad, outer_pad FROM leaked)",
    );
    rig.pg.execute(EMIT);
    rig.catch_up();
    assert_eq!(rig.records().len(), 2);
}

#[test]
fn messages_whose_signature_cannot_be_checked_wait_for_a_choice() {
    let lost_key = "DROP SCHEMA outfall CASCADE";
    let function_that_does_not_sign =
        "CREATE OR REPLACE FUNCTION outfall.emit_message(aggregatetype text, aggregateid text, type text,
        payload jsonb, metadata jsonb DEFAULT NULL, prefix text DEFAULT 'outbox') RETURNS uuid LANGUAGE sql
        AS $$ SELECT pg_logical_emit_message(true, prefix, 'FORGED'); SELECT gen_random_uuid() $$";
    for change in [lost_key, function_that_does_not_sign] {
        let mut rig = with_unprivileged_role("");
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
        set_trust(&mut rig, "trust = 'every-role'");
        rig.catch_up();
        assert_eq!(rig.records().len(), 1, "{change}");
    }
}
