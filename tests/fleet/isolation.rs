//! What a standby or a busy connector costs everyone else.

use crate::rig::*;

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'advisory'";

#[test]
fn a_standby_holds_back_neither_vacuum_nor_a_concurrent_index_and_writes_nothing_to_the_log() {
    let rig = Rig::with(&["log_lock_waits = on", "autovacuum = off"]);
    let _holder = rig.start();
    let standby = rig.spawn();
    standby.wait_for_state("standby");
    let mut waiting = Vec::new();
    wait_for("the standby to wait on the lock", || {
        waiting = rig.pg.column(&format!("SELECT pid {WAITING}"));
        waiting.len() == 1
    });
    let pid = &waiting[0];

    rig.pg.execute("CREATE TABLE churn AS SELECT generate_series(1, 10000) n");
    rig.pg.execute("CREATE INDEX CONCURRENTLY ON churn (n)");
    rig.pg.execute("DELETE FROM churn");
    wait_for("vacuum to remove the rows", || {
        rig.pg.execute("VACUUM churn");
        rig.pg.number("SELECT pg_relation_size('churn')") == 0
    });
    wait_for("the same connection to wait again", || {
        rig.pg.number(&format!("SELECT count(*) {WAITING} AND pid = {pid}")) == 1
    });
    let log = rig.pg.log();
    assert!(
        !log.contains("lock timeout") && !log.contains("still waiting for ShareLock on advisory"),
        "{log}"
    );
}

#[test]
fn a_standby_takes_over_from_a_holder_that_has_no_lock() {
    let rig = Rig::new();
    rig.catch_up();
    let mut reader = rig.pg.tool("pg_recvlogical");
    reader.args([
        "--dbname",
        &rig.pg.url(),
        "--slot",
        &rig.slot(),
        "--start",
        "--file",
        "/dev/null",
        "--no-loop",
    ]);
    let holder = Bridge::spawn(reader.args([
        "-o",
        "proto_version=1",
        "-o",
        &format!("publication_names={}", rig.slot()),
    ]));
    wait_for("the other program to hold the slot", || rig.slot_column("active") == "true");
    let standby = rig.spawn();
    standby.wait_for_state("standby");
    assert_eq!(rig.pg.number(&format!("SELECT count(*) {WAITING}")), 0);
    drop(holder);
    standby.wait_for_state("streaming");
    rig.insert(3);
    rig.wait_for_exactly_once();
}

/// More connectors are busy than the listener has threads. Each spends long on one row, without ever waiting.
#[test]
fn connectors_that_are_busy_with_huge_rows_delay_neither_another_connector_nor_the_probe() {
    let busy = std::thread::available_parallelism().unwrap().get().clamp(2, 8) + 1;
    let mut fleet = Fleet::new(busy + 1);
    let folder = new_folder("worker");
    for index in 0..=busy {
        let expansion = if index < busy { "expand = true\npayload_format = 'json-with-schema'" } else { "" };
        std::fs::write(folder.join(fleet.name(index) + ".toml"), fleet.file(index) + expansion).unwrap();
    }
    fleet.add_worker_in(folder, &[]);
    fleet.wait_until_settled();
    let inserts = (0..busy).map(|index| {
        format!("INSERT INTO outbox_{index} (payload) SELECT '{{\"a\": [' || repeat('1,', 400000) || '1]}}' FROM generate_series(1, 200);")
    });
    fleet.rig.pg.execute(&String::from_iter(inserts));

    fleet.rig.pg.execute(&format!("INSERT INTO outbox_{busy} DEFAULT VALUES"));
    fleet.wait_for_rows(busy);
    let bridge = &fleet.workers[0].bridge;
    assert_eq!(bridge.get("/health/live").unwrap().0, 200);
    for index in 0..busy {
        let published =
            bridge.metric("outfall_events_published_total", &format!("\"{}\"", fleet.name(index)));
        assert!(published < Some(200.0), "the other connectors were not busy any more");
    }
}
