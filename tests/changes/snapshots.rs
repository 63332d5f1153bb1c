//! Snapshots, which publish the existing rows of ordinary tables.

use super::*;

const SECTION: &str = "[[table]]\ntable = 'orders'\nbackfill = true";

/// The filler makes the table too large for one Kafka transaction, however fast it is read.
#[test]
fn a_snapshot_goes_on_from_its_key_shows_progress_and_repeats_no_row() {
    let sql = "CREATE EXTENSION citext; CREATE TABLE names (name citext PRIMARY KEY); INSERT INTO names VALUES ('a'), ('B'), ('c');
        CREATE TABLE orders (region char(4), id int, filler text DEFAULT repeat('x', 600), PRIMARY KEY (region, id));
        INSERT INTO orders SELECT (ARRAY['o''k', E'\\\\', 'é'])[n % 3 + 1], n FROM generate_series(1, 50000) n; ANALYZE orders";
    let rig = capturing(sql, &format!("{SECTION}\n[[table]]\ntable = 'names'\nbackfill = true"));
    rig.crash_at("after-final-checkpoint");
    let read_and_remaining = || {
        let status = rig.command("status", &["--json"]).json();
        ["rows_read", "rows_remaining"].map(|name| status[0]["snapshots"][0][name].as_u64().unwrap())
    };
    wait_for("a part of the snapshot", || {
        rig.crash_at("after-commit");
        read_and_remaining()[0] > 0
    });
    assert_eq!(read_and_remaining().iter().sum::<u64>(), 50000);
    for step in ["after-events", "after-chunk", "after-batch"] {
        rig.crash_at(step);
    }
    rig.catch_up().says(&["the snapshot of public.orders has been read: 50,000 rows"]);
    assert_eq!(assert_folds_to_table(&rig, "orders").len(), 50000);
    assert_eq!(assert_folds_to_table(&rig, "names").len(), 3);
}

/// A commit that waits for a synchronous replica is already in the WAL, and so in the stream, but no query sees it
/// yet. A snapshot that reads the row at that time gets its old value.
#[test]
fn a_row_never_overwrites_a_change_that_was_published_before_queries_saw_it() {
    let rig =
        capturing(&format!("{ORDERS}; INSERT INTO orders SELECT generate_series(1, 20000), 'old'"), SECTION);
    rig.crash_at("after-final-checkpoint");
    let start_invisible_update = |id: i32| {
        let mut client = rig.pg.client();
        let sql = format!("SET synchronous_commit = on; UPDATE orders SET state = 'new' WHERE id = {id}");
        std::thread::spawn(move || client.batch_execute(&sql).unwrap());
        wait_for("a commit to wait", || {
            rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") == 1
        });
    };
    let finish_update =
        || rig.pg.execute("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    rig.pg.execute("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    rig.pg.execute("SELECT pg_reload_conf()");
    wait_for("the setting", || rig.pg.text("SHOW synchronous_standby_names") == "absent");

    // Row 1 is published by one run, and is still invisible when the next run starts. That run has to wait for it.
    start_invisible_update(1);
    rig.crash_at("after-commit");
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-chunk")]);
    bridge.wait_for_log("waits for a transaction that is writing to it");
    assert_eq!(outline(&rig, "orders"), ["u1"]);
    finish_update();
    bridge.wait_until_frozen();

    // Row 19000 changes during the snapshot, and stays invisible until the snapshot has ended.
    start_invisible_update(19000);
    bridge.signal(libc::SIGCONT);
    bridge.wait_for_state("streaming");
    finish_update();
    wait_for("the commit to show", || rig.pg.number("SELECT count(*) FROM orders WHERE state = 'new'") == 2);
    assert_eq!(assert_folds_to_table(&rig, "orders").len(), 20001);
}

#[test]
fn a_key_of_another_type_starts_the_snapshot_over() {
    let rig = capturing(&format!("{ORDERS}; INSERT INTO orders SELECT generate_series(1, 2000)"), SECTION);
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-chunk")]);
    bridge.wait_until_frozen();
    // The frozen worker may already be reading the next chunk, and its lock would block the `ALTER TABLE`.
    rig.pg.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = 'orders'::regclass; ALTER TABLE orders ALTER id TYPE text");
    bridge.signal(libc::SIGCONT);
    rig.catch_up();
    let ids = changes(&rig, "orders")
        .into_iter()
        .map(|record| json(&record.key)["id"].to_string().replace('"', ""));
    assert_eq!(std::collections::BTreeSet::from_iter(ids).len(), 2000);
}
