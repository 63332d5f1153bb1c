//! Rows that change their keys, and keys that two rows share until their transaction ends.

use super::*;

const SECTION: &str = "[[table]]\ntable = 'orders'\nbackfill = false";
const LARGE_ORDER: &str = "INSERT INTO orders VALUES (1, 'new', repeat('x', 12000))";
const DEFERRABLE: &str = "CREATE TABLE orders (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, state text); \
    ALTER TABLE orders REPLICA IDENTITY FULL";
const HUNDRED_ORDERS: &str = "INSERT INTO orders SELECT n, n FROM generate_series(1, 100) n";

/// Returns a rig that has published the changes of `rows`.
fn after_rows(table: &str, sections: &str, rows: &str) -> Rig {
    let rig = capturing(table, sections);
    rig.catch_up();
    added_by(&rig, rows);
    rig
}

/// Runs `sql` and the connector, and returns the outline of the records that this has added.
fn added_by(rig: &Rig, sql: &str) -> Vec<String> {
    let before = outline(rig, "orders").len();
    rig.pg.execute(sql);
    rig.catch_up();
    outline(rig, "orders").split_off(before)
}

fn stale_reasons(rig: &Rig) -> String {
    let status = rig.command("status", &["--json", "--listen", "off"]).json();
    status[0]["stale_tables"].as_array().unwrap().iter().map(|table| table["reason"].to_string()).collect()
}

#[test]
fn a_large_value_survives_a_key_change_and_a_crash() {
    let rig = after_rows(ORDERS, SECTION, LARGE_ORDER);
    assert_eq!(added_by(&rig, "UPDATE orders SET id = 2"), ["d1", "-1", "c2", "r2"]);
    assert_eq!(added_by(&rig, "UPDATE orders SET state = 'paid'"), ["u2"]);
    assert_folds_to_table(&rig, "orders");

    // These rows do not fit in one chunk.
    added_by(
        &rig,
        "INSERT INTO orders SELECT n, 'new', repeat(n::text, 4000) FROM generate_series(100, 400) n",
    );
    rig.pg.execute("UPDATE orders SET id = -id; DELETE FROM orders WHERE id = -100");
    rig.crash_at("after-commit");
    rig.catch_up();
    assert_folds_to_table(&rig, "orders");
    assert_eq!(stale_reasons(&rig), "");
}

#[test]
fn a_large_value_survives_when_its_row_enters_the_filter_or_another_partition() {
    let table = "CREATE TABLE orders (id int PRIMARY KEY, state text, note text) PARTITION BY RANGE (id); \
        ALTER TABLE orders ALTER note SET STORAGE EXTERNAL; \
        CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (10); \
        CREATE TABLE high PARTITION OF orders FOR VALUES FROM (10) TO (20)";
    let rig =
        after_rows(table, &format!("{SECTION}\nremoved_partitions = 'keep'\nwhere = 'id > 1'"), LARGE_ORDER);
    for id in [2, 12] {
        added_by(&rig, &format!("UPDATE orders SET id = {id}"));
        assert_folds_to_table(&rig, "orders");
    }
}

#[test]
fn a_row_that_must_not_be_reread_leaves_its_table_stale() {
    let rig = after_rows(ORDERS, &format!("{SECTION}\non_migration = 'ignore'"), LARGE_ORDER);
    assert_eq!(added_by(&rig, "UPDATE orders SET id = 2"), ["d1", "-1", "c2"]);
    assert!(stale_reasons(&rig).contains("a row got a new key"));
}

#[test]
fn a_row_that_the_role_may_not_read_leaves_its_table_stale() {
    let mut rig = after_rows(ORDERS, SECTION, LARGE_ORDER);
    rig.pg.execute("CREATE ROLE bridge LOGIN REPLICATION PASSWORD 'secret'; UPDATE orders SET id = 2");
    rig.file.url = format!("postgres://bridge:secret@{}", rig.file.url.split_once('@').unwrap().1);
    rig.catch_up().says(&["could not be published afresh", "permission denied"]);
    assert!(stale_reasons(&rig).contains("a row got a new key"));
}

#[test]
fn a_protected_key_is_not_stored_for_a_reread() {
    let table = format!("{ORDERS}; ALTER TABLE orders ALTER id TYPE text");
    let section = format!("{SECTION}\nexcept_columns = ['id']\nexcluded_key = 'keep'");
    let rig = after_rows(&table, &section, LARGE_ORDER);
    added_by(&rig, &format!("UPDATE orders SET id = '{MARKER}'"));
    assert_nothing_leaked(&rig, &[]);
    assert!(stale_reasons(&rig).contains("a row got a new key"));
}

#[test]
fn a_reread_row_that_kafka_rejects_leaves_its_table_stale() {
    let table = format!(
        "{ORDERS}; INSERT INTO orders SELECT 1, 'new', string_agg(md5(n::text), '') FROM generate_series(1, 100000) n"
    );
    let rig = capturing(&table, SECTION);
    rig.catch_up();
    assert_eq!(added_by(&rig, "UPDATE orders SET id = 2"), ["d1", "-1", "c2"]);
    assert!(stale_reasons(&rig).contains("a row got a new key"));
}

#[test]
fn shifts_and_swaps_of_a_deferrable_key_delete_no_row_that_exists() {
    let rig = after_rows(DEFERRABLE, SECTION, HUNDRED_ORDERS);
    let mut shift = added_by(&rig, "UPDATE orders SET id = id + 1");
    shift.retain(|record| !record.starts_with('c'));
    assert_eq!(shift, ["d1", "-1"]);
    assert_eq!(added_by(&rig, "UPDATE orders SET id = 5 - id WHERE id < 4"), ["d2", "-2", "c3", "c2"]);
    assert_folds_to_table(&rig, "orders");
    assert!(!added_by(&rig, "UPDATE orders SET id = id - 1").iter().any(|record| record.starts_with('r')));
    assert_folds_to_table(&rig, "orders");

    let undone = "INSERT INTO orders VALUES (7, 'twin'); DELETE FROM orders WHERE state = 'twin'";
    assert_eq!(added_by(&rig, undone), ["c7", "d7", "-7", "r7"]);
    added_by(
        &rig,
        "INSERT INTO orders VALUES (8, 'twin'); UPDATE orders SET state = 'first' WHERE id = 8 AND state <> 'twin'; \
         DELETE FROM orders WHERE state = 'first'",
    );
    assert_folds_to_table(&rig, "orders");
    assert_eq!(stale_reasons(&rig), "");
}

#[test]
fn rows_that_have_only_a_key_survive_a_shift_even_past_the_limit_of_rereads() {
    let table = format!("{DEFERRABLE}; ALTER TABLE orders DROP state");
    let section = SECTION.replace("false", "true");
    let rig = after_rows(&table, &section, "INSERT INTO orders SELECT generate_series(1, 100)");
    added_by(&rig, "UPDATE orders SET id = id + 1");
    assert_folds_to_table(&rig, "orders");
    rig.pg.execute("INSERT INTO orders SELECT generate_series(102, 5200)");
    rig.pg.execute("UPDATE orders SET id = id + 1");
    rig.catch_up().says(&["the resync of public.orders starts"]);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_sections_own_key_keeps_its_deletes_unless_a_constraint_makes_it_unique() {
    for (constraint, expected) in [
        ("UNIQUE DEFERRABLE", &["d1", "-1", "c2", "c3"][..]),
        ("", &["d1", "-1", "c2", "d2", "-2", "c3", "r2"]),
    ] {
        let table = format!(
            "CREATE TABLE orders (id int PRIMARY KEY, place int NOT NULL {constraint}); \
             ALTER TABLE orders REPLICA IDENTITY FULL"
        );
        let rig = after_rows(
            &table,
            &format!("{SECTION}\nkey = 'place'"),
            "INSERT INTO orders VALUES (1, 1), (2, 2)",
        );
        assert_eq!(added_by(&rig, "UPDATE orders SET place = place + 1"), expected);
        assert_folds_to_table(&rig, "orders");
    }
}

#[test]
fn rows_that_share_a_key_for_good_are_not_published_again() {
    let table = "CREATE TABLE orders (id int PRIMARY KEY, shop int); ALTER TABLE orders REPLICA IDENTITY FULL; \
        INSERT INTO orders SELECT n, least(n / 10, 1) FROM generate_series(1, 9000) n";
    let rig = capturing(table, &format!("{SECTION}\nkey = 'shop'"));
    rig.catch_up();
    let sql = "INSERT INTO orders VALUES (-1, 0), (-2, 1); DELETE FROM orders WHERE id IN (1, 10)";
    assert_eq!(added_by(&rig, sql), ["c0", "c1", "d0", "-0", "d1", "-1"]);
    assert_eq!(stale_reasons(&rig), "");
}

#[test]
fn a_reread_never_overwrites_a_newer_change() {
    let rows = "INSERT INTO orders SELECT n, 'new', repeat(n::text, 4000) FROM generate_series(1, 5) n";
    let rig = after_rows(ORDERS, SECTION, rows);
    let bridge = rig.start();
    let mut client = rig.pg.client();
    for step in 0..600 {
        let sql = match step % 4 {
            0 => format!("UPDATE orders SET id = id + 5 WHERE id % 5 = {}", step % 5),
            _ => format!("UPDATE orders SET state = '{step}'; SELECT pg_sleep(0.002)"),
        };
        client.batch_execute(&sql).unwrap();
    }
    bridge.terminate();
    rig.catch_up();
    let envelopes = assert_folds_to_table(&rig, "orders");
    let states =
        Vec::from_iter(envelopes.iter().filter_map(|it| it["after"]["state"].as_str()?.parse::<u32>().ok()));
    assert!(states.is_sorted());
}

#[test]
fn a_crash_in_the_middle_of_a_shift_changes_nothing() {
    let rig = after_rows(DEFERRABLE, SECTION, HUNDRED_ORDERS);
    // Each of the first rows takes a key whose row leaves only after 100 MB, so Outfall must split the transaction.
    rig.pg.execute(
        "UPDATE orders SET id = id + 50 WHERE id <= 50; \
         INSERT INTO orders SELECT n, repeat('x', 500000) FROM generate_series(1001, 1210) n; \
         UPDATE orders SET id = id + 50 WHERE id <= 100 AND state = id::text",
    );
    let count = |rig: &Rig| rig.kafka.records(&rig.topic("public.orders")).len();
    wait_for("a crash after a part of the transaction", || {
        rig.crash_at("after-commit");
        count(&rig) > 100
    });
    assert!(count(&rig) < 100 + 150 + 210);
    rig.catch_up();
    assert_eq!(count(&rig), 100 + 150 + 210 + 50);
}

#[test]
fn deletes_after_a_dismissed_change_of_encoding_keep_the_rows_that_exist() {
    let table = "CREATE TABLE orders (id int PRIMARY KEY) PARTITION BY RANGE (id); \
        CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (2); \
        CREATE TABLE high PARTITION OF orders FOR VALUES FROM (2) TO (10); INSERT INTO orders VALUES (1), (2)";
    let mut rig =
        capturing(table, "[[table]]\ntable = 'orders'\nbackfill = true\nremoved_partitions = 'delete'");
    rig.catch_up();
    rig.file.extra_sections += "\nkey_format = 'raw'";
    rig.catch_up();
    rig.command("resync", &["--table", "orders", "--yes", "--dismiss"]).succeeds();
    rig.catch_up();
    added_by(&rig, "DROP TABLE low");
    assert_folds_to_table(&rig, "orders");
}
