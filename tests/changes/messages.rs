//! Outbox events that have no table.

use super::*;

fn emit(key: &str, payload: &str) -> String {
    format!("SELECT outfall.emit_message('account', '{key}', 'Moved', {payload})")
}

fn section(rig: &Rig) -> String {
    format!("[[messages]]\ntopic = '{}'", rig.topic("{aggregatetype}"))
}

#[test]
fn a_message_makes_the_record_that_a_row_would_once_and_only_if_it_commits() {
    let mut rig = Rig::new();
    rig.install_sql();
    rig.catch_up();
    rig.pg.execute(&emit("k", "'\"too early\"'"));
    rig.insert(1);
    rig.crash_at("after-commit");
    rig.file.tail = section(&rig);
    rig.catch_up().says(&["messages.outbox is now a source"]);
    let payload = r#"'{"n": 106.000000000000000001, "s": "é \"q\" \\"}'"#;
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
        records.iter().map(|record| record.value.as_deref().map(|it| str::from_utf8(it).unwrap())),
    );
    assert_eq!(values, [Some(&*stored), Some(&stored), None, Some("null")]);
    let headers = ["type", "routing-key"].map(|name| records[0].header(name).unwrap());
    assert_eq!(
        (headers, records[0].header("id").unwrap().len(), &records[0].key),
        (["Moved".into(), "k7".into()], 36, &records[1].key)
    );
}

#[test]
fn a_bad_message_stops_or_is_kept_and_commands_that_need_a_table_say_so() {
    let mut rig = capturing("SELECT", "");
    rig.file.tail = section(&rig) + "\ntrust = 'every-role'";
    rig.install_sql();
    rig.catch_up();
    rig.pg.execute(r#"SELECT pg_logical_emit_message(true, 'outbox', '{"id": 1, "aggregatetype": "account", "aggregateid": "a"}')"#);
    rig.pg.execute(&format!(
        "SELECT pg_logical_emit_message(true, 'outbox', 'card 4111'); {}; {}",
        emit("a", "'2'"),
        emit("b", "'3'")
    ));
    rig.stops_with("bad-event", &["messages.outbox", "has no member \"payload\""]);
    rig.file.tail += "\non_error = 'dead-letter'";
    rig.catch_up().never_says("card 4111");
    let (path, payload) = (rig.path(), rig.write("payload", "1"));
    let letters =
        |words: &[&str]| Bridge::spawn(rig.outfall().arg("dead-letters").args(words)).finish().succeeds();
    letters(&["list", &path]).says(&["its content is not valid JSON"]);
    letters(&["retry", &path, "--id", "1", "--payload", &payload]);
    rig.catch_up();
    assert_eq!(Vec::from_iter(rig.wait_for_records(3).iter().map(Record::text)), ["3", "1", "2"]);
    rig.command("verify", &[]).exits(2).says(&["needs an outbox table", "leave no row"]);
    rig.command("replay", &["--key", "a", "--yes"]).exits(2).says(&["needs an outbox table"]);
    rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["no table to be read from"]);
}
