//! Changing the schema of an outbox loses no event, routing key or row, and repeats no event.

use crate::rig::*;

const INSERT_TAGGED: &str = r#"INSERT INTO outbox (metadata) VALUES ('{"routing-key": "k7"}')"#;
const PARTITIONED: &str = "
    CREATE TABLE parts (id bigserial, aggregatetype text DEFAULT 'account', aggregateid text DEFAULT 'k', payload text,
                        is_sent boolean DEFAULT false, PRIMARY KEY (id, is_sent)) PARTITION BY LIST (is_sent);
    CREATE TABLE unsent PARTITION OF parts FOR VALUES IN (false)";

/// Returns a rig without the checker's ledger, whose trigger would fail once a column is renamed or dropped.
fn without_ledger() -> Rig {
    let rig = Rig::new();
    rig.pg.execute("DROP TRIGGER note ON outbox");
    rig
}

/// Returns one part of each published record, in the order of their positions. A missing part is `-`.
fn published(rig: &Rig, part: impl Fn(&Record) -> Option<String>) -> Vec<String> {
    let mut records = rig.records();
    records.sort_by_key(|record| record.header("position"));
    records.iter().map(|record| part(record).unwrap_or("-".into())).collect()
}

#[test]
fn a_renamed_metadata_column_stops_the_connector_before_a_routing_key_is_dropped() {
    // The column either exists from the start, or is added while the connector runs.
    for is_added_later in [false, true] {
        let mut rig = without_ledger();
        if is_added_later {
            rig.pg.execute("ALTER TABLE outbox DROP metadata");
        }
        let bridge = rig.start();
        rig.pg.execute("ALTER TABLE outbox ADD IF NOT EXISTS metadata jsonb");
        rig.pg.execute(INSERT_TAGGED);
        rig.wait_for_records(1);
        rig.pg.execute("ALTER TABLE outbox RENAME metadata TO context");
        rig.pg.execute(&INSERT_TAGGED.replace("metadata", "context"));
        bridge.wait_for_log("routing keys");
        drop(bridge);
        rig.stops_with("table", &["set `metadata` to the column's new name"]);
        rig.command("check", &[]).exits(1).says(&["routing keys"]);
        rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["routing keys"]);
        rig.file.outbox = "metadata = 'context'".into();
        rig.catch_up();
        assert_eq!(published(&rig, |record| record.header("routing-key")), ["k7", "k7"]);
    }
}

#[test]
fn a_backlog_is_read_with_the_names_that_its_columns_have_now() {
    let mut rig = without_ledger();
    rig.catch_up();
    rig.pg.execute(
        r#"INSERT INTO outbox (payload, metadata) VALUES ('1', '{"routing-key": "k7"}');
           ALTER TABLE outbox RENAME payload TO body; ALTER TABLE outbox RENAME metadata TO context; ALTER TABLE outbox ADD tenant text;
           INSERT INTO outbox (body, tenant) VALUES ('2', 'north')"#,
    );
    rig.file.outbox = "payload = 'body'\nmetadata = 'context'\nheaders = { tenant = 'tenant' }".into();
    rig.catch_up();
    assert_eq!(published(&rig, |record| Some(record.text().into())), ["1", "2"]);
    assert_eq!(published(&rig, |record| record.header("routing-key")), ["k7", "-"]);
    assert_eq!(published(&rig, |record| record.header("tenant")), ["-", "north"]);
}

#[test]
fn a_backlog_whose_column_was_replaced_is_published_with_the_old_settings() {
    let mut rig = without_ledger();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (payload) VALUES ('1')");
    rig.pg.execute("ALTER TABLE outbox DROP payload, ADD body text");
    rig.pg.execute("INSERT INTO outbox (body) VALUES ('2')");
    // Row 1 needs the old settings, and row 2 needs the new ones.
    rig.file.outbox = "payload = 'body'".into();
    rig.stops_with("bad-event", &["settings that fit the table as it was"]);
    rig.file.outbox.clear();
    rig.stops_with("bad-event", &["had no column \"payload\""]);
    rig.file.outbox = "payload = 'body'".into();
    rig.catch_up();
    assert_eq!(published(&rig, |record| Some(record.text().into())), ["1", "2"]);
}

/// Returns a connector whose outbox is the partitioned table `parts`, with these further settings.
/// So far, the table has only the partition for unsent rows.
fn with_partitioned_outbox(settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(PARTITIONED);
    rig.file.table = "parts".into();
    rig.file.outbox = settings.into();
    rig
}

/// Postgres sends such an update as a delete and an insert. Outfall needs the delete to recognize the move.
#[test]
fn an_update_that_moves_a_row_to_another_partition_is_not_a_new_event() {
    let rig = with_partitioned_outbox("");
    rig.pg.execute("CREATE TABLE sent PARTITION OF parts FOR VALUES IN (true)");
    rig.catch_up();
    rig.pg.execute("INSERT INTO parts (payload) SELECT n FROM generate_series(1, 50) n");
    rig.pg.execute("UPDATE parts SET is_sent = true");
    rig.pg.execute("DELETE FROM parts WHERE id = 50; INSERT INTO parts DEFAULT VALUES");
    rig.catch_up();
    let each_id_once: Vec<_> = (1..=51).map(|id| id.to_string()).collect();
    assert_eq!(published(&rig, |record| record.header("id")), each_id_once);
}

/// Postgres refuses to delete from a table without a key if a publication includes its deletes.
#[test]
fn the_publication_leaves_out_deletes_if_the_outbox_has_no_key() {
    let rig = with_partitioned_outbox("");
    rig.pg.execute("ALTER TABLE parts DROP CONSTRAINT parts_pkey");
    rig.catch_up().says(&["moves a row of public.parts", "primary key"]);
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES; DELETE FROM parts");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_new_event_with_the_id_of_a_row_that_was_just_deleted_is_not_taken_for_a_move() {
    let rig = with_partitioned_outbox("");
    rig.pg.execute("CREATE TABLE sent PARTITION OF parts FOR VALUES IN (true)");
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO parts (id, payload) VALUES (1, 'first'); DELETE FROM parts;
         INSERT INTO parts (id, payload, is_sent) VALUES (1, 'second', true);
         INSERT INTO parts (id, payload) VALUES (2, 'moved'); UPDATE parts SET is_sent = true",
    );
    rig.catch_up();
    assert_eq!(published(&rig, |record| Some(record.text().into())), ["first", "second", "moved"]);
}

#[test]
fn the_publication_includes_deletes_only_while_the_outbox_has_a_key() {
    let rig = with_partitioned_outbox("");
    let wait_for_pubdelete = |expected: &str| {
        wait_for("the publication to follow the key", || {
            rig.pg.text("SELECT pubdelete::text FROM pg_publication") == expected
        })
    };
    let _bridge = rig.start();
    wait_for_pubdelete("true");
    rig.pg.execute("ALTER TABLE parts DROP CONSTRAINT parts_pkey");
    wait_for_pubdelete("false");
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES; DELETE FROM parts");
    rig.pg.execute("ALTER TABLE parts ADD PRIMARY KEY (id, is_sent)");
    wait_for_pubdelete("true");
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES");
    assert_eq!(rig.wait_for_records(2).len(), 2);
}

#[test]
fn an_outbox_that_is_replaced_by_a_new_table_of_the_same_name_can_be_recovered() {
    let mut rig = without_ledger();
    rig.file.outbox = "backfill = false".into();
    rig.catch_up();
    rig.insert(1);
    rig.pg.execute("ALTER TABLE outbox RENAME TO earlier; CREATE TABLE outbox (LIKE earlier INCLUDING ALL)");
    rig.insert(1);
    rig.file.extra_sections = format!("[[outbox]]\ntable = 'earlier'\ntopic = '{}'", rig.topic("account"));
    rig.stops_with("publication-lost", &["public.outbox"]);
    rig.recover("--from-table");
    rig.insert(1);
    rig.catch_up();
    let mut ids = published(&rig, |record| record.header("id"));
    ids.sort();
    assert_eq!(ids, ["1", "2", "3"]);
}

#[test]
fn an_outbox_that_becomes_a_partition_of_its_successor_loses_no_waiting_row() {
    let rig = without_ledger();
    rig.catch_up();
    rig.pg.execute(
        "ALTER TABLE outbox RENAME TO legacy; INSERT INTO legacy DEFAULT VALUES; DELETE FROM legacy",
    );
    rig.pg.execute(
        "CREATE TABLE outbox (LIKE legacy INCLUDING ALL) PARTITION BY RANGE (id);
         ALTER TABLE outbox ATTACH PARTITION legacy DEFAULT",
    );
    rig.insert(1);
    rig.stops_with("publication-lost", &["--from-table"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(published(&rig, |record| record.header("id")), ["1", "2"]);
}

const CLEANUP_SETTINGS: &str = "backfill = false\ncleanup = { keep = '0s' }";

/// Inserts a row, and runs the connector until clean-up has deleted it. This proves that clean-up has
/// had the chance to delete the older rows.
fn wait_for_cleanup(rig: &Rig, table: &str) {
    rig.pg.execute(&format!("INSERT INTO {table} (aggregateid) VALUES ('probe')"));
    wait_for("clean-up", || {
        rig.catch_up();
        rig.pg.number(&format!("SELECT count(*) FROM {table} WHERE aggregateid = 'probe'")) == 0
    });
}

#[test]
fn clean_up_keeps_the_rows_of_a_partition_that_is_attached_later() {
    // Clean-up is either on from the start, or turned on after the partition is attached.
    for first_settings in [CLEANUP_SETTINGS, ""] {
        let mut rig = with_partitioned_outbox(first_settings);
        rig.catch_up();
        rig.pg.execute("CREATE TABLE sent (LIKE parts INCLUDING ALL); INSERT INTO sent (is_sent) SELECT true FROM generate_series(1, 5)");
        rig.pg.execute("ALTER TABLE parts ATTACH PARTITION sent FOR VALUES IN (true)");
        rig.file.outbox = CLEANUP_SETTINGS.into();
        wait_for_cleanup(&rig, "parts");
        rig.pg.execute("INSERT INTO parts (is_sent) VALUES (true)");
        wait_for_cleanup(&rig, "parts");
        assert_eq!(rig.pg.column("SELECT id FROM parts ORDER BY id"), ["1", "2", "3", "4", "5"]);
    }
}

#[test]
fn clean_up_keeps_rows_that_came_into_a_partition_without_the_stream() {
    // Neither way of adding the five rows sends them to the connector as new events, so they must be kept.
    let unlogged = "CREATE UNLOGGED TABLE sent PARTITION OF parts FOR VALUES IN (true);
                    INSERT INTO parts (is_sent) SELECT true FROM generate_series(1, 5); ALTER TABLE sent SET LOGGED";
    let moved = "CREATE TABLE sent (LIKE parts INCLUDING ALL); INSERT INTO sent (is_sent) SELECT true FROM generate_series(1, 5);
                 ALTER TABLE parts ATTACH PARTITION sent FOR VALUES IN (true); UPDATE parts SET is_sent = false";
    for change in [unlogged, moved] {
        let rig = with_partitioned_outbox(CLEANUP_SETTINGS);
        rig.catch_up();
        // Each statement runs in a transaction of its own.
        for statement in change.split(';') {
            rig.pg.execute(statement);
        }
        rig.catch_up();
        rig.catch_up();
        wait_for_cleanup(&rig, "parts");
        assert_eq!(rig.pg.number("SELECT count(*) FROM parts"), 5, "{change}");
    }
}

/// A rewrite gives every row a new transaction id, so rows that were never published look like recent ones.
#[test]
fn clean_up_keeps_old_rows_through_a_rewrite_of_their_table() {
    for (first_settings, change) in
        [("backfill = false", "type TYPE varchar(9)"), (CLEANUP_SETTINGS, "id TYPE numeric(12, 2)")]
    {
        let mut rig = without_ledger();
        rig.insert(5);
        rig.file.outbox = first_settings.into();
        rig.catch_up();
        rig.catch_up();
        rig.pg.execute(&format!("ALTER TABLE outbox ALTER {change}"));
        rig.file.outbox = CLEANUP_SETTINGS.into();
        rig.catch_up();
        rig.catch_up();
        wait_for_cleanup(&rig, "outbox");
        assert_eq!(rig.pg.number("SELECT count(*) FROM outbox"), 5, "{change}");
    }
}

/// Postgres 17.4 can leave a table's later rows out of the stream, if the table was added to a publication
/// while a transaction was writing to it. So Outfall must wait for that transaction.
#[test]
fn adding_an_outbox_during_an_open_transaction_loses_no_row_on_an_old_minor_release() {
    // The table is added either by the connector, or by the SQL that `outfall policy` prints.
    for is_by_policy in [false, true] {
        let mut pg = Postgres::other_cluster(Some(run(servers().args(["pg-bin", "17.4"]))));
        pg.start();
        let mut rig = Rig::on(pg, Kafka::shared());
        rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL)");
        rig.catch_up();
        let mut writer = rig.pg.client();
        writer.batch_execute("BEGIN; INSERT INTO second (aggregateid) VALUES ('open')").unwrap();
        rig.file.extra_sections =
            format!("[[outbox]]\ntable = 'second'\nbackfill = true\ntopic = '{}'", rig.topic("account"));
        let policy = rig.command("policy", &["--format", "postgres"]).succeeds().stdout;
        let mut administrator = rig.pg.client();
        let mut policy_thread = None;
        let mut bridge = None;
        if is_by_policy {
            policy_thread = Some(std::thread::spawn(move || administrator.batch_execute(&policy).unwrap()));
        } else {
            bridge = Some(rig.spawn());
        }
        wait_for("the table to be added, or a wait for the writer", || {
            rig.pg.number("SELECT (SELECT count(*) FROM pg_publication_rel) + (SELECT count(*) FROM pg_locks WHERE mode = 'ShareLock' AND NOT granted)") > 1
        });
        // Other writers must not be blocked by that wait. This one rolls back, because a committed row would
        // refresh the walsender's cache and hide the bug.
        rig.pg.execute("SET statement_timeout = '10s'; BEGIN; INSERT INTO second DEFAULT VALUES; ROLLBACK");
        writer.batch_execute("INSERT INTO second (aggregateid) VALUES ('open'); COMMIT").unwrap();
        if let Some(thread) = policy_thread {
            thread.join().unwrap();
        }
        let bridge = bridge.unwrap_or_else(|| rig.spawn());
        bridge.wait_for_state("streaming");
        for _ in 0..5 {
            rig.pg.execute("INSERT INTO second DEFAULT VALUES");
        }
        rig.catch_up();
        assert_eq!(rig.records().len(), 7);
    }
}
