//! A table whose schema gets no id waits alone, and later publishes every change that has waited.

use super::*;

const TABLES: &str = "CREATE TABLE orders (id int PRIMARY KEY, total numeric(9, 2)); CREATE TABLE notes (id serial PRIMARY KEY)";
const BLOCKED: &str = "outfall_table_blocked";
/// Under `BACKWARD`, a new field needs a default.
const REFUSED_MIGRATION: &str =
    "ALTER TABLE orders ADD paid boolean NOT NULL DEFAULT false; ALTER TABLE orders ALTER paid DROP DEFAULT";

/// Returns a connector that has published order 1 and note 1, and whose registry refuses [`REFUSED_MIGRATION`]. It reaches
/// the registry through the proxy, and it also has the usual outbox.
fn with_first_order(keys: &str) -> (Rig, Proxy) {
    let proxy = Proxy::plain(Registry::shared().port);
    let mut rig = Rig::new();
    rig.pg.execute(TABLES);
    rig.file.extra_sections = format!(
        "[[table]]\ntables = 'public[.](orders|notes|new_.*)'\n{AVRO}\n{keys}\n{}",
        registry_at(proxy.port())
    );
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (1, 1); INSERT INTO notes DEFAULT VALUES");
    rig.catch_up();
    set_level(&rig, "BACKWARD");
    (rig, proxy)
}

fn set_level(rig: &Rig, level: &str) {
    Registry::shared().set_level(&rig.topic("public.orders-value"), level);
}

fn wait_until_blocked(bridge: &Bridge, table: &str) {
    wait_for("the table to be blocked", || bridge.metric(BLOCKED, table) == Some(1.0));
}

#[test]
fn a_refused_schema_blocks_only_its_table_until_the_registry_accepts_it() {
    let (mut rig, _proxy) = with_first_order("backfill = false");
    let bridge = rig.start();
    rig.pg.execute(&format!(
        "INSERT INTO orders VALUES (2, 2); {REFUSED_MIGRATION}; INSERT INTO orders VALUES (3, 3, true);
         INSERT INTO notes DEFAULT VALUES; UPDATE orders SET id = 4 WHERE id = 3"
    ));
    rig.insert(1);
    bridge.wait_for_log("public.orders is blocked");
    wait_until_blocked(&bridge, "public.orders");
    rig.wait_for_records(1);
    assert_eq!([outline(&rig, "orders"), outline(&rig, "notes")], [["c1", "c2"], ["c1", "c2"]]);
    let words = ["public.orders", "not BACKWARD with version 1", "the field \"paid\""];
    rig.command("status", &["--listen", &bridge.listen]).says(&words).says(&["--skip-blocked"]);
    rig.command("check", &[]).exits(1).says(&words);
    rig.command("verify", &["--table", "orders"]).says(&["it is blocked"]);
    rig.command("resync", &["--table", "orders", "--yes"]).exits(2).says(&["is blocked"]);

    // The slot stays behind, but that does not hold up a shutdown of Postgres.
    rig.pg.stop();
    rig.pg.start();
    drop(bridge);
    rig.pg.execute("DELETE FROM orders WHERE id = 1; INSERT INTO notes DEFAULT VALUES");
    rig.stops_with("schema-refused", &words);

    let bridge = rig.start();
    bridge.wait_for_log("public.orders is blocked");
    set_level(&rig, "NONE");
    wait_for("the table to catch up", || bridge.metric(BLOCKED, "").is_none());
    assert_eq!(outline(&rig, "orders"), ["c1", "c2", "c3", "d3", "-3", "c4", "d1", "-1"]);
    assert_eq!(outline(&rig, "notes"), ["c1", "c2", "c3"]);
    assert_eq!(rig.records().len(), 1);
    let end = rig.pg.text("SELECT pg_current_wal_lsn()");
    rig.insert(1);
    wait_for("the slot to move on", || rig.slot_column(&format!("confirmed_flush_lsn >= '{end}'")) == "true");
}

#[test]
fn a_new_scale_is_refused_although_the_registry_would_accept_it() {
    let (rig, _proxy) = with_first_order("backfill = true");
    rig.pg.execute("ALTER TABLE orders ALTER total TYPE numeric(11, 4)");
    rig.stops_with("schema-refused", &["\"total\" changes from the scale 2 to the scale 4"]);
    set_level(&rig, "NONE");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "r1"]);
    rig.command("verify", &[]).succeeds();
}

#[test]
fn an_operator_can_undo_the_migration_and_give_up_the_waiting_changes() {
    let (rig, _proxy) = with_first_order("backfill = false");
    let bridge = rig.start();
    rig.command("resync", &["--table", "orders", "--skip-blocked", "--yes"])
        .exits(2)
        .says(&["is not blocked"]);
    rig.pg.execute(&format!(
        "{REFUSED_MIGRATION}; INSERT INTO orders VALUES (2, 2, true); DELETE FROM orders WHERE id = 1"
    ));
    wait_until_blocked(&bridge, "public.orders");
    rig.command("resync", &["--table", "orders", "--skip-blocked", "--yes"])
        .exits(1)
        .says(&["Undo the migration first"]);
    rig.pg.execute("ALTER TABLE orders DROP paid");
    rig.command("resync", &["--table", "orders", "--skip-blocked", "--yes"])
        .succeeds()
        .says(&["deleted 1 key"]);
    assert_eq!(outline(&rig, "orders"), ["c1", "r2", "d1", "-1"]);
    assert_eq!(bridge.metric(BLOCKED, ""), None);
    bridge.terminate();
    rig.catch_up();
    rig.command("verify", &[]).succeeds();
}

#[test]
fn excluding_the_refused_column_lets_the_table_catch_up() {
    let (mut rig, _proxy) = with_first_order("backfill = false");
    rig.pg.execute(&format!("{REFUSED_MIGRATION}; INSERT INTO orders VALUES (2, 2, true)"));
    rig.stops_with("schema-refused", &[]);
    rig.file.extra_sections =
        rig.file.extra_sections.replace("backfill", "except_columns = ['paid']\nbackfill");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "c2"]);
}

#[test]
fn known_schemas_keep_flowing_while_the_registry_is_silent() {
    let (rig, proxy) = with_first_order("backfill = false");
    let bridge = rig.start();
    rig.pg.execute("INSERT INTO orders VALUES (2, 2); INSERT INTO notes DEFAULT VALUES");
    wait_for("both schemas to be known", || bridge.published() == 2);
    proxy.set(NetworkCondition::BlackHole);
    rig.pg.execute(
        "ALTER TABLE orders ADD note text; INSERT INTO orders VALUES (3, 3); INSERT INTO notes DEFAULT VALUES;
         CREATE TABLE new_one (id int PRIMARY KEY); INSERT INTO new_one VALUES (1)",
    );
    wait_for("the note", || outline(&rig, "notes").len() == 3);
    wait_until_blocked(&bridge, "public.orders");
    wait_until_blocked(&bridge, "public.new_one");
    proxy.set(NetworkCondition::Normal);
    proxy.reset();
    wait_for("the tables to catch up", || bridge.metric(BLOCKED, "").is_none());
    assert_eq!(outline(&rig, "orders"), ["c1", "c2", "c3"]);
    wait_for("the new table's snapshot", || outline(&rig, "new_one") == ["r1"]);
}

#[test]
fn each_waiting_change_is_published_once_through_crashes_and_a_second_refusal() {
    let (rig, _proxy) = with_first_order("backfill = false");
    let write_orders = |first: u32| {
        rig.pg.execute(&format!(
            "DO $$ BEGIN FOR n IN 0..39 LOOP
                INSERT INTO orders (id, paid) SELECT {first} + n * 500 + m, true FROM generate_series(0, 499) m;
                INSERT INTO notes DEFAULT VALUES; COMMIT;
             END LOOP; END $$"
        ));
    };
    rig.pg.execute(REFUSED_MIGRATION);
    write_orders(2);
    rig.stops_with("schema-refused", &[]);

    // The first new schema is registered, so that only the second one is refused.
    set_level(&rig, "NONE");
    Bridge::spawn(rig.outfall().args(["contracts", "register", &rig.connector_path()])).finish().succeeds();
    set_level(&rig, "BACKWARD");
    rig.pg.execute("ALTER TABLE orders ALTER total TYPE text");
    write_orders(20_002);
    for step in ["after-batch", "after-events", "after-commit", "after-confirm"] {
        rig.crash_at(step);
    }
    rig.stops_with("schema-refused", &["\"total\""]);
    assert_eq!(changes(&rig, "orders").len(), 20_001);
    set_level(&rig, "NONE");
    for step in ["after-commit", "after-batch"] {
        rig.crash_at(step);
    }
    rig.catch_up();
    let inserts = |last| Vec::from_iter((1..=last).map(|id| format!("c{id}")));
    assert!(outline(&rig, "orders") == inserts(40_001));
    assert_eq!(outline(&rig, "notes"), inserts(81));
}

#[test]
fn a_bad_row_among_the_waiting_changes_stops_the_connector_or_becomes_a_dead_letter() {
    let (mut rig, _proxy) = with_first_order("backfill = false");
    rig.pg.execute(REFUSED_MIGRATION);
    for (id, total) in [(2, "2"), (3, "'NaN'"), (4, "4")] {
        rig.pg.execute(&format!("INSERT INTO orders VALUES ({id}, {total}, true)"));
    }
    rig.insert(1);
    rig.stops_with("schema-refused", &[]);
    set_level(&rig, "NONE");
    rig.stops_with("bad-event", &["(id = \"3\")"]);
    assert_eq!(outline(&rig, "orders"), ["c1", "c2"]);
    rig.file.extra_sections =
        rig.file.extra_sections.replace("backfill", "on_error = 'dead-letter'\nbackfill");
    rig.crash_at("after-dead-letters");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "c2", "c4"]);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.dead_letters"), 1);
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_table_becomes_stale_if_the_slot_has_lost_its_waiting_changes() {
    let (rig, _proxy) = with_first_order("backfill = false");
    rig.pg.execute("ALTER TABLE orders ALTER total SET NOT NULL; INSERT INTO orders VALUES (2, 2)");
    rig.stops_with("schema-refused", &[]);
    let checkpoint = rig.command("status", &["--json"]).json()[0]["checkpoint_lsn"].clone();
    rig.wait_for_free_slot();
    rig.pg.execute(&format!(
        "SELECT pg_replication_slot_advance('{}', '{}')",
        rig.slot(),
        checkpoint.as_str().unwrap()
    ));
    rig.catch_up();
    rig.command("status", &[]).says(&["public.orders is stale", "while it was blocked"]);
}

#[test]
fn a_table_that_replaces_a_blocked_one_waits_behind_it() {
    for is_skipped in [false, true] {
        let (rig, _proxy) = with_first_order("backfill = true\nexcept_columns = ['public.orders.total']");
        let bridge = rig.start();
        rig.pg.execute("ALTER TABLE orders ALTER id TYPE text; INSERT INTO orders VALUES ('2'), ('7')");
        wait_until_blocked(&bridge, "public.orders");
        rig.pg.execute(
            "DROP TABLE orders; CREATE TABLE orders (id int PRIMARY KEY, total numeric(9, 2)); INSERT INTO orders VALUES (2)",
        );
        bridge.wait_for_log("it has taken the name of a blocked table");
        assert_eq!(outline(&rig, "orders"), ["c1"]);
        if is_skipped {
            rig.command("resync", &["--table", "orders", "--skip-blocked", "--yes"]).succeeds();
        } else {
            set_level(&rig, "NONE");
        }
        wait_for("both tables to catch up", || bridge.metric(BLOCKED, "").is_none());
        bridge.terminate();
        rig.catch_up();
        assert_eq!(outline(&rig, "orders").contains(&r#"c"7""#.into()), !is_skipped);
        rig.command("verify", &[]).succeeds();
    }
}

#[test]
fn an_outbox_is_cleaned_up_while_a_table_is_blocked() {
    let (mut rig, _proxy) = with_first_order("backfill = false");
    rig.file.outbox = "cleanup = { keep = '0s' }".into();
    rig.pg.execute(&format!("{REFUSED_MIGRATION}; INSERT INTO orders VALUES (2, 2, true)"));
    rig.insert(3);
    let _bridge = rig.start();
    wait_for("the rows to be deleted", || rig.pg.number("SELECT count(*) FROM outbox") == 0);
    assert_eq!(rig.records().len(), 3);
}

/// This test has registries of its own, because it changes the global level and then loses every schema.
#[test]
fn the_global_level_counts_and_a_registry_that_has_lost_its_ids_stops_the_connector() {
    let first = Registry::start();
    first.set_level("", "BACKWARD");
    let proxy = Proxy::plain(first.port);
    let section = format!("[[table]]\ntables = 'public[.](orders|notes)'\nbackfill = false\n{AVRO}");
    let rig = capturing(TABLES, &format!("{section}\n{}", registry_at(proxy.port())));
    let bridge = rig.start();
    rig.pg.execute("INSERT INTO orders VALUES (1, 1); INSERT INTO notes DEFAULT VALUES");
    wait_for("both rows", || bridge.published() == 2);
    rig.pg.execute("ALTER TABLE orders ALTER total TYPE numeric(11, 4); INSERT INTO orders VALUES (2, 2)");
    bridge.wait_for_log("changes from the scale 2 to the scale 4");

    proxy.retarget(Registry::start().port);
    proxy.reset();
    bridge.wait_for_log("has lost its data or is another registry");
    rig.pg.execute("INSERT INTO notes DEFAULT VALUES");
    bridge.wait_for_state("failed");
    assert_eq!(bridge.published(), 2);
}
