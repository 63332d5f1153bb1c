//! A change is published as it was written, even if its table was altered or dropped before the connector read it.

use super::*;

const WITH_SCHEMAS: &str =
    "[[table]]\ntables = 'public[.]t.*'\npayload_format = 'json-with-schema'\non_migration = 'ignore'";

/// Returns each record's new row, with the schema of that row's last column.
fn rows_and_last_schemas(rig: &Rig, table: &str) -> Vec<(String, Value)> {
    let split = |record: &Record| {
        let value = json(&record.value);
        let schema = value["schema"]["fields"][1]["fields"].as_array().unwrap().last().unwrap().clone();
        (value["payload"]["after"].to_string(), schema)
    };
    changes(rig, table).iter().map(split).collect()
}

#[test]
fn the_changes_of_a_dropped_table_keep_their_key() {
    let sql =
        "CREATE TABLE t_order (a int, b int, PRIMARY KEY (b, a)); CREATE TABLE t_stays (id int PRIMARY KEY);
        CREATE TABLE t_full (id int PRIMARY KEY, n int); ALTER TABLE t_full REPLICA IDENTITY FULL";
    let rig = capturing(sql, WITH_SCHEMAS);
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO t_order VALUES (1, 2); INSERT INTO t_full VALUES (3, 4); DROP TABLE t_order, t_full",
    );
    rig.catch_up();
    assert_eq!(changes(&rig, "t_order")[0].key.as_deref(), Some(&br#"{"b":2,"a":1}"#[..]));
    assert_eq!(changes(&rig, "t_full")[0].key.as_deref(), Some(&br#"{"id":3}"#[..]));
}

#[test]
fn values_keep_the_form_and_the_schema_that_they_were_written_with() {
    let sql = "CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN cents AS numeric(9, 2);
        CREATE TABLE t_enum (id int PRIMARY KEY, v mood[]); CREATE TABLE t_hstore (id int PRIMARY KEY, v hstore);
        CREATE TABLE t_domain (id int PRIMARY KEY, v cents); CREATE TABLE t_null (id int PRIMARY KEY, v int)";
    let rig = capturing(sql, WITH_SCHEMAS);
    let insert = |id: u8| {
        rig.pg.execute(&format!(
            "INSERT INTO t_enum VALUES ({id}, '{{ok}}'); INSERT INTO t_hstore VALUES ({id}, 'a=>1');
            INSERT INTO t_domain VALUES ({id}, 1.5); INSERT INTO t_null VALUES ({id}, NULL)"
        ));
    };
    rig.catch_up();
    insert(1);
    rig.catch_up();
    insert(2);
    rig.pg.execute(
        "CREATE TYPE temper AS ENUM ('ok'); ALTER TABLE t_enum ALTER v TYPE temper[] USING v::text::temper[];
        DROP TYPE mood; ALTER TYPE temper RENAME TO mood; ALTER TABLE t_hstore RENAME v TO w;
        ALTER TABLE t_domain RENAME v TO w; UPDATE t_null SET v = 0; ALTER TABLE t_null ALTER v SET NOT NULL",
    );
    rig.catch_up();
    for table in ["t_enum", "t_hstore", "t_domain", "t_null"] {
        let records = rows_and_last_schemas(&rig, table);
        let (row, schema) = &records[0];
        assert_eq!(records[1], (row.replace("\"id\":1", "\"id\":2"), schema.clone()), "{table}");
    }
    rig.pg.execute("INSERT INTO t_null VALUES (3, 3)");
    rig.catch_up();
    assert_eq!(rows_and_last_schemas(&rig, "t_null").pop().unwrap().1["optional"], false);
}

#[test]
fn a_new_enum_label_is_in_the_schema_of_the_first_record_that_has_it() {
    let rig = capturing(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY, v mood)",
        WITH_SCHEMAS,
    );
    let bridge = rig.start();
    rig.pg.execute("INSERT INTO t VALUES (1, 'ok')");
    wait_for("the first row", || bridge.published() == 1);
    rig.pg.execute("ALTER TYPE mood ADD VALUE 'glad'");
    rig.pg.execute("INSERT INTO t VALUES (2, 'glad')");
    wait_for("the second row", || bridge.published() == 2);
    assert_eq!(rows_and_last_schemas(&rig, "t")[1].1["parameters"]["allowed"], "ok,glad");
}

#[test]
fn an_enum_label_that_is_renamed_before_any_reading_has_seen_it_starts_a_resync() {
    let sql = "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY)";
    let rig = capturing(sql, "[[table]]\ntable = 't'\nformat = 'flat'");
    let last_row = || json(&changes(&rig, "t").last().unwrap().value);
    let rename =
        |old: &str, new: &str| rig.pg.execute(&format!("ALTER TYPE mood RENAME VALUE '{old}' TO '{new}'"));
    rig.catch_up();
    rig.pg.execute("ALTER TABLE t ADD v mood; INSERT INTO t VALUES (1, 'ok')");
    rename("ok", "fine");
    rig.catch_up().says(&["an enum label that was renamed"]);
    assert_eq!(last_row()["v"], "fine");

    rig.pg.execute("ALTER TYPE mood ADD VALUE 'sad' BEFORE 'fine'");
    rig.pg.execute("UPDATE t SET v = 'sad'");
    rig.catch_up().never_says("resync");

    // Here the row is published before the rename, and the connector stops before it reads the catalog again.
    let bridge = rig.start();
    rig.pg.execute("UPDATE t SET v = 'fine'");
    wait_for("the first update", || bridge.published() == 1);
    rig.pg.execute("ALTER TYPE mood ADD VALUE 'glad'");
    rig.pg.execute("UPDATE t SET v = 'glad'");
    wait_for("the second update", || bridge.published() == 2);
    drop(bridge);
    rename("glad", "happy");
    rig.catch_up();
    assert_eq!(last_row()["v"], "happy");
}

#[test]
fn a_removed_partition_needs_a_choice_and_other_maintenance_does_not() {
    let sql = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF t FOR VALUES IN (1);
        CREATE TABLE p2 PARTITION OF t FOR VALUES IN (2)";
    let undecided = "[[table]]\ntable = 't'";
    let keeping = format!("{undecided}\nremoved_partitions = 'keep'");
    let mut rig = capturing(sql, undecided);
    rig.stops_with("table", &["public.t is partitioned", "removed_partitions"]);
    rig.file.extra_sections = keeping.clone();
    rig.catch_up();

    // From here on the file lacks the key, like that of a connector from before the key existed.
    rig.file.extra_sections = undecided.into();
    for harmless in [
        "INSERT INTO t VALUES (1), (2)",
        "VACUUM FULL t",
        "TRUNCATE t",
        "CREATE TABLE p3 PARTITION OF t FOR VALUES IN (3); INSERT INTO t VALUES (3)",
    ] {
        rig.pg.execute(harmless);
        rig.catch_up();
    }
    assert_eq!(outline(&rig, "t"), ["c1", "c2", "t", "c3"]);
    for removal in [
        "TRUNCATE p3",
        "TRUNCATE p1, p2, p3",
        "BEGIN; TRUNCATE t; INSERT INTO t VALUES (1); COMMIT; TRUNCATE p1, p2, p3",
        "ALTER TABLE t DETACH PARTITION p1",
        "DROP TABLE p2",
        "CREATE TABLE p4 PARTITION OF t FOR VALUES IN (4); INSERT INTO t VALUES (4); DROP TABLE p4",
    ] {
        rig.pg.execute(removal);
        rig.file.extra_sections = undecided.into();
        rig.stops_with(
            "table",
            &["has had a partition truncated, detached or dropped", "removed_partitions"],
        );
        rig.file.extra_sections = keeping.clone();
        rig.catch_up();
    }
}
