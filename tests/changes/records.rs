//! The records that inserts, updates, deletes and truncates of ordinary tables produce.

use serde_json::json as value;

use super::*;

#[test]
fn every_kind_of_change_makes_its_records_once_through_a_crash_at_each_step() {
    let rig = capturing(
        &format!("{ORDERS}; INSERT INTO orders VALUES (1, 'old', E'a\\tb\\\\N\\n')"),
        "[[table]]\ntable = 'orders'\nbackfill = true",
    );
    rig.catch_up();
    let statements = [
        "INSERT INTO orders VALUES (2, 'new', repeat('x', 5000))",
        "UPDATE orders SET state = 'paid' WHERE id = 2",
        "UPDATE orders SET id = 3 WHERE id = 2; DELETE FROM orders WHERE id = 1",
        "BEGIN; DELETE FROM orders; ROLLBACK; TRUNCATE orders",
    ];
    for (sql, step) in statements.iter().zip(["after-batch", "after-events", "after-commit", "after-batch"]) {
        rig.pg.execute(sql);
        rig.crash_at(step);
        rig.catch_up();
    }
    assert_eq!(outline(&rig, "orders"), ["r1", "c2", "u2", "d2", "-2", "c3", "d1", "-1", "r3", "t"]);
    let records = changes(&rig, "orders");
    let before_and_after =
        |index: usize| ["before", "after"].map(|name| json(&records[index].value)[name].clone());
    assert_eq!(before_and_after(0), [Value::Null, value!({ "id": 1, "state": "old", "note": "a\tb\\N\n" })]);
    assert_eq!(before_and_after(2), [Value::Null, value!({ "id": 2, "state": "paid", "note": UNAVAILABLE })]);
    assert_eq!(before_and_after(6), [value!({ "id": 1, "state": null, "note": null }), Value::Null]);
    // A change of the key is published as a delete and a create, and each names the other's key.
    assert_eq!(
        records[3].header("__debezium.newkey").unwrap() + &records[5].header("__debezium.oldkey").unwrap(),
        r#"{"id":3}{"id":2}"#
    );
    // The last record is the truncate, which has no key.
    for record in &records[..9] {
        assert_eq!(record.partition, java_partition(record.key.as_ref().unwrap(), 3));
    }
    rig.command("verify", &[]).succeeds().says(&["public.orders: passed"]);
}

#[test]
fn flat_rows_take_toasted_values_from_the_old_row_and_an_excluded_column_never_reaches_kafka() {
    let sql = format!("{ORDERS}; ALTER TABLE orders ADD card text DEFAULT 'secret4111', REPLICA IDENTITY FULL; INSERT INTO orders VALUES (1, 'old', repeat('x', 5000));
        CREATE TABLE visits (card text PRIMARY KEY, at int); INSERT INTO visits VALUES ('secret4111', 5)");
    let sections = "[[table]]\ntable = 'orders'\nbackfill = true\nformat = 'flat'\nkey_format = 'raw'\nexcept_columns = ['CARD']\nadd_fields = { op = 'op' }
        [[table]]\ntable = 'visits'\nbackfill = true\ncolumns = ['at']\noperations = 'insert'";
    let mut rig = capturing(&sql, sections);
    rig.stops_with("table", &["\"card\" of public.visits is left out, and is part of the records' key"]);
    rig.file.extra_sections = sections.replace("CARD", "cards") + "\nkey = 'at'";
    rig.stops_with("table", &["no column \"cards\"", "Did you mean \"card\"?"]);
    rig.file.extra_sections = format!("{sections}\nkey = 'at'");
    rig.catch_up();
    rig.pg
        .execute("UPDATE orders SET state = 'paid'; DELETE FROM orders; DELETE FROM visits; TRUNCATE orders");
    rig.catch_up();
    let row = |state, op| value!({ "id": 1, "state": state, "note": "x".repeat(5000), "op": op });
    let records = changes(&rig, "orders");
    assert_eq!(
        Vec::from_iter(records.iter().map(|record| json(&record.value))),
        [row("old", "r"), row("paid", "u"), Value::Null]
    );
    assert_eq!(records[2].key.as_deref(), Some(&b"1"[..]));
    assert_eq!(records[2].value, None);
    assert_eq!(outline(&rig, "visits"), ["r5"]);
    // The checkpoints are searched too, because a checkpoint stores the key that a snapshot has reached.
    for record in [records, changes(&rig, "visits"), rig.kafka.records(&rig.checkpoint_topic())].concat() {
        for bytes in [record.key, record.value].into_iter().flatten() {
            assert!(!bytes.windows(10).any(|part| part == b"secret4111"));
        }
    }
}

#[test]
fn a_change_keeps_the_columns_and_the_key_that_its_table_had() {
    let sql = r#"CREATE TABLE "Odd one" (a int, b int, c text, PRIMARY KEY (b, a)); CREATE TABLE whole (id int PRIMARY KEY, n int);
        ALTER TABLE whole REPLICA IDENTITY FULL; CREATE TABLE parts (id int, day int, PRIMARY KEY (id, day)) PARTITION BY LIST (day);
        CREATE TABLE parts_1 PARTITION OF parts FOR VALUES IN (1); CREATE TABLE parts_2 PARTITION OF parts FOR VALUES IN (2); INSERT INTO parts VALUES (7, 1)"#;
    let rig = capturing(
        sql,
        "[[table]]\ntables = 'public[.](odd one|whole|parts.*)'\nbackfill = true\nremoved_partitions = 'keep'\non_migration = 'ignore'",
    );
    rig.catch_up();
    rig.pg.execute(
        r#"INSERT INTO "Odd one" VALUES (1, 2, 'x'); INSERT INTO whole VALUES (1, 1); UPDATE parts SET day = 2;
        ALTER TABLE "Odd one" DROP c, ADD d bigint; ALTER TABLE whole RENAME id TO number; UPDATE "Odd one" SET d = 4; DELETE FROM whole"#,
    );
    rig.catch_up();
    let keys_and_rows = |table| {
        Vec::from_iter(changes(&rig, table).iter().map(|record| {
            let key = str::from_utf8(record.key.as_ref().unwrap()).unwrap();
            format!("{key} {}", json(&record.value)["after"])
        }))
    };
    assert_eq!(
        keys_and_rows("Odd_one"),
        [r#"{"b":2,"a":1} {"a":1,"b":2,"c":"x"}"#, r#"{"b":2,"a":1} {"a":1,"b":2,"d":4}"#]
    );
    assert_eq!(
        keys_and_rows("whole"),
        [r#"{"id":1} {"id":1,"n":1}"#, r#"{"number":1} null"#, r#"{"number":1} null"#]
    );
    assert_folds_to_table(&rig, "parts");
}

#[test]
fn a_change_that_cannot_be_published_stops_the_connector_and_is_not_lost() {
    let mut rig = capturing(ORDERS, "[[table]]\ntable = 'orders'\nmetadata = 'state'");
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (1, NULL, '')");
    rig.pg.execute("INSERT INTO orders VALUES (2, '[4111]', repeat('x', 2000000))");
    rig.stops_with(
        "bad-event",
        &["in the row with the key (id = \"2\")", "holds a JSON array", "`metadata = false`"],
    )
    .never_says("4111]");
    rig.file.extra_sections = "[[table]]\ntable = 'orders'".into();
    rig.file.kafka = "properties = { 'message.max.bytes' = 100000 }".into();
    rig.stops_with("bad-event", &["a change of public.orders", "message.max.bytes"])
        .never_says("--dead-letter");
    assert_eq!(outline(&rig, "orders"), ["c1"]);
    rig.file.extra_sections += "\nexcept_columns = 'note'";
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "c2"]);
}

#[test]
fn a_rename_lets_no_excluded_column_through() {
    let sql = format!("{ORDERS}; CREATE TABLE cards (id int PRIMARY KEY, number text)");
    let mut rig = capturing(&sql, "[[table]]\ntable = 'cards'\nexcept_columns = ['cards.number']");
    rig.stops_with("table", &["no column \"cards.number\"", "Did you mean \"number\"?"]);
    let sections = "[[table]]\ntable = 'cards'\nexcept_columns = ['number']\n[[table]]\ntables = 'public.orders'\nexcept_columns = ['public[.]orders[.]note', '.*_secret']";
    rig.file.extra_sections = sections.into();
    rig.command("check", &[])
        .succeeds()
        .says(&["the exclusion \".*_secret\" matches no column"])
        .never_says("note\" matches");
    let bridge = rig.start();
    rig.pg.execute("ALTER TABLE cards RENAME number TO pan; INSERT INTO cards VALUES (1, 'secret4111')");
    bridge.wait_for_log("the column \"pan\" of public.cards is protected");
    wait_for("the row", || bridge.published() == 1);
    drop(bridge);
    rig.file.extra_sections = sections.replace("number", "pan");
    rig.pg.execute("INSERT INTO cards VALUES (2, 'secret4111')");
    rig.catch_up();
    let rows = changes(&rig, "cards").into_iter().map(|record| json(&record.value)["after"].clone());
    assert_eq!(Vec::from_iter(rows), [value!({ "id": 1 }), value!({ "id": 2 })]);
}
