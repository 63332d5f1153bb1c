//! Every command agrees with the stream on a key and a topic that come from a JSON column, and on an outbox's `where`.

use super::{headers, keys};
use crate::rig::*;

const COLUMN_TYPES: [&str; 3] = ["text", "json", "jsonb"];

/// Returns a rig whose key and topic come from the column `route`.
fn rig_with_route(column_type: &str, more_settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(&format!("ALTER TABLE outbox ADD route {column_type}"));
    rig.file.outbox =
        format!("topic = '{}'\nkey = 'route->to->>key'\n{more_settings}", rig.topic("{route->>kind}"));
    rig
}

/// Inserts a row for each key, which is given as JSON.
fn insert(rig: &Rig, keys: &[&str]) {
    for key in keys {
        rig.pg.execute(&format!(
            r#"INSERT INTO outbox (route) VALUES ('{{"kind": "account", "to": {{"key": {key}}}}}')"#
        ));
    }
}

/// Inserts a row whose `route` the stream cannot follow. If the type allows it, Postgres cannot either.
fn insert_unreadable(rig: &Rig, column_type: &str) {
    let route = match column_type {
        "text" => format!("{{{SECRET_MARKER}"),
        "json" => r#"["\u0000"]"#.to_owned(),
        _ => "[]".to_owned(),
    };
    rig.pg.execute(&format!("INSERT INTO outbox (route) VALUES ('{route}')"));
}

fn published(rig: &Rig) -> Vec<Record> {
    rig.catch_up();
    let mut records = rig.records();
    records.sort_by_key(|record| record.header("position"));
    records
}

fn dead_letters(rig: &Rig, action: &str, flags: &[&str]) -> Finished {
    Bridge::spawn(rig.outfall().args(["dead-letters", action, &rig.connector_path()]).args(flags)).finish()
}

#[test]
fn backfill_replay_recover_and_verify_agree_with_the_stream_beside_a_row_that_is_not_json() {
    for column_type in COLUMN_TYPES {
        let rig = rig_with_route(column_type, "backfill = true\non_error = 'dead-letter'");
        rig.pg.execute("ALTER TABLE outbox ADD sequence int");
        insert(&rig, &[r#""\u00e9""#, "7"]);
        insert_unreadable(&rig, column_type);
        rig.command("check", &[]).succeeds().never_says("member's name");
        rig.catch_up();
        insert(&rig, &[r#""é""#, "null"]);
        assert_eq!(keys(&published(&rig)), [Some("é"), Some("7"), Some("é"), None]);

        // Only the row from the gap is missing.
        rig.drop_slot();
        insert(&rig, &["7"]);
        rig.recover("--from-table");
        assert_eq!(headers(&published(&rig), "id"), ["1", "2", "4", "5", "6"]);
        rig.command("verify", &["--where", "id <> 3"]).succeeds().says(&["verified: 5"]);

        rig.command("replay", &["--key", "é", "--yes"]).succeeds().says(&["2 rows"]);
        assert_eq!(headers(&published(&rig)[5..], "id"), ["1", "4"]);
        rig.command("replay", &["--key", "nobody", "--yes"]).says(&["No row matches"]);
    }
}

#[test]
fn recover_rescues_deleted_rows_from_the_slot_and_repeats_none() {
    let rig = rig_with_route("text", "");
    rig.pg.execute("ALTER TABLE outbox ADD sequence int");
    rig.catch_up();
    insert(&rig, &["1"]);
    rig.catch_up();
    insert(&rig, &["2", "3"]);
    rig.pg.execute("DELETE FROM outbox WHERE id = 2");
    rig.pg.execute(&format!("DROP PUBLICATION {}", rig.pg.text("SELECT pubname::text FROM pg_publication")));
    insert(&rig, &["4"]);
    rig.recover("--from-table");
    let records = published(&rig);
    let mut keys = keys(&records);
    keys.sort();
    assert_eq!(keys, ["1", "2", "3", "4"].map(Some));
}

#[test]
fn an_old_row_without_a_sequence_number_keeps_its_place_among_those_of_its_key() {
    for column_type in COLUMN_TYPES {
        let rig = rig_with_route(column_type, "backfill = true");
        rig.pg.execute(
            "ALTER TABLE outbox ADD sequence int;
             CREATE TABLE rows (id, key, sequence) AS VALUES (1, 'b', 9), (2, 'a', 1), (3, 'a', NULL), (4, 'a', 2)",
        );
        rig.pg.execute(&format!(
            "INSERT INTO outbox (id, sequence, route) SELECT id, sequence, \
               json_build_object('n', id, 'kind', 'account', 'to', json_build_object('key', key))::{column_type} FROM rows"
        ));
        assert_eq!(headers(&published(&rig), "id"), ["2", "3", "4", "1"], "{column_type}");
    }
}

#[test]
fn a_dead_letter_holds_its_key_and_can_be_corrected_after_its_column_was_renamed() {
    let mut rig = rig_with_route("text", "on_error = 'dead-letter'");
    rig.catch_up();
    rig.pg.execute(
        r#"INSERT INTO outbox (metadata, route) VALUES ('[1]', '{"kind": "account", "to": {"key": "a"}}')"#,
    );
    insert(&rig, &[r#""a""#, r#""b""#]);
    insert_unreadable(&rig, "text");
    rig.pg.execute("ALTER TABLE outbox RENAME route TO address");
    rig.stops_with("table", &["has no column", "route"]);
    rig.file.outbox = rig.file.outbox.replace("route", "address");
    assert_eq!(headers(&published(&rig), "id"), ["3"]);
    dead_letters(&rig, "list", &[]).succeeds().says(&["is not valid JSON"]);

    for (value, reason) in [
        (r#"{"kind": "account", "to": {"key": "a "}}"#, "ends with a space"),
        (r#"{"kind": "account", "to": {"Key": "a"}}"#, "is missing"),
        ("{", "is not valid JSON"),
    ] {
        let assignment = format!("address={value}");
        dead_letters(&rig, "retry", &["--id", "1", "--set", &assignment]).exits(2).says(&[reason]);
    }
    dead_letters(&rig, "retry", &["--id", "1", "--set", "metadata={}"]).succeeds();
    let corrected = "address={\n\"kind\": \"account\", \"to\": {\"key\": \"c\"}}";
    dead_letters(&rig, "retry", &["--id", "4", "--set", corrected]).succeeds();
    assert_eq!(keys(&published(&rig)), ["b", "a", "a", "c"].map(Some));
}

#[test]
fn check_finds_the_topics_in_members_and_a_key_that_no_row_has() {
    let mut rig = rig_with_route("text", "backfill = false");
    rig.file.create_topics = false;
    rig.file.outbox = rig.file.outbox.replace("->>key", "->>Key");
    insert(&rig, &["1"]);
    rig.command("check", &[]).says(&[&rig.topic("account"), "route->to->>Key", "member's name"]);
}

#[test]
fn a_missing_payload_member_is_a_bad_event_and_not_a_tombstone() {
    let rig = rig_with_route("jsonb", "payload = 'route->body'\non_error = 'dead-letter'");
    rig.catch_up();
    insert(&rig, &["1"]);
    rig.pg.execute(r#"INSERT INTO outbox (route) VALUES ('{"kind": "account", "body": null}')"#);
    let records = published(&rig);
    assert_eq!((headers(&records, "id"), &records[0].value), (vec!["2".to_owned()], &None));
    dead_letters(&rig, "list", &[]).says(&["has no such member"]);
    let file = rig.write_file("payload.json", "{}");
    dead_letters(&rig, "retry", &["--id", "1", "--payload", &file]).exits(2).says(&["--set route="]);
}

#[test]
fn a_wal_message_can_have_its_key_in_a_nested_member() {
    let mut rig = Rig::new();
    rig.file.extra_sections = format!(
        "[[messages]]\nprefix = 'shop'\ntrust = 'every-role'\ntopic = '{}'\nkey = 'payload->>order'",
        rig.topic("account")
    );
    rig.catch_up();
    rig.pg.execute(
        r#"SELECT pg_logical_emit_message(true, 'shop', '{"id": "1", "payload": {"order": "o7"}}')"#,
    );
    assert_eq!(keys(&published(&rig)), [Some("o7")]);
}

#[test]
fn rows_that_where_leaves_out_are_not_recovered_replayed_or_cleaned_up() {
    let mut rig = Rig::new();
    rig.file.outbox = "key = false\nwhere = 'type > 1'".into();
    rig.stops_with("table", &["`where` cannot be evaluated"]);
    rig.file.outbox = r#"key = false
        where = "NOT (Type IN ('it''s', 'local') OR id < 0) AND metadata IS NULL""#
        .into();
    let insert_three = "INSERT INTO outbox (type) VALUES ('it''s'), ('Moved'), (NULL)";
    rig.catch_up();
    rig.pg.execute(insert_three);
    assert_eq!(headers(&published(&rig), "id"), ["2"]);
    rig.drop_slot();
    rig.pg.execute(insert_three);
    rig.recover("--from-table");
    assert_eq!(headers(&published(&rig), "id"), ["2", "5"]);
    rig.command("replay", &["--where", "true OR true", "--yes"]).succeeds().says(&["2 rows"]);

    rig.file.outbox += "\ncleanup = { keep = '0s' }";
    wait_for("the published rows to be deleted", || {
        rig.catch_up();
        rig.pg.number("SELECT count(*) FROM outbox WHERE type = 'Moved'") == 0
    });
    assert_eq!(rig.pg.column("SELECT id FROM outbox ORDER BY id"), ["1", "3", "4", "6"]);

    // Without `where`, those rows must not be taken for published ones.
    rig.file.outbox = "key = false\ncleanup = { keep = '0s' }".into();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (type) VALUES ('Later')");
    wait_for("the later row to be deleted", || {
        rig.catch_up();
        rig.pg.number("SELECT count(*) FROM outbox WHERE type = 'Later'") == 0
    });
    assert_eq!(rig.pg.column("SELECT id FROM outbox ORDER BY id"), ["1", "3", "4", "6"]);
}
