//! Outbox events that are written as WAL messages, without a table row.

use super::*;

/// Returns the SQL that emits one message. `payload` is a SQL expression.
fn emit(key: &str, payload: &str) -> String {
    format!("SELECT outfall.emit_message('account', '{key}', 'Moved', {payload})")
}

fn messages_section(rig: &Rig) -> String {
    format!("[[messages]]\ntopic = '{}'", rig.topic("{aggregatetype}"))
}

#[test]
fn a_committed_message_is_published_once_and_looks_like_a_row() {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.catch_up();
    // This message is written before the connector has a `[[messages]]` section, so it is never published.
    rig.pg.execute(&emit("k", "'\"too early\"'"));
    rig.insert(1);
    rig.crash_at("after-commit");
    rig.file.extra_sections = messages_section(&rig);
    rig.catch_up().says(&["messages.outbox is now a source"]);
    let payload = r#"'{"n": 106.000000000000000001, "s": "é \"q\" \\"}'"#;
    // The first transaction has three messages and a row. None of the later messages is an event: one is rolled
    // back, one is not transactional, and one has another prefix.
    rig.pg.execute(&format!(
        "BEGIN; SELECT outfall.set_baggage('routing-key=k7'); {}; INSERT INTO outbox (payload) VALUES ({payload}); {}; {}; COMMIT;
         BEGIN; {}; SELECT pg_logical_emit_message(false, 'outbox', 'x'); ROLLBACK; SELECT pg_logical_emit_message(true, 'other', 'x')",
        emit("k", payload), emit("k", "NULL"), emit("k", "'null'"), emit("k", "'1'")
    ));
    rig.crash_at("after-events");
    rig.catch_up().says(&["that are not transactional"]);
    let records = &rig.wait_for_records(5)[1..];
    let stored = rig.pg.text(&format!("SELECT {payload}::jsonb"));
    let values = Vec::from_iter(
        records.iter().map(|record| record.value.as_deref().map(|bytes| str::from_utf8(bytes).unwrap())),
    );
    assert_eq!(values, [Some(&*stored), Some(&stored), None, Some("null")]);
    let message = &records[0];
    let row = &records[1];
    assert_eq!(message.header("type").unwrap(), "Moved");
    assert_eq!(message.header("routing-key").unwrap(), "k7");
    assert_eq!(message.header("id").unwrap().len(), 36, "the id is a UUID");
    assert_eq!(message.key, row.key);
}

#[test]
fn a_bad_message_stops_the_connector_or_becomes_a_dead_letter_and_commands_that_need_a_table_say_so() {
    let mut rig = capturing("SELECT", "");
    rig.file.extra_sections = messages_section(&rig) + "\ntrust = 'every-role'";
    rig.install_sql();
    rig.catch_up();
    // The first message has no payload, and the second is not JSON. Two good messages follow.
    rig.pg.execute(r#"SELECT pg_logical_emit_message(true, 'outbox', '{"id": 1, "aggregatetype": "account", "aggregateid": "a"}')"#);
    rig.pg.execute(&format!(
        "SELECT pg_logical_emit_message(true, 'outbox', 'card 4111'); {}; {}",
        emit("a", "'2'"),
        emit("b", "'3'")
    ));
    rig.stops_with("bad-event", &["messages.outbox", "has no member \"payload\""]);
    rig.file.extra_sections += "\non_error = 'dead-letter'";
    rig.catch_up().never_says("card 4111");
    let path = rig.connector_path();
    let payload = rig.write_file("payload", "1");
    let dead_letters = |arguments: &[&str]| {
        Bridge::spawn(rig.outfall().arg("dead-letters").args(arguments)).finish().succeeds()
    };
    dead_letters(&["list", &path]).says(&["its content is not valid JSON"]);
    dead_letters(&["retry", &path, "--id", "1", "--payload", &payload]);
    rig.catch_up();
    // The event of `b` went ahead. The good event of `a` was held behind that key's dead letter.
    assert_eq!(Vec::from_iter(rig.wait_for_records(3).iter().map(Record::text)), ["3", "1", "2"]);
    rig.command("verify", &[]).exits(2).says(&["needs an outbox table", "leave no row"]);
    rig.command("replay", &["--key", "a", "--yes"]).exits(2).says(&["needs an outbox table"]);
    rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["no table to be read from"]);
}
