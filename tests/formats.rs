//! Outfall reads the tables that an earlier release has filled, from the sample `formats/tables-v1.sql`.
//!
//! The JSON samples in that folder are checked by the unit tests of the modules that read them.

use serde_json::{Value, json};

use crate::rig::*;

/// Returns a rig that has the name, the outbox and the checkpoint store of the sample's connector.
fn sample_connector() -> Rig {
    let mut rig = Rig::new();
    rig.name = "sample".into();
    rig.file.table = "outfall.outbox".into();
    rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
    rig
}

/// Turns each entry of a JSON array into an array of its values at these JSON pointers.
fn pick(list: Value, pointers: &[&str]) -> Value {
    let row =
        |entry: &Value| Value::from_iter(pointers.iter().map(|pointer| entry.pointer(pointer).cloned()));
    list.as_array().unwrap().iter().map(row).collect()
}

#[test]
fn tables_of_format_one_survive_the_current_sql_and_stay_readable() {
    let rig = sample_connector();
    rig.pg.execute(include_str!("formats/tables-v1.sql"));
    // The sample has neither `message_key` nor `resyncs`, so those are left out.
    let for_each_table = |expression: &str| {
        rig.pg.column(&format!(
            "SELECT {expression} FROM pg_class WHERE relnamespace = 'outfall'::regnamespace AND relkind = 'r' AND relname NOT IN ('message_key', 'resyncs') ORDER BY relname"
        ))
    };
    // The current SQL adds the column `borrowed`, which must be empty.
    let added_column = "  <borrowed>{}</borrowed>\n";
    let rows = || {
        let tables = for_each_table("query_to_xml('TABLE ' || oid::regclass, true, true, '')");
        Vec::from_iter(tables.iter().map(|table| table.replace(added_column, "")))
    };
    let before = rows();
    rig.install_sql();
    assert_eq!(rows(), before);
    let comments = for_each_table("obj_description(oid, 'pg_class')");
    assert!(comments.iter().all(|comment| comment == "Outfall format 1"));

    let json_of =
        |words: &[&str]| Bridge::spawn(rig.outfall().args(words).arg("--json")).finish().succeeds().json();
    let dead_letters = json_of(&["dead-letters", "show", &rig.connector_path(), "--all"]);
    assert_eq!(
        pick(dead_letters, &["/state", "/key", "/row/sequence", "/row/payload"]),
        json!([["bad", "ann", "1", "{\"cents\": 5}"], ["held", "ann", "2", "{\"cents\": 5}"]])
    );
    let parked = json_of(&["inbox", "list", "--service", "sample-bank", "--database", &rig.pg.url()]);
    assert_eq!(pick(parked, &["/key", "/id"]), json!([["cy", "cy-3"]]));

    // The inbox still knows a stored id, and an entity's sequence continues from its stored number.
    let accept = r#"SELECT outfall.accept('{"service": "sample-bank", "sandbox": ""}', 'sample.bank', 0, 9, '{id,cy-1}')"#;
    assert_eq!(rig.pg.text(accept), "f");
    rig.pg.execute("SELECT outfall.emit('account', 'ann', 'Moved', '{}')");
    assert_eq!(rig.pg.number("SELECT max(sequence) FROM outfall.outbox"), 3);

    // The stored checkpoint names the cluster that the sample came from.
    rig.command("status", &[]).exits(1).says(&["7723538887478399762"]);
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let sandboxes = map.sandbox("list --json").succeeds().json();
    assert_eq!(pick(sandboxes, &["/name", "/keys"]), json!([["pr-2", ["k8"]]]));
}

/// Makes the sample's checkpoint valid in this cluster, and creates the slot and the publication that a
/// dump lacks. Only the checkpoint's LSN and the ids of the cluster and its objects change.
fn adopt_sample(rig: &Rig) {
    // Advance this cluster's WAL beyond every LSN in the sample.
    while rig.pg.text("SELECT pg_current_wal_lsn() < '0/2000000'") == "t" {
        rig.pg.execute("SELECT pg_current_xact_id(); SELECT pg_switch_wal()");
    }
    rig.pg.execute("CREATE PUBLICATION outfall_sample FOR TABLE outfall.outbox WITH (publish = 'insert')");
    let lsn = rig.pg.text("SELECT lsn FROM pg_create_logical_replication_slot('outfall_sample', 'pgoutput')");
    let mut checkpoint: Value =
        serde_json::from_str(&rig.pg.text("SELECT value FROM outfall.checkpoints")).unwrap();
    checkpoint["lsn"] = lsn.into();
    checkpoint["source"]["system_id"] =
        rig.pg.text("SELECT system_identifier FROM pg_control_system()").into();
    for (path, sql) in [
        ("/source/database_oid", "SELECT oid FROM pg_database WHERE datname = current_database()"),
        ("/publication/oid", "SELECT oid FROM pg_publication"),
        ("/tables/0/oid", "SELECT prrelid FROM pg_publication_rel"),
        ("/tables/0/membership", "SELECT oid FROM pg_publication_rel"),
    ] {
        *checkpoint.pointer_mut(path).unwrap() = rig.pg.number(sql).into();
    }
    assert_eq!(checkpoint["version"], 1);
    rig.pg.execute(&format!("UPDATE outfall.checkpoints SET value = '{checkpoint}'"));
}

#[test]
fn a_connector_continues_from_what_the_first_release_stored() {
    let mut rig = sample_connector();
    rig.file.outbox =
        "topic = 'events.{aggregatetype}'\non_error = 'dead-letter'\ncleanup = { keep = '100d' }".into();
    // The sample's pinned partition count is 3.
    rig.kafka.create_topic("events.account", 5, &[]);
    rig.pg.execute(include_str!("formats/tables-v1.sql"));
    adopt_sample(&rig);
    rig.install_sql();
    let emit =
        |key: &str| rig.pg.execute(&format!("SELECT outfall.emit('account', '{key}', 'Moved', '{{}}')"));
    // Returns the key and the sequence number of each record, with "again" for a replay.
    let published = || {
        let mut records = rig.kafka.records("events.account");
        records.sort_by_key(|record| record.header("position"));
        let describe = |record: &Record| {
            let key = record.key.clone().unwrap();
            assert_eq!(record.partition, java_partition(&key, 3), "the pinned count holds");
            let replayed = if record.header("replay-id").is_some() { " again" } else { "" };
            format!("{} {}{replayed}", String::from_utf8(key).unwrap(), record.header("sequence").unwrap())
        };
        records.iter().map(describe).collect::<Vec<_>>()
    };
    emit("ann");
    emit("bob");
    rig.catch_up();
    rig.catch_up();
    assert_eq!(published(), ["bob 2", "old 1 again"], "ann is held, and the queued replay goes out");

    // Correcting ann's stored dead letter releases the events that are held behind it.
    let retry = [
        "dead-letters",
        "retry",
        &rig.connector_path(),
        "--id",
        "294b9a7e-ac28-414e-a27a-24dc1ab624c3",
        "--set",
        "metadata={}",
    ];
    Bridge::spawn(rig.outfall().args(retry)).finish().succeeds();
    rig.catch_up();
    assert_eq!(published(), ["bob 2", "old 1 again", "ann 1", "ann 2", "ann 3"]);
    assert_eq!(rig.pg.text("SELECT DISTINCT value::json ->> 'version' FROM outfall.checkpoints"), "3");
}
