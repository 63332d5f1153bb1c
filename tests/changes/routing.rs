//! Routing keys on the changes of ordinary tables.

use super::*;

/// Wraps `sql` in a transaction that has this routing key.
fn tagged(key: &str, sql: &str) -> String {
    format!("BEGIN; SELECT outfall.set_baggage('tenant=acme,routing-key={key}'); {sql}; COMMIT")
}

#[test]
fn a_tagged_change_reaches_only_the_sandbox_and_the_next_untagged_one_only_the_baseline() {
    let mut rig = capturing("CREATE TABLE orders (id int PRIMARY KEY, n int, metadata jsonb)", "");
    rig.file.extra_sections = format!("[[table]]\ntable = 'orders'\ntopic = '{}'", rig.topic("account"));
    rig.install_sql();
    let without_metadata = rig.file.extra_sections.clone();
    rig.file.extra_sections += "\nmetadata = 'metadata'";
    rig.command("check", &[])
        .succeeds()
        .says(&["no trigger refreshes it", "outfall.track_context('public.orders', 'metadata')"]);
    rig.file.extra_sections = without_metadata;
    rig.pg.execute("SELECT outfall.track_context('orders')");
    rig.command("check", &[]).succeeds().never_says("track_context");
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let _bridge = rig.start();
    let id = map.create("pr-1", "k7");
    let baseline = map.consume(Kit::Rust, "", &[]);
    let sandbox = map.consume(Kit::Python, &id, &[]);
    let statements = [
        "INSERT INTO orders VALUES (1, 0)".into(),
        tagged("k7", "UPDATE orders SET n = 1"),
        "UPDATE orders SET n = 2, metadata = metadata".into(),
        tagged("k7", "DELETE FROM orders"),
        tagged("k7", "INSERT INTO orders VALUES (2, 0)"),
        "DELETE FROM orders".into(),
    ];
    for sql in &statements {
        rig.pg.execute(sql);
    }
    sandbox.wait_for_keys(&["k7"; 4]);
    baseline.wait_for_keys(&["-"; 4]);
    let records = rig.records();
    // Returns one letter for the operation of each record that a consumer handled, with `-` for a tombstone.
    let handled = |driver: &Driver| {
        let op = |offset| {
            let record = records.iter().find(|record| record.offset == offset).unwrap();
            json(&record.value)["op"].as_str().unwrap_or("-").to_owned()
        };
        String::from_iter(Driver::read(&driver.output).into_iter().map(|(_, offset, _)| op(offset)))
    };
    assert_eq!([handled(&sandbox), handled(&baseline)], ["ud-c", "cud-"]);
}

#[test]
fn without_a_column_the_context_tags_its_own_transaction_and_follows_savepoints() {
    let rig = capturing(
        &format!("{ORDERS}; CREATE TABLE notes (id int PRIMARY KEY, context text)"),
        "[[table]]\ntable = 'orders'\n[[table]]\ntable = 'notes'\nmetadata = 'context'",
    );
    rig.install_sql();
    rig.pg.execute("SELECT outfall.track_context('notes', 'context')");
    // Setting the baggage alone writes nothing, so the transaction gets no id.
    let has_no_id =
        rig.pg.text("BEGIN; SELECT outfall.set_baggage('a=b'); SELECT txid_current_if_assigned() IS NULL");
    assert_eq!(has_no_id, "t");
    rig.catch_up();

    // A routing key reaches neither a concurrent transaction (row 2) nor the session's next one (row 3).
    let mut client = rig.pg.client();
    let insert = |id| format!("INSERT INTO orders VALUES ({id})");
    client
        .batch_execute(&format!("BEGIN; SELECT outfall.set_baggage('routing-key=open'); {}", insert(1)))
        .unwrap();
    rig.pg.execute(&insert(2));
    client
        .batch_execute(&format!(
            "COMMIT; {}; BEGIN READ ONLY; SELECT outfall.set_baggage('a=b'); COMMIT",
            insert(3)
        ))
        .unwrap();

    // Baggage that is set in a savepoint is undone by a rollback, and kept by a release.
    let in_savepoint =
        |key: &str, end: &str| format!("SAVEPOINT s; SELECT outfall.set_baggage('{key}'); {end} s");
    let steps = [
        insert(4),
        in_savepoint("routing-key=undone", "ROLLBACK TO"),
        insert(5),
        in_savepoint("routing-key=kept", "RELEASE"),
        insert(6),
        in_savepoint("", "RELEASE"),
        insert(7),
    ];
    rig.pg.execute(&tagged("k%C3%A9", &steps.join(";")));
    rig.pg.execute(&tagged("k8", "UPDATE orders SET id = 9 WHERE id = 2; INSERT INTO notes VALUES (1)"));
    rig.pg.execute("UPDATE notes SET id = 1");
    rig.crash_at("after-events");
    rig.catch_up();
    let keys = |table| {
        Vec::from_iter(
            changes(&rig, table).iter().map(|record| record.header("routing-key").unwrap_or_default()),
        )
    };
    assert_eq!(keys("orders"), ["", "open", "", "ké", "ké", "kept", "", "k8", "k8", "k8"]);
    assert_eq!(changes(&rig, "orders")[7].header("baggage").unwrap(), "routing-key=k8,tenant=acme");
    assert_eq!(keys("notes"), ["k8", ""]);
    let error = rig.pg.client().batch_execute("SELECT outfall.track_context('orders')").unwrap_err();
    assert!(error.as_db_error().unwrap().message().contains("orders has no column metadata"));
}

#[test]
fn an_applications_own_metadata_column_is_ordinary_data() {
    let rig = capturing("CREATE TABLE docs (id int PRIMARY KEY, metadata text)", "[[table]]\ntable = 'docs'");
    rig.catch_up();
    rig.pg.execute(r#"INSERT INTO docs VALUES (1, '{"author": "ann"}'), (2, 'draft'), (3, '[]')"#);
    rig.catch_up();
    assert_folds_to_table(&rig, "docs");
    for record in changes(&rig, "docs") {
        assert_eq!([record.header("author"), record.header("routing-key")], [None, None]);
    }
}
