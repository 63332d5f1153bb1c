//! Tests that a connector survives a crash of Postgres and the promotion of a replica, or stops if it cannot.

use crate::rig::*;

/// A URL that lists the replica first, so that Outfall has to skip it to find the primary.
fn url_with_both_hosts(rig: &Rig, replica: &Postgres) -> String {
    format!("postgres://postgres@127.0.0.1:{},localhost:{}/postgres", replica.port, rig.pg.port)
}

/// Postgres does not write every advance of a slot to disk, so after a crash it sends some events again.
#[test]
fn a_slot_that_moves_back_in_a_crash_causes_no_duplicates() {
    let mut rig = Rig::new();
    let bridge = rig.start();
    let writers = Writers::start(&rig);
    let mut has_moved_back = false;
    for _ in 0..3 {
        let before = bridge.published();
        wait_for("more events", || bridge.published() > before + 500);
        let confirmed = rig.slot_column("confirmed_flush_lsn");
        // Freeze the worker, so that it cannot advance the slot again before the test has looked at it.
        bridge.signal(libc::SIGSTOP);
        rig.pg.crash();
        rig.pg.start();
        has_moved_back |= rig.slot_column(&format!("confirmed_flush_lsn < '{confirmed}'")) == "true";
        bridge.signal(libc::SIGCONT);
    }
    assert!(has_moved_back, "the test needs a slot that moves back");
    drop(writers);
    rig.wait_for_exactly_once();
}

/// From version 17 on, Postgres can synchronize a slot to its replicas.
#[test]
fn a_promotion_with_a_synchronized_slot_is_followed_twice() {
    let rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    follows_two_promotions(rig, |rig| {
        assert_eq!(rig.slot_column("failover"), "true");
        rig.pg.execute("SELECT pg_create_physical_replication_slot('standby', true)");
        rig.pg.execute("ALTER SYSTEM SET synchronized_standby_slots = 'standby'");
        rig.pg.execute("SELECT pg_reload_conf()");
        rig.command("check", &[]).says(&["a failover would keep the slot"]);
        let replica = rig.pg.start_replica(&["primary_slot_name = standby", "sync_replication_slots = on"]);
        // The replica has copied this setting, and once promoted would wait for a slot that it does not have.
        replica.execute("ALTER SYSTEM RESET synchronized_standby_slots");
        replica.execute("SELECT pg_reload_conf()");
        replica
    });
}

/// Before Postgres 17, a tool such as Patroni copies the slot.
#[test]
fn a_promotion_with_a_copied_slot_is_followed_twice() {
    let rig = Rig::on(Postgres::of_version(OLDEST_POSTGRES), Kafka::shared());
    follows_two_promotions(rig, |rig| rig.pg.start_replica_with_slots());
}

/// Twice starts a replica and promotes it under load, and checks that the running worker continues on it.
fn follows_two_promotions(mut rig: Rig, start_replica: fn(&mut Rig) -> Postgres) {
    rig.catch_up();
    for _ in 0..2 {
        let replica = start_replica(&mut rig);
        rig.file.url = url_with_both_hosts(&rig, &replica);
        let bridge = rig.start();
        let writers = Writers::start(&rig);
        wait_for("the replica to have the slot", || {
            rig.pg.execute("CHECKPOINT");
            bridge.published() > 500
                && replica.number("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary") == 1
        });
        rig.pg.stop();
        bridge.wait_for_state("retrying");
        replica.promote();
        writers.move_to(replica.port);
        rig.pg = replica;
        writers.wait_for_more(500);
        drop(writers);
        rig.wait_for_exactly_once();
        assert!(!bridge.log().contains("ERROR"));
    }
}

#[test]
fn a_promotion_without_the_slot_stops_and_is_recovered_from_the_table() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.insert(10);
    rig.catch_up();
    let replica = rig.pg.start_replica(&[]);
    rig.insert(5);
    rig.file.url = replica.url();
    let bridge = rig.spawn();
    bridge.wait_for_log("it is a replica, not the primary");
    assert!(bridge.is_in_state("retrying"));
    replica.wait_for_replay_of(&rig.pg);
    replica.promote();
    rig.pg = replica;
    bridge.wait_for_log("code=\"slot-lost\"");
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_promoted_replica_that_lacks_published_commits_is_reported_as_a_restore() {
    let mut rig = Rig::new();
    rig.catch_up();
    let mut replica = rig.pg.start_replica_with_slots();
    replica.stop();
    // These ten rows are published, but never reach the replica.
    rig.insert(10);
    rig.catch_up();
    rig.pg.stop();
    replica.start();
    replica.promote();
    rig.pg = replica;
    rig.file.url = rig.pg.url();
    // Give new rows ids that the lost rows did not have, and move the new timeline's WAL beyond the checkpoint.
    rig.pg.execute("SELECT setval('outbox_id_seq', 1000); SELECT pg_switch_wal()");
    rig.insert(500);
    rig.stops_with("restored", &["left timeline 1", "events that this database never had"]);
    rig.recover("--from-table");
    rig.catch_up();
    // Kafka still has the ten events that the database has lost.
    assert_eq!(rig.findings(), Findings { unknown: 10, ..Findings::default() });
}

#[test]
fn a_promoted_replica_that_lacks_only_wal_without_events_is_followed() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.insert(10);
    let mut replica = rig.pg.start_replica_with_slots();
    replica.stop();
    // This moves the checkpoint beyond the end of the replica's WAL, without any event in between.
    rig.pg.execute("CREATE TABLE noise AS SELECT generate_series(1, 100000)");
    rig.catch_up();
    rig.pg.stop();
    replica.start();
    replica.promote();
    rig.pg = replica;
    rig.file.url = rig.pg.url();
    rig.insert(10);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn the_failover_option_is_refused_where_postgres_lacks_it() {
    let mut rig = Rig::on(Postgres::of_version(OLDEST_POSTGRES), Kafka::shared());
    rig.file.postgres = "failover_slot = true".into();
    rig.stops_with("postgres-setup", &["needs Postgres 17"]);
}

#[test]
fn the_slots_failover_flag_follows_the_connector_file() {
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    for setting in ["true", "false", "true"] {
        rig.file.postgres = format!("failover_slot = {setting}");
        rig.catch_up();
        assert_eq!(rig.slot_column("failover"), setting);
    }
}

#[test]
fn a_worker_that_loses_the_slot_while_it_sets_the_failover_flag_stands_by() {
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    rig.file.postgres = "failover_slot = false".into();
    rig.catch_up();
    rig.wait_for_free_slot();
    let holders_file = new_folder("holder").join(format!("{}.toml", rig.name));
    std::fs::copy(rig.connector_path(), &holders_file).unwrap();

    // The proxy keeps back the command until another worker has taken the slot.
    let (report_command, command_reports) = std::sync::mpsc::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let proxy = rig.proxy_postgres();
    proxy.set_hook(move |_, bytes| {
        if String::from_utf8_lossy(bytes).contains("ALTER_REPLICATION_SLOT") {
            let _ = report_command.send(());
            let _ = released.recv();
        }
        Verdict::Pass
    });
    rig.file.postgres.clear();
    let worker = rig.spawn();
    wait_for("the command", || command_reports.try_recv().is_ok());
    let holder = Bridge::spawn(outfall().arg("run").arg(&holders_file));
    holder.wait_for_log("streaming from");
    drop(release);

    worker.wait_for_state("standby");
    wait_for("the command to be cancelled", || {
        rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ReplicationSlotDrop'") == 0
    });
    worker.terminate().succeeds().never_says("WARN");
}
