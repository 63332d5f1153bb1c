//! Several workers for one connector: one publishes, and the others are standby workers. The last tests check that
//! Postgres never counts Outfall as a synchronous replica.

use crate::rig::*;

#[test]
fn instances_that_start_together_make_one_slot_and_take_turns() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    rig.ignore_deletes_until_there_is_a_slot();
    let writers = Writers::start(&rig);
    let mut bridges: Vec<_> = (0..3).map(|_| rig.spawn()).collect();
    while !bridges.is_empty() {
        let count = |state| bridges.iter().filter(|bridge| bridge.is_in_state(state)).count();
        wait_for("one to publish and the rest to stand by", || {
            (count("streaming"), count("standby")) == (1, bridges.len() - 1)
        });
        writers.wait_for_more(200);
        for bridge in &bridges {
            assert_eq!(bridge.get("/health/ready").unwrap().0, 200);
            assert!(!bridge.log().contains("ERROR"));
        }
        // This drops, and so kills, the worker that is publishing.
        bridges.retain(|bridge| bridge.is_in_state("standby"));
    }
    drop(writers);
    rig.catch_up();
    rig.assert_exactly_once();
    assert_eq!(rig.slot_count(), 1);
}

#[test]
fn a_standby_worker_fences_nobody_and_can_wait_for_the_holder_to_catch_up() {
    let rig = Rig::new();
    let holder = rig.start();
    // This worker would crash if it were about to fence the holder.
    let standby_worker = rig.spawn_with(&[("OUTFALL_CRASH_AT", "before-fencing")]);
    standby_worker.wait_for_state("standby");
    rig.insert(20);
    rig.catch_up().says(&["after publishing 0 events"]);
    rig.assert_exactly_once();
    assert!(standby_worker.is_in_state("standby"));
    assert!(!holder.log().contains("WARN"));
}

#[test]
fn a_worker_that_wakes_from_a_freeze_does_no_harm() {
    for step in [
        "after-taking-slot",
        "before-fencing",
        "after-fencing",
        "after-final-checkpoint",
        "after-batch:3",
        "before-commit:3",
        "after-commit:3",
    ] {
        // The short timeout makes Postgres take the slot away from the frozen worker.
        let rig = Rig::with(&["wal_sender_timeout = 2s"]);
        rig.catch_up();
        let writers = Writers::start(&rig);
        let frozen = rig.spawn_with(&[("OUTFALL_FREEZE_AT", step)]);
        frozen.wait_until_frozen();
        let healthy = rig.spawn();
        wait_for("the other instance to publish", || healthy.published() > 300);
        frozen.signal(libc::SIGCONT);
        wait_for("one of the two to stand by", || {
            frozen.is_in_state("standby") || healthy.is_in_state("standby")
        });
        writers.wait_for_more(300);
        drop(writers);
        rig.wait_for_exactly_once();
        drop((frozen, healthy));
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

/// Has a frozen worker wake up, save a checkpoint that is older than its successor's, and crash.
/// Returns `None` if the worker noticed that it had lost the slot before it could save.
fn save_a_late_checkpoint(mode: &str) -> Option<Rig> {
    let mut rig = Rig::with(&["wal_sender_timeout = 2s"]);
    rig.file.kafka = mode.into();
    rig.catch_up();
    rig.insert(5);
    let mut frozen =
        rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-events"), ("OUTFALL_CRASH_AT", "after-commit")]);
    frozen.wait_until_frozen();
    rig.insert(5);
    rig.catch_up();
    frozen.signal(libc::SIGCONT);
    wait_for("the woken worker to crash or to retry", || {
        frozen.has_exited() || frozen.log().contains("retrying")
    });
    if frozen.log().contains("retrying") {
        return None;
    }
    frozen.finish().was_killed();
    Some(rig)
}

#[test]
fn without_transactions_a_late_checkpoint_of_a_frozen_worker_causes_no_gap() {
    for mode in [AT_LEAST_ONCE, CHECKPOINTS_IN_POSTGRES] {
        let rig = (0..5).find_map(|_| save_a_late_checkpoint(mode)).expect("a late checkpoint in five tries");
        rig.catch_up().says(&["after publishing 0 events"]);
        assert_eq!(rig.findings(), Findings { repeated: 5, ..Findings::default() });
    }
}

#[test]
fn another_environment_with_the_same_name_stops_without_fencing() {
    let mut elsewhere = Postgres::other_cluster(None);
    elsewhere.start();
    let rig = Rig::new();
    let mut other = Rig::on(elsewhere, Kafka::shared());
    let bridge = rig.start();
    other.name = rig.name.clone();
    other.stops_with("other-database", &["give this connector another `name`"]);
    assert_eq!(other.slot_count(), 0);
    other.command("drop", &["--yes"]).succeeds().says(&["belongs to another database"]);
    rig.insert(5);
    rig.wait_for_exactly_once();
    assert!(!bridge.log().contains("WARN"), "{}", bridge.log());
}

#[test]
fn a_worker_that_freezes_during_the_first_start_is_replaced() {
    for step in
        ["after-temporary-slot", "before-fencing", "after-backfill-copy", "after-provisional-checkpoint"]
    {
        let mut rig = Rig::with(&["wal_sender_timeout = 2s"]);
        rig.file.outbox = "backfill = true".into();
        rig.insert(10);
        let frozen = rig.spawn_with(&[("OUTFALL_FREEZE_AT", step)]);
        frozen.wait_until_frozen();
        rig.insert(10);
        let healthy = rig.start();
        frozen.signal(libc::SIGCONT);
        frozen.wait_for_state("standby");
        rig.insert(10);
        rig.wait_for_exactly_once();
        assert!(!frozen.log().contains("ERROR"));
        assert!(!healthy.log().contains("ERROR"));
    }
}

#[test]
fn catching_up_ends_beside_an_idle_worker_whose_checkpoints_are_in_postgres() {
    let mut rig = Rig::new();
    rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
    let _bridge = rig.start();
    rig.insert(3);
    rig.catch_up();
    assert_eq!(rig.records().len(), 3);
}

fn set_synchronous_standbys(rig: &Rig, names: &str) {
    rig.pg.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
    rig.pg.execute("SELECT pg_reload_conf()");
    wait_for("the new setting", || rig.pg.text("SHOW synchronous_standby_names") == names);
}

/// Commits one event on another thread, with `synchronous_commit` set to `level`. Returns that thread once the
/// commit is waiting for a synchronous replica.
fn commit_and_wait_for_a_replica(rig: &Rig, level: &str) -> std::thread::JoinHandle<()> {
    let mut client = rig.pg.client();
    let pid: i32 = client.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let sql = format!("SET synchronous_commit = {level}; INSERT INTO outbox DEFAULT VALUES");
    let commit = std::thread::spawn(move || client.batch_execute(&sql).unwrap());
    let is_waiting =
        format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid} AND wait_event = 'SyncRep'");
    wait_for("the commit to wait", || {
        assert!(!commit.is_finished(), "Postgres acknowledged a commit ({level}) that no replica has");
        rig.pg.number(&is_waiting) == 1
    });
    commit
}

/// Waits until Postgres has received a status report that Outfall sent after this call, or Outfall has disconnected.
fn wait_for_a_report(rig: &Rig) {
    let now = rig.pg.text("SELECT now()");
    let sql = format!("SELECT count(*) FROM pg_stat_replication WHERE reply_time <= '{now}'");
    wait_for("a report", || rig.pg.number(&sql) == 0);
}

fn waiting_commits(rig: &Rig) -> i64 {
    rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
}

#[test]
fn a_reload_to_a_wildcard_in_synchronous_standby_names_never_lets_outfall_acknowledge_a_commit() {
    for level in ["remote_write", "on", "remote_apply"] {
        let rig = Rig::with(&["synchronous_commit = local", "synchronous_standby_names = 'replica'"]);
        let bridge = rig.start();
        // The replica is gone, and Outfall confirms a commit that still waits for it.
        let earlier = commit_and_wait_for_a_replica(&rig, level);
        let end = rig.pg.text("SELECT pg_current_wal_flush_lsn()");
        wait_for("the slot to move", || {
            rig.slot_column(&format!("confirmed_flush_lsn >= '{end}'")) == "true"
        });

        // `*` matches every replication client, including Outfall.
        set_synchronous_standbys(&rig, "*");
        wait_for_a_report(&rig);
        assert_eq!(waiting_commits(&rig), 1, "Outfall released a commit ({level}) that no replica has");
        let later = commit_and_wait_for_a_replica(&rig, level);
        bridge.wait_for_log("code=\"synchronous-standby\"");
        assert_eq!(waiting_commits(&rig), 2, "Outfall released a commit ({level}) that no replica has");

        set_synchronous_standbys(&rig, "");
        earlier.join().unwrap();
        later.join().unwrap();
        drop(bridge);
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

#[test]
fn while_synchronous_standby_names_cannot_be_read_events_flow_and_nothing_is_acknowledged() {
    let mut rig = Rig::with(&["synchronous_commit = local", "synchronous_standby_names = 'replica'"]);
    rig.pg.execute("CREATE ROLE bridge SUPERUSER LOGIN");
    rig.file.url = rig.pg.url().replace("postgres@", "bridge@");
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);
    // The stream stays open, but Outfall cannot open a connection to read the setting.
    rig.pg.execute("ALTER ROLE bridge NOLOGIN");
    set_synchronous_standbys(&rig, "*");
    let commit = commit_and_wait_for_a_replica(&rig, "remote_write");
    wait_for("the second event", || bridge.published() == 2);
    wait_for_a_report(&rig);
    assert_eq!(waiting_commits(&rig), 1, "Outfall released a commit that no replica has");
    bridge.wait_for_log("the slot keeps its WAL");

    set_synchronous_standbys(&rig, "");
    commit.join().unwrap();
    let end = rig.pg.text("SELECT pg_current_wal_flush_lsn()");
    rig.pg.execute("ALTER ROLE bridge LOGIN");
    rig.insert(1);
    wait_for("the slot to move", || rig.slot_column(&format!("confirmed_flush_lsn >= '{end}'")) == "true");
    rig.wait_for_exactly_once();
}
