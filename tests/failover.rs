//! Crashes of Postgres, and promotions.

use crate::rig::*;

fn both_hosts(rig: &Rig, standby: &Postgres) -> String {
    format!("postgres://postgres@127.0.0.1:{},localhost:{}/postgres", standby.port, rig.pg.port)
}

#[test]
fn a_slot_that_falls_back_in_a_crash_repeats_nothing() {
    let mut rig = Rig::new();
    let (bridge, writers) = (rig.start(), Writers::start(&rig));
    let mut has_fallen_back = false;
    for _ in 0..3 {
        let before = bridge.published();
        wait_for("more events", || bridge.published() > before + 500);
        let confirmed = rig.slot_figure("confirmed_flush_lsn");
        bridge.signal(libc::SIGSTOP);
        rig.pg.crash();
        rig.pg.start();
        has_fallen_back |= rig.slot_figure(&format!("confirmed_flush_lsn < '{confirmed}'")) == "true";
        bridge.signal(libc::SIGCONT);
    }
    assert!(has_fallen_back, "the test needs a slot that falls back");
    drop(writers);
    rig.wait_for_exactly_once();
}

/// From version 17 on, Postgres can synchronize a slot to its replicas.
#[test]
fn a_promotion_with_a_synchronized_slot_is_followed_twice() {
    let rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    follows_two_promotions(rig, |rig| {
        assert_eq!(rig.slot_figure("failover"), "true");
        rig.pg.execute("SELECT pg_create_physical_replication_slot('standby', true)");
        rig.pg.execute("ALTER SYSTEM SET synchronized_standby_slots = 'standby'");
        rig.pg.execute("SELECT pg_reload_conf()");
        rig.command("check", &[]).says(&["a failover would keep the slot"]);
        let standby = rig.pg.standby(&["primary_slot_name = standby", "sync_replication_slots = on"]);
        standby.execute("ALTER SYSTEM RESET synchronized_standby_slots");
        standby.execute("SELECT pg_reload_conf()");
        standby
    });
}

/// Before Postgres 17, a tool such as Patroni copies the slot.
#[test]
fn a_promotion_with_a_copied_slot_is_followed_twice() {
    let rig = Rig::on(Postgres::of_version(OLDEST_POSTGRES), Kafka::shared());
    follows_two_promotions(rig, |rig| rig.pg.standby_with_slots());
}

fn follows_two_promotions(mut rig: Rig, start_standby: fn(&mut Rig) -> Postgres) {
    rig.catch_up();
    for _ in 0..2 {
        let standby = start_standby(&mut rig);
        rig.file.url = both_hosts(&rig, &standby);
        let (bridge, writers) = (rig.start(), Writers::start(&rig));
        wait_for("the standby to have the slot", || {
            rig.pg.execute("CHECKPOINT");
            bridge.published() > 500
                && standby.number("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary") == 1
        });
        rig.pg.stop();
        bridge.wait_for_state("retrying");
        standby.promote();
        writers.move_to(standby.port);
        rig.pg = standby;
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
    let standby = rig.pg.standby(&[]);
    rig.insert(5);
    rig.file.url = standby.url();
    let bridge = rig.spawn();
    bridge.wait_for_log("it is a replica, not the primary");
    assert!(bridge.is_in_state("retrying"));
    standby.wait_for_replay_of(&rig.pg);
    standby.promote();
    rig.pg = standby;
    bridge.wait_for_log("code=\"slot-lost\"");
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_promoted_standby_that_lacks_published_commits_is_a_restore() {
    let mut rig = Rig::new();
    rig.catch_up();
    let mut standby = rig.pg.standby_with_slots();
    standby.stop();
    rig.insert(10);
    rig.catch_up();
    rig.pg.stop();
    standby.start();
    standby.promote();
    rig.pg = standby;
    rig.file.url = rig.pg.url();
    rig.pg.execute("SELECT setval('outbox_id_seq', 1000); SELECT pg_switch_wal()");
    rig.insert(500);
    rig.stops_with("restored", &["left timeline 1", "events that this database never had"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { unknown: 10, ..Findings::default() });
}

#[test]
fn a_promoted_standby_that_lacks_only_idle_wal_is_followed() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.insert(10);
    let mut standby = rig.pg.standby_with_slots();
    standby.stop();
    rig.pg.execute("CREATE TABLE noise AS SELECT generate_series(1, 100000)");
    rig.catch_up();
    rig.pg.stop();
    standby.start();
    standby.promote();
    rig.pg = standby;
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
fn the_failover_option_follows_the_file_where_postgres_has_it() {
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    for wanted in ["true", "false", "true"] {
        rig.file.postgres = format!("failover_slot = {wanted}");
        rig.catch_up();
        assert_eq!(rig.slot_figure("failover"), wanted);
    }
}
