//! Slots with options and settings that Outfall does not choose itself.

use crate::rig::*;

#[test]
fn a_wait_for_a_synchronized_replica_shows_as_lag_and_restarts_nothing() {
    // `synchronized_standby_slots` needs Postgres 17.
    let mut pg = Postgres::other_cluster(Some(run(servers().args(["pg-bin", "17"]))));
    pg.start();
    let rig = Rig::on(pg, Kafka::shared());
    let set_synchronized_slots = |names: &str| {
        rig.pg.execute(&format!("ALTER SYSTEM SET synchronized_standby_slots = '{names}'"));
        rig.pg.execute("SELECT pg_reload_conf()");
        wait_for("the new setting", || rig.pg.text("SHOW synchronized_standby_slots") == names);
    };
    let bridge = rig.start();
    let walsender = rig.slot_column("active_pid");
    // No replica reads this slot, so Postgres holds back every event.
    rig.pg.execute("SELECT pg_create_physical_replication_slot('stopped_replica', true)");
    set_synchronized_slots("stopped_replica");
    rig.insert(10);
    bridge.wait_for_log("stopped_replica");
    assert!(bridge.log().contains("holds events back until a replica has them"), "{}", bridge.log());
    wait_for("the lag to grow", || bridge.metric("outfall_lag_seconds", "") > Some(5.0));
    assert_eq!(bridge.published(), 0);

    set_synchronized_slots("");
    rig.wait_for_exactly_once();
    wait_for("the lag to be gone", || bridge.metric("outfall_lag_seconds", "") == Some(0.0));
    assert_eq!(rig.slot_column("active_pid"), walsender);
    assert_eq!(bridge.log().matches("stopped_replica").count(), 1, "{}", bridge.log());
}

#[test]
fn a_two_phase_slot_is_refused_with_a_fix_that_loses_nothing() {
    let mut rig = Rig::with(&["max_prepared_transactions = 5"]);
    let slot = rig.slot();
    let prepare = |rig: &Rig, name: &str| {
        rig.pg.execute(&format!(
            "BEGIN; INSERT INTO outbox (aggregateid) VALUES ('{name}'); PREPARE TRANSACTION '{name}'"
        ))
    };
    rig.file.postgres = "adopt_slot = true\npublication = 'theirs'".into();
    rig.pg.execute("CREATE PUBLICATION theirs FOR TABLE outbox");
    rig.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput', false, true)"));
    // The slot's previous reader moves past two prepared transactions that are neither committed nor rolled back.
    prepare(&rig, "kept");
    prepare(&rig, "undone");
    for _ in 0..2 {
        rig.pg.execute("CHECKPOINT");
        rig.pg.execute(&format!(
            "SELECT FROM pg_logical_slot_get_binary_changes('{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', 'theirs')"
        ));
    }
    rig.insert(5);
    prepare(&rig, "later");
    rig.pg.execute("COMMIT PREPARED 'later'");

    let check = rig.command("check", &[]).exits(1).says(&["has the two_phase option"]).output();
    // The fix is a `DO` block in the message.
    let fix = &check[check.find("DO $$").unwrap()..check.find("END$$;").unwrap() + "END$$;".len()];
    rig.stops_with("postgres-setup", &["has the two_phase option", "pg_copy_logical_replication_slot"]);
    rig.pg.execute(fix);
    rig.pg.execute("COMMIT PREPARED 'kept'");
    rig.pg.execute("ROLLBACK PREPARED 'undone'");
    rig.catch_up();
    rig.assert_exactly_once();
    assert_eq!(rig.records().len(), 7);
    assert_eq!(rig.slot_count(), 1);
}
