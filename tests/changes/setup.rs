//! Publications, replica identity and permissions for ordinary tables, and how a table is added or lost.

use super::*;

#[test]
fn no_publication_is_created_that_would_break_updates_or_deletes() {
    let sql = format!(
        "{ORDERS}; CREATE TABLE log (n int); CREATE TABLE late (id int PRIMARY KEY DEFERRABLE);
         CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY HASH (id); CREATE TABLE part PARTITION OF parts FOR VALUES WITH (modulus 1, remainder 0);
         ALTER TABLE part REPLICA IDENTITY NOTHING; ALTER TABLE outbox DROP CONSTRAINT outbox_pkey"
    );
    let mut rig = capturing(&sql, "");
    rig.file.table = "outbox".into();
    for (table, part) in [("log", "log"), ("late", "late"), ("parts", "part")] {
        rig.file.extra_sections = format!("[[table]]\ntable = '{table}'\nremoved_partitions = 'keep'");
        rig.stops_with(
            "table",
            &[&format!("public.{part} has no replica identity"), "REPLICA IDENTITY FULL"],
        );
        let policy = rig.command("policy", &["--format", "postgres"]).succeeds().stdout;
        let error = rig.pg.client().batch_execute(&policy).unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains("no replica identity"));
    }

    // If the outbox shared a publication with an ordinary table, it too would need a replica identity.
    rig.file.postgres = "publication = 'one'".into();
    rig.file.extra_sections = "[[table]]\ntable = 'orders'".into();
    rig.command("check", &[]).exits(1).says(&["public.outbox has no replica identity"]);
    rig.file.postgres.clear();
    rig.file.extra_sections = "[[table]]\ntable = 'orders'\nkey = 'state'".into();
    rig.stops_with("table", &["the WAL does not keep its old value"]);
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_publication"), 0);
    assert_eq!(rig.slot_count(), 0);

    // A pattern skips the tables that have no replica identity, so their updates and deletes still work.
    rig.file.extra_sections = "[[table]]\ntables = '.*'\nexcept = '.*ledger'".into();
    rig.command("check", &[]).succeeds().says(&[
        "is not captured, since public.log has no",
        "public.orders is keyed by \"id\"",
        "a delete shows only that key",
    ]);
    rig.catch_up().says(&["is not captured, since public.late"]);
    rig.pg.execute("UPDATE log SET n = 1; DELETE FROM late; DELETE FROM parts; DELETE FROM outbox");
    rig.command("drop", &["--yes"]).succeeds();
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_publication"), 0);
}

#[test]
fn a_table_joins_a_connector_that_is_behind_and_has_a_transaction_open() {
    let mut rig = Rig::new();
    rig.pg.execute(&format!("{ORDERS}; INSERT INTO orders SELECT generate_series(1, 500)"));
    rig.catch_up();
    rig.insert(20);
    let mut open_transaction = rig.pg.client();
    open_transaction.batch_execute("BEGIN; INSERT INTO outbox DEFAULT VALUES").unwrap();
    rig.file.extra_sections = "[[table]]\ntable = 'orders'".into();
    rig.stops_with("old-rows", &["public.orders already holds 500 rows"]);
    rig.file.extra_sections += "\nbackfill = true";
    let first = rig.spawn_with(&[("OUTFALL_CRASH_AT", "after-chunk")]);
    first.wait_for_log("waits for an open transaction that is older than its publication");
    open_transaction.batch_execute("UPDATE orders SET state = 'early' WHERE id = 1; COMMIT").unwrap();
    first.finish().was_killed();
    rig.pg.execute("DELETE FROM orders WHERE id = 2");
    rig.insert(5);
    rig.catch_up();
    // No row comes twice. The deleted row may be in the snapshot, and has a delete record and a tombstone.
    assert!([499 + 2, 500 + 2].contains(&assert_folds_to_table(&rig, "orders").len()));
    rig.pg.execute("UPDATE orders SET state = 'late' WHERE id = 3");
    rig.command("verify", &[]).succeeds().says(&["public.orders: passed", "on its way: 1"]);
    rig.crash_at("after-commit");
    rig.file.extra_sections.clear();
    rig.remove_source("orders");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_new_table_that_matches_a_pattern_is_published_with_all_its_rows() {
    for publication in ["", "publication = 'everything'"] {
        let mut rig = capturing(
            &format!("{ORDERS}; CREATE PUBLICATION everything FOR ALL TABLES"),
            "[[table]]\ntables = 'public[.]orders.*'",
        );
        rig.file.postgres = publication.into();
        let bridge = rig.start();
        rig.pg.execute(
            "CREATE TABLE orders_2 (LIKE orders INCLUDING ALL); INSERT INTO orders_2 VALUES (1), (2)",
        );
        bridge.wait_for_log("public.orders_2 is now a source");
        rig.pg.execute("INSERT INTO orders_2 VALUES (3)");
        rig.catch_up();
        assert_eq!(assert_folds_to_table(&rig, "orders_2").len(), 3);
    }
}

#[test]
fn a_lost_publication_is_a_gap_that_a_new_snapshot_repairs_with_the_printed_permissions() {
    let mut rig = capturing(
        &format!("{ORDERS}; INSERT INTO orders VALUES (1)"),
        "[[table]]\ntable = 'orders'\nbackfill = true",
    );
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    let apply_policy =
        |rig: &Rig| rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    apply_policy(&rig);
    rig.catch_up();
    let lose_publication = |rig: &Rig, id: i32| {
        rig.pg.execute(&format!("DROP PUBLICATION \"{}.tables\"", rig.slot()));
        rig.pg.execute(&format!("INSERT INTO orders VALUES ({id})"));
        apply_policy(rig);
        rig.stops_with("publication-lost", &["--from-table"]);
    };
    lose_publication(&rig, 2);
    rig.recover("--accept-gap");
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (3)");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1", "c3"]);
    lose_publication(&rig, 4);
    rig.recover("--from-table").says(&["Take a new snapshot of public.orders", "has no deletes"]);
    rig.catch_up();
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn inserts_alone_need_no_identity_and_keep_their_routing_keys() {
    let sql = "CREATE TABLE log (day int) PARTITION BY LIST (day); ALTER TABLE log REPLICA IDENTITY FULL; CREATE PUBLICATION narrow FOR TABLE log WITH (publish = 'insert', publish_via_partition_root)";
    let mut rig = capturing(sql, "[[table]]\ntable = 'log'\nremoved_partitions = 'keep'");
    rig.install_sql();
    rig.stops_with("table", &["a new partition does not inherit FULL"]);
    rig.file.extra_sections += "\noperations = 'insert'";
    rig.file.postgres = "table_publication = 'narrow'".into();
    rig.stops_with("publication", &["SET (publish = 'insert, truncate')"]);
    rig.file.postgres.clear();
    rig.catch_up();
    rig.pg.execute("CREATE TABLE log_1 PARTITION OF log DEFAULT; SELECT outfall.set_baggage('routing-key=k7'); INSERT INTO log VALUES (1); UPDATE log SET day = 2");
    rig.catch_up();
    assert_eq!(
        Vec::from_iter(changes(&rig, "log").iter().map(|record| record.header("routing-key"))),
        [Some("k7".into())]
    );
    rig.file.extra_sections += "\npartitioned = 'refuse'";
    rig.stops_with("table", &["public.log is partitioned", "publish.via.partition.root=true"]);
}
