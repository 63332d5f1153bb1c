//! Outages, half-open sockets and lost replies.

use std::sync::mpsc;
use std::time::Duration;

use crate::rig::*;

const SHORT_TIMEOUT: &str = "properties.'transaction.timeout.ms' = 3000";

/// Enough to fill the queue and the socket behind it.
fn insert_backlog(rig: &Rig) {
    for _ in 0..40 {
        rig.pg.execute(
            "INSERT INTO outbox (payload) SELECT to_jsonb(repeat('x', 1000)) FROM generate_series(1, 1000)",
        );
    }
}

fn wait_for_back_pressure(rig: &Rig) {
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE wait_event ILIKE 'WalSenderWriteData'";
    wait_for("the walsender to be held up", || rig.pg.number(sql) == 1);
}

#[test]
fn while_kafka_stalls_nothing_is_confirmed_and_the_stream_stays_open() {
    let mut rig = Rig::with(&["wal_sender_timeout = 2s"]);
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);
    let (walsender, before) = (rig.slot_figure("active_pid"), rig.pg.text("SELECT pg_current_wal_lsn()"));
    proxy.set(Weather::BlackHole);
    insert_backlog(&rig);
    wait_for_back_pressure(&rig);
    let since = rig.pg.text("SELECT now()");
    let sql =
        format!("SELECT count(*) FROM pg_stat_replication WHERE reply_time > '{since}'::timestamptz + '6s'");
    wait_for("status updates over three time-outs", || rig.pg.number(&sql) == 1);
    assert_eq!(
        (rig.slot_figure("active_pid"), rig.slot_figure(&format!("confirmed_flush_lsn <= '{before}'"))),
        (walsender, "true".into())
    );
    drop(bridge);
    proxy.set(Weather::Clear);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_kafka_outage_beyond_every_time_out_loses_nothing() {
    for mode in ["", IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.kafka = format!("{mode}\n{SHORT_TIMEOUT}");
        let proxy = rig.proxy_kafka();
        let bridge = rig.start();
        rig.insert(10);
        wait_for("the first events", || bridge.published() == 10);
        proxy.set(Weather::Refuse);
        proxy.reset();
        rig.insert(10);
        wait_for("a second failed run", || {
            bridge.metric("outfall_faults_total", "kafka-unavailable") >= Some(2.0)
        });
        assert_eq!(
            (
                bridge.published(),
                bridge.get("/health/ready").unwrap().0,
                bridge.get("/health/live").unwrap().0
            ),
            (10, 503, 200)
        );
        proxy.set(Weather::Clear);
        rig.wait_for_exactly_once();
    }
}

#[test]
fn lost_replies_repeat_nothing() {
    for (mode, api) in [("", Api::PRODUCE), (AT_LEAST_ONCE, Api::PRODUCE), ("", Api::END_TXN)] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        let (proxy, (cut, cuts), mut seen) = (rig.proxy_kafka(), mpsc::channel(), 0);
        let _bridge = rig.start();
        proxy.hook(move |what, _| {
            seen += usize::from(what == Api::Response(api));
            if what == Api::Response(api) && seen % 5 == 0 && cut.send(()).is_ok() {
                Verdict::Cut
            } else {
                Verdict::Pass
            }
        });
        let writers = Writers::start(&rig);
        (0..4).for_each(|_| cuts.recv_timeout(Duration::from_secs(60)).unwrap());
        drop((cuts, writers));
        rig.wait_for_exactly_once();
    }
}

#[test]
fn a_commit_request_that_arrives_late_cannot_end_the_next_transaction() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    rig.catch_up();
    let ((release, held), (answered, answer)) = (mpsc::channel(), mpsc::channel());
    let mut held = Some(held);
    proxy.hook(move |what, _| {
        if what == Api::Response(Api::END_TXN) {
            let _ = answered.send(());
        }
        held.take_if(|_| what == Api::Request(Api::END_TXN)).map_or(Verdict::Pass, Verdict::Hold)
    });
    rig.insert(5);
    // It freezes with the second transaction's events written, and their checkpoint not.
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-events:2")]);
    answer.recv_timeout(Duration::from_secs(60)).unwrap();
    rig.insert(5);
    bridge.wait_until_frozen();
    release.send(()).unwrap();
    answer.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(bridge.log().contains("went unanswered"));
    drop(bridge);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_partitions_first_request_goes_alone() {
    let mut rig = Rig::new();
    rig.file.kafka = format!("{IN_POSTGRES}\nproperties = {{ 'batch.num.messages' = 10, 'linger.ms' = 0 }}");
    let (proxy, (seen, order)) = (rig.proxy_kafka(), mpsc::channel());
    rig.catch_up();
    proxy.hook(move |what, _| {
        seen.send(what).unwrap();
        Verdict::Pass
    });
    proxy.set(Weather::Delay(Duration::from_millis(20)));
    rig.pg.execute("INSERT INTO outbox SELECT FROM generate_series(1, 200)");
    rig.catch_up();
    let produce = [Api::Request(Api::PRODUCE), Api::Response(Api::PRODUCE)];
    assert_eq!(order.try_iter().filter(|what| produce.contains(what)).take(2).collect::<Vec<_>>(), produce);
    rig.assert_exactly_once();
}

#[test]
fn postgres_can_always_shut_down() {
    // Each case: the mode, whether Kafka is cut off, whether the socket is full, and the signal.
    let cases = [
        ("", false, false, libc::SIGINT),
        (IN_POSTGRES, false, false, libc::SIGINT),
        (IN_POSTGRES, false, false, libc::SIGTERM),
        ("", true, false, libc::SIGINT),
        ("", true, true, libc::SIGINT),
    ];
    for (mode, is_cut_off, is_full, signal) in cases {
        let mut rig = Rig::new();
        // No time-out of Kafka's ends the run while the test waits.
        rig.file.kafka = format!(
            "{mode}\nproperties = {{ 'transaction.timeout.ms' = 600000, 'socket.timeout.ms' = 300000 }}"
        );
        let proxy = rig.proxy_kafka();
        let (bridge, standby) = (rig.start(), rig.spawn());
        standby.wait_for_state("standby");
        rig.insert(5);
        wait_for("the first events", || bridge.published() == 5);
        if is_cut_off {
            proxy.set(Weather::BlackHole);
        }
        rig.pg.execute("INSERT INTO outbox DEFAULT VALUES; CREATE TABLE noise AS SELECT 1");
        if is_full {
            insert_backlog(&rig);
            wait_for_back_pressure(&rig);
        }
        rig.pg.shut_down(signal);
        assert!(!rig.pg.log().contains("replication timeout"), "Postgres had to give up on the bridge");
        proxy.set(Weather::Clear);
        rig.pg.start();
        rig.insert(5);
        wait_for("every row", || rig.findings().missing == 0);
        assert!(mode == IN_POSTGRES || rig.findings() == Findings::default());
    }
}

#[test]
fn a_storm_of_keepalives_is_not_answered_in_kind() {
    let mut rig = Rig::new();
    let (kafka, postgres, (sent, replies)) = (rig.proxy_kafka(), rig.proxy_postgres(), mpsc::channel());
    let _bridge = rig.start();
    kafka.set(Weather::BlackHole);
    rig.insert(1);
    postgres.hook(move |what, bytes| {
        if what == Api::Request(0) && bytes.starts_with(b"d") {
            sent.send(()).unwrap();
        }
        Verdict::Pass
    });
    rig.pg.stop();
    assert!((1..300).contains(&replies.try_iter().count()));
}

#[test]
fn a_half_open_stream_turns_health_red_and_is_replaced() {
    let mut rig = Rig::with(&["wal_sender_timeout = 15s"]);
    let proxy = rig.proxy_postgres();
    let bridge = rig.start();
    // A start that is still making its connections would fail in another way.
    rig.insert(1);
    rig.wait_for_exactly_once();
    proxy.abandon();
    rig.insert(5);
    wait_for("health to turn red while the stream seems open", || {
        bridge.get("/health/ready").is_some_and(|(code, body)| code == 503 && body.contains("streaming"))
    });
    bridge.wait_for_log("no answer in 15 s");
    rig.wait_for_exactly_once();
}

#[test]
fn a_reset_behind_a_full_queue_ends_the_run() {
    let mut rig = Rig::new();
    rig.file.kafka =
        "properties = { 'transaction.timeout.ms' = 600000, 'socket.timeout.ms' = 300000 }".into();
    let (kafka, postgres) = (rig.proxy_kafka(), rig.proxy_postgres());
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);
    kafka.set(Weather::BlackHole);
    insert_backlog(&rig);
    wait_for_back_pressure(&rig);
    postgres.abandon();
    postgres.reset();
    bridge.wait_for_log("could not report to Postgres");
    kafka.set(Weather::Clear);
    rig.pg.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    rig.wait_for_exactly_once();
}

#[test]
fn a_stop_during_an_outage_does_not_hang() {
    let mut rig = Rig::new();
    rig.file.kafka =
        "properties = { 'transaction.timeout.ms' = 600000, 'socket.timeout.ms' = 300000 }".into();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    proxy.set(Weather::BlackHole);
    insert_backlog(&rig);
    bridge.terminate().succeeds();
    proxy.set(Weather::Clear);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_first_start_behind_an_open_transaction_names_it_and_leaves_nothing_when_stopped() {
    let rig = Rig::new();
    let mut blocker = rig.pg.client();
    let pid: i32 = blocker.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    blocker.batch_execute("BEGIN; SELECT pg_current_xact_id()").unwrap();
    let bridge = rig.spawn();
    bridge.wait_for_log(&format!("SELECT pg_terminate_backend({pid});"));
    bridge.terminate().succeeds();
    wait_for("the walsender to go", || rig.slot_count() == 0);
    let bridge = rig.spawn();
    wait_for("the temporary slot", || rig.slot_count() == 1);
    blocker.batch_execute("COMMIT").unwrap();
    bridge.wait_for_state("streaming");
}

#[test]
fn a_pooler_that_drops_the_replication_flag_is_named() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_postgres();
    proxy.hook(|_, bytes| {
        if let Some(at) = memchr::memmem::find(bytes, b"replication\0database\0") {
            bytes[at..at + 11].copy_from_slice(b"pooler.flag");
        }
        Verdict::Pass
    });
    rig.stops_with("postgres-setup", &["connection pooler", "Point it at Postgres itself"]);
}

#[test]
fn an_ipv6_address_is_reached_or_named() {
    let mut rig = Rig::new();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let proxy = has_ipv6.then(|| Proxy::start("::1", &[rig.pg.port], false));
    let port = proxy.as_ref().map_or(rig.pg.port, Proxy::port);
    rig.file.url = format!("postgres://postgres@[::1]:{port}/postgres");
    let expected =
        if has_ipv6 { ": ok".to_owned() } else { format!("could not connect to Postgres at [::1]:{port}") };
    rig.command("check", &[]).says(&[&expected]);
}

#[test]
fn a_server_that_is_not_postgres_or_not_kafka_is_no_panic() {
    let mut rig = Rig::new();
    (rig.file.url, rig.file.brokers) =
        (format!("postgres://u@{}/d", rig.kafka.brokers()), format!("127.0.0.1:{}", rig.pg.port));
    rig.command("check", &[]).exits(1).says(&["could not connect to Postgres", "could not reach Kafka"]);
}

#[test]
fn a_stream_abort_that_was_not_asked_for_is_passed_over() {
    let mut rig = Rig::new();
    let (proxy, (sent, injected)) = (rig.proxy_postgres(), mpsc::channel());
    let bridge = rig.start();
    proxy.hook(move |what, bytes| {
        if what == Api::Response(0)
            && bytes.len() > 30
            && (bytes[0], bytes[5], bytes[30]) == (b'd', b'w', b'B')
        {
            let abort = [b"d\0\0\0\x26w".as_slice(), &[0; 24], b"A", &[0; 8]].concat();
            bytes.splice(..0, abort);
            sent.send(()).unwrap();
        }
        Verdict::Pass
    });
    wait_for("an abort to be injected", || {
        rig.insert(1);
        injected.try_recv().is_ok()
    });
    rig.wait_for_exactly_once();
    assert!(!bridge.log().contains("WARN"));
}

/// Puts a proxy in front of Postgres that replaces `from` with `to`, of the same length, in what Outfall sends.
fn rewrite_requests(rig: &mut Rig, from: &'static [u8], to: &'static [u8]) -> Proxy {
    let proxy = rig.proxy_postgres();
    proxy.hook(move |_, bytes| {
        if let Some(start) = memchr::memmem::find(bytes, from) {
            bytes[start..start + from.len()].copy_from_slice(to);
        }
        Verdict::Pass
    });
    proxy
}

/// Postgres quotes an unknown parameter's name, so it refuses this login with the words that PgBouncer uses.
#[test]
fn a_pooler_that_refuses_the_replication_flag_is_named() {
    let mut rig = Rig::new();
    let _proxy = rewrite_requests(&mut rig, b"replication\0database\0", b"startup parameter\0on\0");
    rig.stops_with("postgres-setup", &["connection pooler", "Point it at Postgres itself"]);
}

#[test]
fn a_server_that_lacks_a_setting_of_postgres_14_is_too_old() {
    let mut rig = Rig::new();
    let _proxy = rewrite_requests(&mut rig, b"idle_session_timeout", b"some_unknown_setting");
    rig.stops_with("postgres-setup", &["older than Postgres 14", "Upgrade Postgres"]);
}
