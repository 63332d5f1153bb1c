//! Snapshots that a signal table or each start asks for, and snapshots of some rows only.

use super::*;

const THREE_ORDERS: &str = "INSERT INTO orders VALUES (1, 'open'), (2, 'closed'), (3, 'open')";

fn with_orders(keys: &str) -> Rig {
    capturing(&format!("{ORDERS}; {THREE_ORDERS}"), &format!("[[table]]\ntable = 'orders'\n{keys}"))
}

#[test]
fn a_signal_publishes_the_rows_that_it_asks_for_once_and_a_bad_one_stops_nothing() {
    let rig = with_orders("backfill = false\n[[table]]\ntable = 'signals'\nsignals = true");
    rig.pg.execute("CREATE TABLE signals (id serial PRIMARY KEY, type text, data text)");
    let signal = |data: &str| {
        rig.pg.execute(&format!("INSERT INTO signals (type, data) VALUES ('execute-snapshot', $${data}$$)"));
    };
    let filtered = |filter: &str| {
        format!(
            r#"{{"data-collections": ["public.orders"], "additional-conditions": [{{"data-collection": "public.orders", "filter": "{filter}"}}]}}"#
        )
    };
    let bridge = rig.start();
    signal("{");
    signal(&filtered("no_such_column = 1"));
    signal(&filtered("true); DELETE FROM orders; SELECT (1"));
    signal(&filtered("state = 'open'"));
    wait_for("the open orders", || outline(&rig, "orders") == ["r1", "r3"]);
    bridge.terminate().succeeds().says(&["its data is not like", "no_such_column"]);

    signal(r#"{"data-collections": ["public.ord.*"]}"#);
    rig.crash_at("after-commit");
    let _bridge = rig.start();
    wait_for("all orders", || outline(&rig, "orders").len() >= 5);
    rig.pg.execute("UPDATE orders SET state = 'closed' WHERE id = 1");
    wait_for("the update", || outline(&rig, "orders").len() >= 6);
    assert_eq!(outline(&rig, "orders"), ["r1", "r3", "r1", "r2", "r3", "u1"]);
    assert_eq!(rig.kafka.partition_count(&rig.topic("public.signals")), 0);
}

#[test]
fn signals_in_a_backlog_apply_in_order_and_their_table_is_never_published() {
    let rig = with_orders("backfill = false\n[[table]]\ntable = 'signals'\nsignals = true");
    rig.pg.execute("CREATE TABLE signals (id serial PRIMARY KEY, type text, data text)");
    rig.catch_up();
    let start = |id: u32| {
        format!(
            r#"('execute-snapshot', '{{"data-collections": ["public.orders"], "additional-condition": "id = {id}"}}')"#
        )
    };
    rig.pg.execute(&format!(
        "INSERT INTO signals (type, data) VALUES {}, ('stop-snapshot', ''), {}",
        start(1),
        start(2)
    ));
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r2"]);
    rig.command("resync", &["--table", "signals", "--yes"]).exits(2).says(&["holds signals"]);
    rig.command("policy", &["--format", "postgres"]).succeeds().says(&["ON outfall.resyncs"]);
}

#[test]
fn a_backfill_with_a_condition_reads_only_its_rows_and_every_change_follows() {
    let mut rig = with_orders("backfill = true\nbackfill_where = \"state = 'open'\"");
    rig.file.table = "public.outbox".into();
    rig.file.outbox = "backfill = true\nbackfill_where = 'id > 3'".into();
    rig.insert(5);
    rig.crash_at("after-final-checkpoint");
    rig.catch_up();
    rig.pg.execute("UPDATE orders SET note = 'a' WHERE id = 2");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1", "r3", "u2"]);
    assert_eq!(rig.records().len(), 2);
}

#[test]
fn a_backfill_condition_that_postgres_refuses_stops_the_first_start_before_it_makes_a_slot() {
    let rig = with_orders("backfill = true\nbackfill_where = 'stat = 1'");
    rig.try_catch_up().exits(1).says(&["backfill_where", "stat"]);
    assert_eq!(rig.slot_count(), 0);
}

#[test]
fn every_start_publishes_the_rows_again_and_the_changes_in_between() {
    let mut rig = with_orders("backfill = 'every-start'");
    rig.file.table = "public.outbox".into();
    rig.file.outbox = "backfill = 'every-start'".into();
    rig.insert(2);
    rig.catch_up();
    assert_eq!((outline(&rig, "orders").len(), rig.records().len()), (3, 2));
    rig.pg.execute("DELETE FROM orders WHERE id = 2");
    rig.insert(1);
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1", "r2", "r3", "d2", "-2", "r1", "r3"]);
    // The new outbox row is both among the table's rows and in the stream.
    assert_eq!(rig.records().len(), 2 + 3 + 1);
}

#[test]
fn a_source_with_only_a_backfill_publishes_no_change() {
    let mut rig = with_orders("backfill = 'only'");
    rig.file.table = "public.outbox".into();
    rig.file.outbox = "backfill = 'only'".into();
    rig.insert(2);
    rig.catch_up();
    rig.pg.execute("DELETE FROM orders WHERE id = 2");
    rig.insert(1);
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1", "r2", "r3"]);
    assert_eq!(rig.records().len(), 2);
}

#[test]
fn check_warns_if_the_role_could_not_store_a_signals_condition() {
    let mut rig = with_orders("backfill = false\n[[table]]\ntable = 'signals'\nsignals = true");
    rig.pg.execute(
        "CREATE TABLE signals (id serial PRIMARY KEY, type text, data text); CREATE ROLE bridge LOGIN",
    );
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    rig.command("check", &[]).succeeds().never_says("A signal with a condition");
    rig.pg.execute("REVOKE ALL ON outfall.resyncs FROM bridge");
    rig.command("check", &[])
        .succeeds()
        .says(&["A signal with a condition would be ignored", "outfall.resyncs"]);
}
