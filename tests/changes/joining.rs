//! Ordinary tables that are created, dropped, renamed or swapped, while the connector's other sources go on.

use super::*;

const EVERY_TABLE: &str = "CREATE PUBLICATION everything FOR ALL TABLES";

/// Like [`capturing`], but the connector keeps its outbox.
fn beside_outbox(sql: &str, sections: &str) -> Rig {
    let mut rig = capturing(sql, sections);
    rig.file.table = "outbox".into();
    rig
}

#[test]
fn a_start_and_a_check_take_the_same_statements_for_any_number_of_tables() {
    let mut counts = Vec::new();
    for tables in [4, 200] {
        let mut rig = Rig::with(&["log_statement = all"]);
        let create = |prefix: &str| {
            format!(
                "DO $$BEGIN FOR n IN 1..{tables} / 2 LOOP EXECUTE format('CREATE TABLE {prefix}%s (id int PRIMARY KEY)', n); END LOOP; END$$"
            )
        };
        rig.pg.execute(&create("named"));
        let named = |n| format!("[[table]]\ntable = 'named{n}'\nbackfill = {}\n", n % 2 == 0);
        rig.file.extra_sections =
            String::from_iter((1..=tables / 2).map(named)) + "[[table]]\ntables = '.*matched.*'";
        let statements = || rig.pg.log().matches("statement: ").count();
        let count = |step: &dyn Fn() -> Finished| {
            let before = statements();
            step().succeeds();
            statements() - before
        };
        let first = [count(&|| rig.command("check", &[])), count(&|| rig.try_catch_up())];
        rig.pg.execute(&create("matched"));
        // Each run ends with one check of the watch.
        counts.push([first, [count(&|| rig.try_catch_up()), count(&|| rig.try_catch_up())]].concat());
    }
    // Polling makes the counts vary a little. One statement a table would add at least 98.
    for (few, many) in counts[0].iter().zip(&counts[1]) {
        assert!(*few > 0 && *many < few + 60, "{counts:?}");
    }
}

#[test]
fn a_start_does_not_wait_for_a_table_that_a_migration_has_locked() {
    let rig = beside_outbox(
        "CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF parts DEFAULT",
        "[[table]]\ntables = '.*part.*'\nremoved_partitions = 'keep'",
    );
    rig.catch_up();
    rig.insert(1);
    let mut migration = rig.pg.client();
    migration.batch_execute("BEGIN; LOCK parts").unwrap();
    rig.command("check", &[]).succeeds();
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_table_that_is_dropped_and_created_again_stops_nothing() {
    for section in ["table = 'orders'", "tables = '.*orders'"] {
        let mut rig = beside_outbox(ORDERS, &format!("[[table]]\n{section}\nbackfill = true"));
        rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
        rig.catch_up();
        rig.pg.execute("INSERT INTO orders VALUES (1)");
        rig.pg.execute("DROP TABLE orders");
        rig.insert(1);
        let run = rig.catch_up();
        assert_eq!(run.output().contains("public.orders has been dropped"), !section.starts_with("tables"));
        assert_eq!(outline(&rig, "orders"), ["c1"]);
        rig.command("check", &[]).succeeds();

        for id in [2, 3] {
            rig.pg
                .execute(&format!("DROP TABLE IF EXISTS orders; {ORDERS}; INSERT INTO orders VALUES ({id})"));
            rig.catch_up();
            assert!(outline(&rig, "orders").contains(&format!("r{id}")));
        }
        rig.pg.execute("UPDATE orders SET state = 'paid'");
        rig.insert(1);
        rig.catch_up();
        assert!(outline(&rig, "orders").contains(&"u3".into()));
        rig.assert_exactly_once();
        // The outbox and the latest table are the only sources that the checkpoint still has.
        let stored = rig.pg.column("SELECT c::text FROM outfall.checkpoints c").concat();
        assert_eq!(stored.matches("membership").count(), 2);
    }
}

#[test]
fn a_table_that_is_dropped_before_its_old_rows_are_published_is_no_fault() {
    let rig = beside_outbox(
        &format!(
            "{ORDERS}; INSERT INTO orders VALUES (1);
             CREATE TABLE orders_log (n int); ALTER TABLE orders_log REPLICA IDENTITY FULL; INSERT INTO orders_log VALUES (1)"
        ),
        "[[table]]\ntables = '.*orders.*'\nbackfill = true",
    );
    // The start has planned the snapshot and made the copy, and the run has published neither.
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-final-checkpoint")]);
    bridge.wait_until_frozen();
    rig.pg.execute("DROP TABLE orders, orders_log");
    rig.insert(3);
    bridge.signal(libc::SIGCONT);
    bridge.wait_for_log("the connector's tables have changed");
    rig.wait_for_records(3);
    bridge.terminate().succeeds().never_says("failed:");
}

#[test]
fn a_table_that_takes_the_name_of_another_joins_with_its_rows() {
    for (section, publication, removal) in [
        ("table = 'orders'", "", "DROP TABLE orders"),
        ("table = 'orders'", "publication = 'everything'", "ALTER TABLE orders RENAME TO orders_old"),
        ("tables = '.*orders'", "", "ALTER TABLE orders RENAME TO orders_old"),
        ("tables = '.*orders'", "publication = 'everything'", "DROP TABLE orders"),
    ] {
        let mut rig = capturing(&format!("{ORDERS}; {EVERY_TABLE}"), &format!("[[table]]\n{section}"));
        rig.file.postgres = publication.into();
        rig.catch_up();
        rig.pg.execute("INSERT INTO orders VALUES (1, 'old')");
        rig.pg.execute("CREATE TABLE orders_new (LIKE orders INCLUDING ALL); INSERT INTO orders_new VALUES (1, 'new'), (2, 'new')");
        rig.pg.execute(&format!("{removal}; ALTER TABLE orders_new RENAME TO orders"));
        rig.pg.execute("INSERT INTO orders VALUES (3)");
        rig.catch_up();
        assert_folds_to_table(&rig, "orders");
    }
}

#[test]
fn a_renamed_table_leaves_a_pattern_and_comes_back_but_stops_a_section_that_names_it() {
    let mut rig = beside_outbox(ORDERS, "[[table]]\ntables = '.*orders.*'\nexcept = '.*_old'");
    rig.catch_up();
    for (id, other_name) in [(1, "parked"), (2, "orders_old")] {
        rig.pg.execute(&format!("ALTER TABLE orders RENAME TO {other_name}"));
        rig.pg.execute(&format!("INSERT INTO {other_name} VALUES ({id})"));
        rig.catch_up();
        rig.pg.execute(&format!("ALTER TABLE {other_name} RENAME TO orders"));
        rig.catch_up();
        assert_folds_to_table(&rig, "orders");
    }

    rig.file.extra_sections = "[[table]]\ntables = '.*nothing'".into();
    rig.stops_with("source-missing", &["public.orders"]);
    rig.file.extra_sections = "[[table]]\ntable = 'orders'\n[[table]]\ntable = 'ordrs'".into();
    rig.stops_with("table", &["public.ordrs does not exist"]);
    rig.file.extra_sections = "[[table]]\ntable = 'orders'".into();
    rig.pg.execute("ALTER TABLE orders RENAME TO sales");
    rig.pg.execute("INSERT INTO sales VALUES (3)");
    rig.stops_with(
        "table",
        &["public.orders has been renamed to public.sales", "Set `table` to the new name"],
    );
    rig.file.extra_sections = "[[table]]\ntable = 'sales'".into();
    rig.catch_up();
    assert!(outline(&rig, "sales").contains(&"c3".into()));

    let publication = format!("ALTER PUBLICATION \"{}.tables\"", rig.slot());
    rig.pg.execute(&format!("{publication} DROP TABLE sales; {publication} ADD TABLE sales"));
    rig.stops_with("publication-lost", &["public.sales has been out of the publication"]);
}

#[test]
fn only_the_table_that_a_transaction_uses_waits_to_join() {
    let mut rig = beside_outbox(
        &format!(
            "{ORDERS}; CREATE TABLE lines (LIKE orders INCLUDING ALL); CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL"
        ),
        "",
    );
    rig.pg.execute("INSERT INTO orders VALUES (1); INSERT INTO lines VALUES (1); INSERT INTO log VALUES (1)");
    rig.pg.execute("CREATE DATABASE other");
    rig.catch_up();
    let mut elsewhere =
        postgres::Client::connect(&format!("{}?dbname=other", rig.pg.url()), postgres::NoTls).unwrap();
    elsewhere.batch_execute("BEGIN; CREATE TABLE t ()").unwrap();
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE datname = 'other'"), 1);
    let section = |table| format!("[[table]]\ntable = '{table}'\nbackfill = true\n");
    rig.file.extra_sections = section("orders");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1"]);

    let mut writer = rig.pg.client();
    writer.batch_execute("BEGIN; INSERT INTO log VALUES (2)").unwrap();
    rig.file.extra_sections += &(section("lines") + &section("log"));
    let run = Bridge::spawn(rig.outfall().args([
        "run",
        &rig.connector_path(),
        "--until-caught-up",
        "--listen",
        "off",
    ]));
    run.wait_for_log("public.log waits for an open transaction");
    run.wait_for_log("the snapshot of public.lines has been read");
    rig.insert(2);
    rig.wait_for_records(2);
    writer.batch_execute("COMMIT").unwrap();
    run.finish().succeeds();
    assert_eq!(assert_folds_to_table(&rig, "log").len(), 2);
    rig.assert_exactly_once();
}

#[test]
fn a_busy_table_without_a_key_joins_with_each_row_once() {
    for publication in ["", "publication = 'everything'"] {
        let mut rig = beside_outbox(
            &format!("CREATE TABLE log (n serial); ALTER TABLE log REPLICA IDENTITY FULL; {EVERY_TABLE}"),
            "",
        );
        rig.file.postgres = publication.into();
        rig.catch_up();
        rig.file.extra_sections = "[[table]]\ntable = 'log'\nbackfill = true".into();
        let is_done = std::sync::atomic::AtomicBool::new(false);
        let mut client = rig.pg.client();
        let run = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(std::sync::atomic::Ordering::Relaxed) {
                    client.batch_execute("INSERT INTO log DEFAULT VALUES; SELECT pg_sleep(0.003)").unwrap();
                }
            });
            let run = rig.try_catch_up();
            is_done.store(true, std::sync::atomic::Ordering::Relaxed);
            run
        });
        run.succeeds();
        rig.catch_up();
        assert_folds_to_table(&rig, "log");
    }
}

#[test]
fn a_new_table_that_the_role_may_not_publish_waits_for_the_policy() {
    let mut rig = beside_outbox(ORDERS, "[[table]]\ntables = '.*orders.*'\nbackfill = true");
    rig.pg.execute("CREATE ROLE bridge LOGIN");
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    let apply_policy = || rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    apply_policy();
    rig.catch_up();
    rig.pg.execute("CREATE TABLE orders_2 (id int PRIMARY KEY); INSERT INTO orders_2 VALUES (1)");
    rig.insert(2);
    rig.stops_with("publication", &["public.orders_2 is not captured yet"]);
    rig.assert_exactly_once();
    apply_policy();
    rig.catch_up();
    assert_folds_to_table(&rig, "orders_2");
}
