//! Migrations of an outbox lose no event, no routing key and no row, and repeat nothing.

use crate::rig::*;

const TAGGED: &str = r#"INSERT INTO outbox (metadata) VALUES ('{"routing-key": "k7"}')"#;
const PARTITIONED: &str = "
    CREATE TABLE parts (id bigserial, aggregatetype text DEFAULT 'account', aggregateid text DEFAULT 'k', payload text,
                        is_sent boolean DEFAULT false, PRIMARY KEY (id, is_sent)) PARTITION BY LIST (is_sent);
    CREATE TABLE unsent PARTITION OF parts FOR VALUES IN (false)";

/// The ledger's trigger names columns, so it cannot follow a migration.
fn without_ledger() -> Rig {
    let rig = Rig::new();
    rig.pg.execute("DROP TRIGGER note ON outbox");
    rig
}

fn in_order(rig: &Rig, part: impl Fn(&Record) -> Option<String>) -> Vec<String> {
    let mut records = rig.records();
    records.sort_by_key(|record| record.header("position"));
    records.iter().map(|record| part(record).unwrap_or("-".into())).collect()
}

#[test]
fn a_renamed_metadata_column_stops_the_connector_before_a_routing_key_is_dropped() {
    for is_added_later in [false, true] {
        let mut rig = without_ledger();
        if is_added_later {
            rig.pg.execute("ALTER TABLE outbox DROP metadata");
        }
        let bridge = rig.start();
        rig.pg.execute("ALTER TABLE outbox ADD IF NOT EXISTS metadata jsonb");
        rig.pg.execute(TAGGED);
        rig.wait_for_records(1);
        rig.pg.execute("ALTER TABLE outbox RENAME metadata TO context");
        rig.pg.execute(&TAGGED.replace("metadata", "context"));
        bridge.wait_for_log("routing keys");
        drop(bridge);
        rig.stops_with("table", &["set `metadata` to the column's new name"]);
        rig.command("check", &[]).exits(1).says(&["routing keys"]);
        rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["routing keys"]);
        rig.file.outbox = "metadata = 'context'".into();
        rig.catch_up();
        assert_eq!(in_order(&rig, |record| record.header("routing-key")), ["k7", "k7"]);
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
    assert_eq!(in_order(&rig, |record| Some(record.text().into())), ["1", "2"]);
    assert_eq!(in_order(&rig, |record| record.header("routing-key")), ["k7", "-"]);
    assert_eq!(in_order(&rig, |record| record.header("tenant")), ["-", "north"]);
}

#[test]
fn a_backlog_whose_column_was_replaced_goes_out_with_the_old_settings() {
    let mut rig = without_ledger();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (payload) VALUES ('1')");
    rig.pg.execute("ALTER TABLE outbox DROP payload, ADD body text");
    rig.pg.execute("INSERT INTO outbox (body) VALUES ('2')");
    rig.file.outbox = "payload = 'body'".into();
    rig.stops_with("bad-event", &["settings that fit the table as it was"]);
    rig.file.outbox.clear();
    rig.stops_with("bad-event", &["had no column \"payload\""]);
    rig.file.outbox = "payload = 'body'".into();
    rig.catch_up();
    assert_eq!(in_order(&rig, |record| Some(record.text().into())), ["1", "2"]);
}

fn partitioned(settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute(PARTITIONED);
    (rig.file.table, rig.file.outbox) = ("parts".into(), settings.into());
    rig
}

#[test]
fn an_update_that_moves_a_row_to_another_partition_is_no_new_event() {
    let rig = partitioned("");
    rig.pg.execute("CREATE TABLE sent PARTITION OF parts FOR VALUES IN (true)");
    rig.catch_up();
    rig.pg.execute("INSERT INTO parts (payload) SELECT n FROM generate_series(1, 50) n");
    rig.pg.execute("UPDATE parts SET is_sent = true");
    rig.pg.execute("DELETE FROM parts WHERE id = 50; INSERT INTO parts DEFAULT VALUES");
    rig.catch_up();
    assert_eq!(
        in_order(&rig, |record| record.header("id")),
        Vec::from_iter((1..=51).map(|id| id.to_string()))
    );
}

#[test]
fn deletes_are_never_published_where_that_would_make_them_fail() {
    let rig = partitioned("");
    rig.pg.execute("ALTER TABLE parts DROP CONSTRAINT parts_pkey");
    rig.catch_up().says(&["moves a row of public.parts", "primary key"]);
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES; DELETE FROM parts");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_new_event_with_the_id_of_a_row_that_was_just_deleted_is_no_move() {
    let rig = partitioned("");
    rig.pg.execute("CREATE TABLE sent PARTITION OF parts FOR VALUES IN (true)");
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO parts (id, payload) VALUES (1, 'first'); DELETE FROM parts;
         INSERT INTO parts (id, payload, is_sent) VALUES (1, 'second', true);
         INSERT INTO parts (id, payload) VALUES (2, 'moved'); UPDATE parts SET is_sent = true",
    );
    rig.catch_up();
    assert_eq!(in_order(&rig, |record| Some(record.text().into())), ["first", "second", "moved"]);
}

#[test]
fn deletes_are_published_for_as_long_as_the_outbox_has_a_key() {
    let rig = partitioned("");
    let wait_for_deletes = |published: &str| {
        wait_for("the publication to follow the key", || {
            rig.pg.text("SELECT pubdelete::text FROM pg_publication") == published
        })
    };
    let _bridge = rig.start();
    wait_for_deletes("true");
    rig.pg.execute("ALTER TABLE parts DROP CONSTRAINT parts_pkey");
    wait_for_deletes("false");
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES; DELETE FROM parts");
    rig.pg.execute("ALTER TABLE parts ADD PRIMARY KEY (id, is_sent)");
    wait_for_deletes("true");
    rig.pg.execute("INSERT INTO parts DEFAULT VALUES");
    assert_eq!(rig.wait_for_records(2).len(), 2);
}

#[test]
fn an_outbox_that_is_rotated_under_its_name_can_be_recovered() {
    let mut rig = without_ledger();
    rig.file.outbox = "backfill = false".into();
    rig.catch_up();
    rig.insert(1);
    rig.pg.execute("ALTER TABLE outbox RENAME TO earlier; CREATE TABLE outbox (LIKE earlier INCLUDING ALL)");
    rig.insert(1);
    rig.file.tail = format!("[[outbox]]\ntable = 'earlier'\ntopic = '{}'", rig.topic("account"));
    rig.stops_with("publication-lost", &["public.outbox"]);
    rig.recover("--from-table");
    rig.insert(1);
    rig.catch_up();
    let mut ids = in_order(&rig, |record| record.header("id"));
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
    assert_eq!(in_order(&rig, |record| record.header("id")), ["1", "2"]);
}

const CLEANING: &str = "backfill = false\ncleanup = { keep = '0s' }";

/// Runs until a row that is inserted now has been cleaned up.
fn clean(rig: &Rig, table: &str) {
    rig.pg.execute(&format!("INSERT INTO {table} (aggregateid) VALUES ('probe')"));
    wait_for("clean-up", || {
        rig.catch_up();
        rig.pg.number(&format!("SELECT count(*) FROM {table} WHERE aggregateid = 'probe'")) == 0
    });
}

#[test]
fn clean_up_keeps_the_rows_of_a_partition_that_is_attached_later() {
    for first_settings in [CLEANING, ""] {
        let mut rig = partitioned(first_settings);
        rig.catch_up();
        rig.pg.execute("CREATE TABLE sent (LIKE parts INCLUDING ALL); INSERT INTO sent (is_sent) SELECT true FROM generate_series(1, 5)");
        rig.pg.execute("ALTER TABLE parts ATTACH PARTITION sent FOR VALUES IN (true)");
        rig.file.outbox = CLEANING.into();
        clean(&rig, "parts");
        rig.pg.execute("INSERT INTO parts (is_sent) VALUES (true)");
        clean(&rig, "parts");
        assert_eq!(rig.pg.column("SELECT id FROM parts ORDER BY id"), ["1", "2", "3", "4", "5"]);
    }
}

#[test]
fn clean_up_keeps_rows_that_came_into_a_partition_without_the_stream() {
    let unlogged = "CREATE UNLOGGED TABLE sent PARTITION OF parts FOR VALUES IN (true);
                    INSERT INTO parts (is_sent) SELECT true FROM generate_series(1, 5); ALTER TABLE sent SET LOGGED";
    let moved = "CREATE TABLE sent (LIKE parts INCLUDING ALL); INSERT INTO sent (is_sent) SELECT true FROM generate_series(1, 5);
                 ALTER TABLE parts ATTACH PARTITION sent FOR VALUES IN (true); UPDATE parts SET is_sent = false";
    for change in [unlogged, moved] {
        let rig = partitioned(CLEANING);
        rig.catch_up();
        change.split(';').for_each(|statement| rig.pg.execute(statement));
        rig.catch_up();
        rig.catch_up();
        clean(&rig, "parts");
        assert_eq!(rig.pg.number("SELECT count(*) FROM parts"), 5, "{change}");
    }
}

#[test]
fn clean_up_keeps_old_rows_through_a_rewrite_of_their_table() {
    for (first_settings, change) in
        [("backfill = false", "type TYPE varchar(9)"), (CLEANING, "id TYPE numeric(12, 2)")]
    {
        let mut rig = without_ledger();
        rig.insert(5);
        rig.file.outbox = first_settings.into();
        rig.catch_up();
        rig.catch_up();
        rig.pg.execute(&format!("ALTER TABLE outbox ALTER {change}"));
        rig.file.outbox = CLEANING.into();
        rig.catch_up();
        rig.catch_up();
        clean(&rig, "outbox");
        assert_eq!(rig.pg.number("SELECT count(*) FROM outbox"), 5, "{change}");
    }
}

#[test]
fn an_outbox_that_is_added_beside_an_open_transaction_loses_no_later_row_on_an_old_minor_release() {
    for is_by_policy in [false, true] {
        let mut pg = Postgres::other_cluster(Some(run(servers().args(["pg-bin", "17.4"]))));
        pg.start();
        let mut rig = Rig::on(pg, Kafka::shared());
        rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL)");
        rig.catch_up();
        let mut writer = rig.pg.client();
        writer.batch_execute("BEGIN; INSERT INTO second (aggregateid) VALUES ('open')").unwrap();
        rig.file.tail =
            format!("[[outbox]]\ntable = 'second'\nbackfill = true\ntopic = '{}'", rig.topic("account"));
        let policy = rig.command("policy", &["--format", "postgres"]).succeeds().stdout;
        let mut administrator = rig.pg.client();
        let applying =
            is_by_policy.then(|| std::thread::spawn(move || administrator.batch_execute(&policy).unwrap()));
        let bridge = (!is_by_policy).then(|| rig.spawn());
        wait_for("the table to be added, or a wait for the writer", || {
            rig.pg.number("SELECT (SELECT count(*) FROM pg_publication_rel) + (SELECT count(*) FROM pg_locks WHERE mode = 'ShareLock' AND NOT granted)") > 1
        });
        // Other writers must not queue. A row that committed here would refresh the walsender's view, and hide the fault.
        rig.pg.execute("SET statement_timeout = '10s'; BEGIN; INSERT INTO second DEFAULT VALUES; ROLLBACK");
        writer.batch_execute("INSERT INTO second (aggregateid) VALUES ('open'); COMMIT").unwrap();
        applying.into_iter().for_each(|thread| thread.join().unwrap());
        let bridge = bridge.unwrap_or_else(|| rig.spawn());
        bridge.wait_for_state("streaming");
        (0..5).for_each(|_| rig.pg.execute("INSERT INTO second DEFAULT VALUES"));
        rig.catch_up();
        assert_eq!(rig.records().len(), 7);
    }
}
