//! Tables that an earlier release has filled. The samples of JSON are read by the tests of their modules.

use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn the_tables_of_format_one_take_todays_sql_and_read_whole() {
    let mut rig = Rig::new();
    (rig.name, rig.file.table, rig.file.kafka) =
        ("sample".into(), "outfall.outbox".into(), IN_POSTGRES.into());
    rig.pg.execute(include_str!("formats/tables-v1.sql"));
    let of_tables = |figure: &str| {
        rig.pg.column(&format!(
            "SELECT {figure} FROM pg_class WHERE relnamespace = 'outfall'::regnamespace AND relkind = 'r' ORDER BY relname"
        ))
    };
    let rows = || of_tables("query_to_xml('TABLE ' || oid::regclass, true, true, '')");
    let before = rows();
    rig.install_sql();
    assert_eq!(rows(), before);
    assert!(
        of_tables("obj_description(oid, 'pg_class')").iter().all(|comment| comment == "Outfall format 1")
    );

    let json_of =
        |words: &[&str]| Bridge::spawn(rig.outfall().args(words).arg("--json")).finish().succeeds().json();
    let pick = |list: Value, paths: &[&str]| {
        let row = |entry: &Value| Value::from_iter(paths.iter().map(|path| entry.pointer(path).cloned()));
        Value::from_iter(list.as_array().unwrap().iter().map(row))
    };
    assert_eq!(
        pick(
            json_of(&["dead-letters", "show", &rig.path(), "--all"]),
            &["/state", "/key", "/row/sequence", "/row/payload"]
        ),
        json!([["bad", "ann", "1", "{\"cents\": 5}"], ["held", "ann", "2", "{\"cents\": 5}"]])
    );
    assert_eq!(
        pick(
            json_of(&["inbox", "list", "--service", "sample-bank", "--database", &rig.pg.url()]),
            &["/key", "/id"]
        ),
        json!([["cy", "cy-3"]])
    );
    let accept = r#"SELECT outfall.accept('{"service": "sample-bank", "sandbox": ""}', 'sample.bank', 0, 9, '{id,cy-1}')"#;
    assert_eq!(rig.pg.text(accept), "f");
    rig.pg.execute("SELECT outfall.emit('account', 'ann', 'Moved', '{}')");
    assert_eq!(rig.pg.number("SELECT max(sequence) FROM outfall.outbox"), 3);
    rig.command("status", &[]).exits(1).says(&["7723538887478399762"]);
    let map = RouteMap::start(&rig, 1, 1, &[]);
    assert_eq!(
        pick(map.sandbox("list --json").succeeds().json(), &["/name", "/keys"]),
        json!([["pr-2", ["k8"]]])
    );
}
