//! Chains of transforms in a connector file, through migrations, bad rows and repairs.

use super::*;

fn flat_orders(steps: &str, more_keys: &str) -> Rig {
    capturing(
        ORDERS,
        &format!("[[table]]\ntable = 'orders'\nformat = 'flat'\n{more_keys}\ntransforms = [{steps}]"),
    )
}

fn values(rig: &Rig) -> Vec<String> {
    changes(rig, "orders").iter().map(|record| json(&record.value).to_string()).collect()
}

#[test]
fn snapshots_changes_and_resyncs_pass_through_the_chain_and_a_new_column_joins_it() {
    let steps = "{ type = 'Cast', spec = 'id:string' }, { type = 'ReplaceField', exclude = ['note'] }, \
        { type = 'ExtractField$Key', field = 'id' }, { type = 'Filter', if_tombstone = true }";
    let rig = flat_orders(steps, "backfill = true");
    rig.pg.execute(&format!("INSERT INTO orders VALUES (1, 'old', '{MARKER}')"));
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (2, 'new'); DELETE FROM orders WHERE id = 2");
    rig.pg.execute("ALTER TABLE orders ADD count int; UPDATE orders SET count = 1");
    rig.crash_at("after-events");
    rig.command("resync", &["--table", "orders", "--yes"]).succeeds();
    rig.catch_up();
    let counted = r#"{"id":"1","state":"old","count":1}"#;
    let expected = [r#"{"id":"1","state":"old"}"#, r#"{"id":"2","state":"new"}"#, counted, counted];
    let parsed = expected.map(|text| serde_json::from_str::<Value>(text).unwrap().to_string());
    assert_eq!(values(&rig), parsed);
    assert_eq!(json(&changes(&rig, "orders")[0].key), 1);
    assert_nothing_leaked(&rig, &["orders"]);
}

#[test]
fn a_masked_field_that_is_renamed_is_not_published_until_the_step_follows() {
    let mut rig = flat_orders("{ type = 'MaskField', fields = 'note', replacement = '***' }", "");
    rig.catch_up();
    rig.pg.execute(&format!(
        "ALTER TABLE orders RENAME note TO card; INSERT INTO orders VALUES (1, 'a', '{MARKER}')"
    ));
    rig.try_catch_up().exits(1).says(&["MaskField", "\"note\"", "list both of its names"]).never_says(MARKER);
    rig.file.extra_sections =
        rig.file.extra_sections.replace("'note'", "['note', 'card'], missing_fields = 'ignore'");
    rig.catch_up();
    assert_eq!(json(&changes(&rig, "orders")[0].value)["card"], "***");
    assert_nothing_leaked(&rig, &["orders"]);
}

/// A section in which `step` applies only to the topic of `orders`.
fn only_for_orders(step: &str) -> String {
    format!(
        "[[table]]\ntables = 'public.(orders|sales)'\nbackfill = true\nformat = 'flat'\nremoved_partitions = 'keep'\n\
         transforms = [{{ {step}, if_topic = '.*orders' }}]"
    )
}

const MASK_NOTE: &str = "type = 'MaskField', fields = 'note', replacement = '***', missing_fields = 'ignore'";

#[test]
fn a_migration_that_would_turn_off_a_mask_stops_the_connector_until_the_condition_follows() {
    let partitioned =
        "CREATE TABLE orders (id int PRIMARY KEY, state text, note text) PARTITION BY LIST (id);
        CREATE TABLE sales PARTITION OF orders DEFAULT";
    let rename = (ORDERS, "ALTER TABLE orders RENAME TO sales");
    let detach = (partitioned, "ALTER TABLE orders DETACH PARTITION sales");
    for ((tables, migration), is_running) in
        [(rename, true), (rename, false), (detach, true), (detach, false)]
    {
        let mut rig = capturing(tables, &only_for_orders(MASK_NOTE));
        rig.pg.execute(&format!("INSERT INTO orders VALUES (1, 'old', '{MARKER}')"));
        rig.catch_up();
        let worker = is_running.then(|| rig.start());
        rig.pg.execute(migration);
        rig.pg.execute(&format!("INSERT INTO sales VALUES (2, 'new', '{MARKER}')"));
        // A snapshot of the table fails with a warning, and a change of it stops the connector.
        let worker = worker.unwrap_or_else(|| rig.spawn());
        worker.wait_for_log("MaskField keeps data");
        wait_for("a change to stop the connector", || {
            rig.pg.execute("UPDATE sales SET state = 'changed' WHERE id = 1");
            worker.is_in_state("failed")
        });
        drop(worker);
        rig.wait_for_free_slot();
        rig.stops_with("table", &["MaskField keeps data of public.orders out", "hold for both topics"]);

        rig.file.extra_sections = rig.file.extra_sections.replace("'.*orders'", "'.*(orders|sales)'");
        rig.catch_up();
        let rows = Vec::from_iter(changes(&rig, "sales").iter().map(|record| json(&record.value)));
        assert!(rows.iter().any(|row| row["id"] == 2 && row["note"] == "***"), "{migration}: {rows:?}");
        assert_nothing_leaked(&rig, &["orders", "sales"]);
    }
}

#[test]
fn a_rename_that_would_turn_off_a_filter_stops_the_connector_until_the_table_has_its_own_section() {
    let mut rig = capturing(ORDERS, &only_for_orders("type = 'Filter'"));
    rig.catch_up();
    rig.pg.execute("ALTER TABLE orders RENAME TO sales; INSERT INTO sales VALUES (1, 'new')");
    rig.stops_with("table", &["Filter keeps data", "a section without that step"]);
    assert_eq!(rig.kafka.visible_records(&rig.topic("public.sales")).len(), 0);
    rig.file.extra_sections += "\n[[table]]\ntable = 'sales'\nformat = 'flat'\nbackfill = true";
    rig.catch_up();
    assert_eq!(json(&changes(&rig, "sales")[0].value)["state"], "new");
}

#[test]
fn an_event_that_a_step_cannot_convert_is_a_bad_event_and_its_value_stays_out_of_the_log() {
    let mut rig = Rig::new();
    rig.file.outbox = "transforms = [{ type = 'Cast$Key', spec = 'int32' }]".into();
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (aggregateid) VALUES ('007')");
    rig.pg.execute("INSERT INTO outbox (aggregateid) VALUES ('seven')");
    rig.stops_with("bad-event", &["Cast", "is not a number"]);
    assert_eq!(Vec::from_iter(rig.records().iter().map(|record| json(&record.key))), [7]);
}

#[test]
fn a_hidden_key_column_shows_in_no_header() {
    for steps in [
        "{ type = 'MaskField$Key', fields = 'email' }, { type = 'MaskField', fields = 'email' }",
        "{ type = 'ValueToKey', fields = 'number' }, { type = 'ReplaceField', exclude = 'email' }",
    ] {
        let rig = capturing(
            "CREATE TABLE users (email text PRIMARY KEY, number int)",
            &format!("[[table]]\ntable = 'users'\nformat = 'flat'\ndeletes = 'mark'\ntransforms = [{steps}]"),
        );
        rig.catch_up();
        rig.pg.execute(&format!(
            "INSERT INTO users VALUES ('{MARKER}', 1); UPDATE users SET email = email || 'x'"
        ));
        rig.catch_up();
        assert_eq!(changes(&rig, "users").len(), 3);
        assert_nothing_leaked(&rig, &["users"]);
    }
}

#[test]
fn a_dead_letter_holds_the_key_that_a_later_step_would_give_it() {
    let mut rig = Rig::new();
    rig.file.outbox = "expand = true\non_error = 'dead-letter'\n\
        transforms = [{ type = 'MaskField', fields = 'card' }, { type = 'ValueToKey', fields = 'user' }]"
        .into();
    rig.catch_up();
    rig.pg.execute(
        r#"INSERT INTO outbox (payload) VALUES ('{"user": "a"}'), ('{"user": "a", "card": "1"}'), ('{"user": "b", "card": "1"}')"#,
    );
    rig.catch_up();
    assert_eq!(Vec::from_iter(rig.records().iter().map(|record| record.header("id").unwrap())), ["3"]);
}

#[test]
fn a_step_that_cannot_work_is_refused_with_its_line() {
    for (step, words) in [
        ("{ type = 'Casts', spec = 'a:string' }", "Did you mean Cast?"),
        ("{ type = 'Cast', specs = 'a:string' }", "Did you mean `spec`?"),
        ("{ type = 'Cast', spec = 'a:text' }", "float64"),
        ("{ type = 'DropHeaders', headers = 'position' }", "Outfall relies on"),
        ("{ type = 'RegexRouter', regex = 'a', replacement = 'b', if_tombstone = true }", "lose their order"),
        ("{ type = 'Filter', if_header = 'a', unless_topic = 'b' }", "second condition"),
    ] {
        let rig = &flat_orders(step, "");
        rig.try_catch_up().exits(2).says(&[words, ".toml, line "]);
    }
}
