//! Outbox tables and publications: which ones are accepted, and what happens when they change under a connector.

use crate::rig::*;

#[test]
fn quoted_and_mixed_case_names_work_on_every_start() {
    let mut rig = Rig::new();
    let table = r#""My.Schema"."Out""b'o\x""#;
    rig.pg.execute(&format!(r#"CREATE SCHEMA "My.Schema"; CREATE TABLE {table} ("Id" serial PRIMARY KEY, "AggregateType" text, "user" text, "Pay load" text)"#));
    rig.file.table = table.into();
    rig.file.postgres = r#"publication = "Pub'li\"ca\\tion.X""#.into();
    rig.file.outbox = "key = 'user'\npayload = 'pay LOAD'\nbackfill = true".into();
    for n in 0..3 {
        rig.pg.execute(&format!("INSERT INTO {table} VALUES (DEFAULT, 'account', 'k', '{n}')"));
        rig.catch_up();
    }
    rig.recover("--from-table").says(&["0 rows at present"]);
    assert_eq!(rig.records().iter().map(Record::text).collect::<Vec<_>>(), ["0", "1", "2"]);
    rig.command("drop", &["--yes"]).succeeds();
}

#[test]
fn table_partitions_can_be_added_and_dropped_while_the_connector_runs() {
    let rig = Rig::new();
    rig.pg.execute(
        "ALTER TABLE outbox RENAME TO model; CREATE TABLE outbox (LIKE model INCLUDING DEFAULTS) PARTITION BY RANGE (id);
         CREATE TRIGGER note AFTER INSERT ON outbox REFERENCING NEW TABLE AS new EXECUTE FUNCTION note();
         CREATE TABLE first PARTITION OF outbox FOR VALUES FROM (0) TO (11)",
    );
    let _bridge = rig.start();
    rig.insert(10);
    // The new partition has its columns in the opposite order.
    rig.pg.execute(
        "CREATE TABLE second (metadata jsonb, payload jsonb, type text, aggregateid text, aggregatetype text, id bigint NOT NULL);
         ALTER TABLE outbox ATTACH PARTITION second FOR VALUES FROM (11) TO (100); DROP TABLE first",
    );
    rig.insert(10);
    rig.wait_for_exactly_once();
}

#[test]
fn columns_added_and_dropped_behind_a_backlog_are_matched_by_name() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(1);
    rig.pg.execute(
        "ALTER TABLE outbox ADD extra text, ADD sequence int DEFAULT 9; INSERT INTO outbox DEFAULT VALUES",
    );
    rig.pg.execute("ALTER TABLE outbox DROP extra; INSERT INTO outbox DEFAULT VALUES");
    let _bridge = rig.start();
    rig.pg.execute(
        "ALTER TABLE outbox DROP type, ADD type text DEFAULT 'Back'; INSERT INTO outbox DEFAULT VALUES",
    );
    let type_and_sequence =
        |record: &Record| ["type", "sequence"].map(|name| record.header(name).unwrap_or_default()).join(" ");
    let found: Vec<_> = rig.wait_for_records(4).iter().map(type_and_sequence).collect();
    assert_eq!(found, ["Moved ", "Moved 9", "Moved 9", "Back 9"]);
    rig.assert_exactly_once();
}

#[test]
fn dropping_the_column_of_a_header_stops_the_connector_until_the_header_is_turned_off() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.pg.execute("ALTER TABLE outbox DROP type; INSERT INTO outbox DEFAULT VALUES");
    rig.stops_with("table", &["would lose their `type` headers", "`type = false`"]);
    rig.file.outbox = "type = false".into();
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_row_written_while_the_payload_column_was_missing_stops_the_connector() {
    let rig = Rig::new();
    rig.catch_up();
    rig.pg.execute("DROP TRIGGER note ON outbox; ALTER TABLE outbox DROP payload; INSERT INTO outbox DEFAULT VALUES; ALTER TABLE outbox ADD payload text");
    rig.stops_with("bad-event", &["had no column \"payload\"", "--from-table"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn the_outbox_publication_does_not_break_deletes_on_a_table_without_a_key() {
    let rig = Rig::new();
    rig.pg.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey");
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox DEFAULT VALUES; UPDATE outbox SET type = 'x'; DELETE FROM outbox");
    rig.catch_up();
    rig.assert_exactly_once();
    assert_eq!(rig.pg.column("SELECT tablename FROM pg_publication_tables"), ["outbox"]);
}

#[test]
fn tables_whose_rows_would_never_arrive_are_refused() {
    let partitioned = "DROP TABLE outbox; CREATE TABLE outbox (id int, aggregatetype text, aggregateid text, payload text) PARTITION BY HASH (id)";
    let cases = [
        ("ALTER TABLE outbox SET UNLOGGED".to_owned(), "ALTER TABLE public.outbox SET LOGGED"),
        (
            format!(
                "{partitioned}; CREATE UNLOGGED TABLE part PARTITION OF outbox FOR VALUES WITH (MODULUS 1, REMAINDER 0)"
            ),
            "public.part is unlogged",
        ),
        ("CREATE TABLE child () INHERITS (outbox)".into(), "public.child inherits"),
        ("ALTER TABLE outbox RENAME TO base; CREATE VIEW outbox AS SELECT * FROM base".into(), "is a view"),
        (
            "ALTER TABLE outbox DROP aggregateid, ADD aggregateid text GENERATED ALWAYS AS (type) STORED"
                .into(),
            "which `key` names, is generated",
        ),
        (
            "ALTER TABLE outbox DROP metadata, ADD metadata text GENERATED ALWAYS AS (type) STORED".into(),
            "which `metadata` names, is generated",
        ),
    ];
    for (change, message) in cases {
        let rig = Rig::new();
        rig.pg.execute(&change);
        rig.stops_with("table", &[message]);
        assert_eq!(rig.slot_count(), 0);
    }
}

#[test]
fn a_publication_that_would_hold_rows_back_is_refused_and_left_alone() {
    let mut rig = Rig::new();
    rig.file.postgres = "publication = 'theirs'".into();
    let mut cases = vec![
        ("FOR TABLE ledger", "ADD TABLE"),
        ("FOR TABLE outbox WITH (publish = 'update')", "does not publish inserts"),
    ];
    // Row filters and column lists need Postgres 15.
    if rig.pg.major_version() >= 15 {
        cases.extend([
            ("FOR TABLE outbox WHERE (id > 5)", "row filter"),
            ("FOR TABLE outbox (id, payload)", "column list"),
        ]);
    }
    for (definition, message) in cases {
        rig.pg.execute(&format!("DROP PUBLICATION IF EXISTS theirs; CREATE PUBLICATION theirs {definition}"));
        rig.stops_with("publication", &[message]);
    }
    rig.pg.execute(
        "DROP PUBLICATION theirs; DROP TABLE outbox; CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid text, payload text) PARTITION BY HASH (id);
         CREATE TABLE part PARTITION OF outbox FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE PUBLICATION theirs FOR TABLE outbox",
    );
    rig.stops_with("publication", &["publish_via_partition_root = true"]);
    assert_eq!(rig.slot_count(), 0);
}

#[test]
fn an_outbox_added_later_needs_a_backfill_setting_and_then_joins_in_commit_order() {
    let mut rig = Rig::new();
    rig.pg.execute(
        "CREATE TABLE second (LIKE outbox INCLUDING ALL);
         CREATE TRIGGER note AFTER INSERT ON second REFERENCING NEW TABLE AS new EXECUTE FUNCTION note()",
    );
    rig.catch_up();
    let insert_into_second = "INSERT INTO second (aggregateid) VALUES ('second')";
    rig.pg.execute(&format!("INSERT INTO outbox DEFAULT VALUES; {insert_into_second}; {insert_into_second}"));
    rig.file.outbox = format!("[[outbox]]\ntable = 'second'\ntopic = '{}'", rig.topic("account"));
    rig.stops_with("old-rows", &["public.second already holds 2 rows"]);
    rig.file.outbox += "\nbackfill = true";
    // The run that crashes has already added the table to the publication. So the next row is both in the stream
    // and in the next run's backfill, and must still be published only once.
    rig.crash_at("before-commit");
    rig.pg.execute(insert_into_second);
    rig.catch_up();
    rig.pg.execute(&format!(
        "{insert_into_second}; INSERT INTO outbox (aggregateid) VALUES ('second'); {insert_into_second}"
    ));
    rig.catch_up();
    rig.assert_exactly_once();
    assert_eq!(rig.slot_count(), 1);
}

#[test]
fn an_outbox_that_was_out_of_the_file_for_a_time_is_a_gap() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL)");
    let second_outbox = format!("[[outbox]]\ntable = 'second'\ntopic = '{}'", rig.topic("account"));
    rig.file.outbox = second_outbox.clone();
    rig.catch_up();
    rig.file.outbox.clear();
    rig.remove_source("second");
    rig.catch_up();
    rig.pg.execute("INSERT INTO second DEFAULT VALUES");
    rig.catch_up();
    rig.file.outbox = second_outbox;
    rig.stops_with("publication-lost", &["public.second was out of the connector file"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_renamed_outbox_continues_under_its_new_name() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.insert(3);
    rig.pg.execute("ALTER TABLE outbox RENAME TO events; INSERT INTO events DEFAULT VALUES");
    rig.file.table = "events".into();
    rig.catch_up();
    rig.assert_exactly_once();
}
