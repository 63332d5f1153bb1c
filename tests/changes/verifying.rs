//! `outfall verify` names each key in which a table and its topic differ, and raises no false alarm.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json as value;

use super::*;

/// Runs `sql` without publishing its changes.
fn unpublished(rig: &Rig, sql: &str) {
    let publication =
        rig.pg.text("SELECT quote_ident(pubname) FROM pg_publication_tables WHERE tablename = 'orders'");
    rig.pg.execute(&format!("ALTER PUBLICATION {publication} SET (publish = '')"));
    rig.pg.execute(sql);
    rig.pg.execute(&format!(
        "ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate')"
    ));
}

#[test]
fn planted_missing_stale_and_extra_keys_are_found_in_each_format() {
    let schemas = "key_format = 'json-with-schema'\npayload_format = 'json-with-schema'";
    for format in ["", "format = 'flat'\ndeletes = 'mark'", schemas] {
        let sql = format!(
            "{ORDERS}; ALTER TABLE orders ADD ssn text; INSERT INTO orders SELECT generate_series(1, 50), 'old'"
        );
        let section =
            format!("[[table]]\ntable = 'orders'\nbackfill = true\nexcept_columns = ['ssn']\n{format}");
        let rig = capturing(&sql, &section);
        rig.catch_up();
        rig.pg.execute(
            "UPDATE orders SET note = repeat('n', 9000) WHERE id = 1; UPDATE orders SET state = 'paid' WHERE id = 1;
             DELETE FROM orders WHERE id = 2; UPDATE orders SET id = 60 WHERE id = 3",
        );
        // The changes wait in the slot, and no connector is running.
        rig.command("verify", &[]).succeeds().says(&[
            "public.orders: passed",
            "on its way: 4",
            "verified: 47",
        ]);
        rig.catch_up();
        rig.command("verify", &["--table", "orders"]).succeeds().says(&["verified: 49"]);

        unpublished(
            &rig,
            "INSERT INTO orders VALUES (70, 'secret'); UPDATE orders SET state = 'secret' WHERE id = 10;
             UPDATE orders SET ssn = 'secret' WHERE id = 11; DELETE FROM orders WHERE id = 20",
        );
        let report = rig.command("verify", &["--json"]).exits(1).never_says("secret").json();
        let keys =
            value!({ "missing": [r#"{"id":70}"#], "stale": [r#"{"id":10}"#], "extra": [r#"{"id":20}"#] });
        assert_eq!(report["tables"][0]["keys"], keys, "{format}");
        assert_eq!(report["tables"][0]["stale_columns"], value!(["state"]));
        rig.command("verify", &[]).exits(1).says(&["outfall resync ", "--table public.orders"]);
        rig.command("verify", &["--where", "id BETWEEN 30 AND 39"]).succeeds().says(&["verified: 10"]);
    }
}

/// The table is read by several statements, and its first rows change all the time.
#[test]
fn a_busy_table_beside_a_running_connector_has_no_findings() {
    let sql = format!("{ORDERS}; INSERT INTO orders SELECT generate_series(1, 25000), 'old'");
    let rig = capturing(&sql, "[[table]]\ntable = 'orders'\nbackfill = true");
    rig.catch_up();
    let _bridge = rig.start();
    let is_done = AtomicBool::new(false);
    let mut client = rig.pg.client();
    let runs = std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let sql = format!(
                    "UPDATE orders SET state = 's{n}' WHERE id <= 3; DELETE FROM orders WHERE id = 100 + {n} % 50;
                     INSERT INTO orders VALUES (100 + ({n} + 25) % 50) ON CONFLICT DO NOTHING;
                     UPDATE orders SET id = 60000 - id WHERE id IN (1000 + {n} % 7, 59000 - {n} % 7);
                     SELECT pg_sleep(0.005)"
                );
                client.batch_execute(&sql).unwrap();
            }
        });
        let runs = [(); 2].map(|()| rig.command("verify", &["--json"]));
        is_done.store(true, Ordering::Relaxed);
        runs
    });
    for run in runs {
        assert!(run.succeeds().json()["tables"][0]["counts"]["verified"].as_u64().unwrap() > 24900);
    }
}

#[test]
fn what_cannot_be_verified_is_said_and_fails_only_if_nothing_else_was() {
    let sql = format!(
        "{ORDERS}; INSERT INTO orders VALUES (1); CREATE TABLE log (line text); CREATE TABLE appended (id int PRIMARY KEY);
         CREATE TABLE east (id int PRIMARY KEY); CREATE TABLE west (id int PRIMARY KEY)"
    );
    let mut rig = capturing(&sql, "");
    let shared = rig.topic("shared");
    rig.file.extra_sections = format!(
        "[[table]]\ntable = 'orders'\nbackfill = false\n[[table]]\ntable = 'log'\noperations = ['insert']
         [[table]]\ntable = 'appended'\noperations = ['insert']
         [[table]]\ntable = 'east'\ntopic = '{shared}'\n[[table]]\ntable = 'west'\ntopic = '{shared}'"
    );
    rig.pg.execute("ALTER TABLE log REPLICA IDENTITY FULL");
    rig.catch_up();
    rig.pg.execute("INSERT INTO appended VALUES (1), (2); DELETE FROM appended WHERE id = 1");
    rig.catch_up();
    rig.command("verify", &["--table", "orders"]).exits(1).says(&["missing: 1", "Rows that `backfill`"]);
    rig.pg.execute("UPDATE orders SET state = 'seen'");
    rig.command("verify", &[]).succeeds().says(&[
        "public.log: not verified, because its records have no key",
        "public.east: not verified, because it shares its topic with public.west",
        "left out: 1",
        "the section publishes no deletes",
    ]);
    rig.command("verify", &["--table", "public.log"]).exits(1).says(&["not verified"]);
    rig.command("verify", &["--table", "order"]).exits(2).says(&["no such table", "public.orders"]);
    rig.command("verify", &["--where", "id > 0"]).exits(1).says(&["public.log", "--table"]);
    rig.command("replay", &["--table", "orders", "--key", "1", "--yes"])
        .exits(2)
        .says(&["outfall resync", "--table public.orders"]);
}
