//! Network trouble on the way to Postgres or Kafka: outages, half-open sockets and lost replies.

use std::sync::mpsc;
use std::time::Duration;

use crate::rig::*;

const SHORT_TIMEOUT: &str = "properties.'transaction.timeout.ms' = 3000";
/// With these settings, no Kafka timeout ends the run while a test waits.
const LONG_TIMEOUTS: &str =
    "properties = { 'transaction.timeout.ms' = 600000, 'socket.timeout.ms' = 300000 }";

/// Inserts about 40 MB of events, which is enough to fill the reader's queue and the replication socket.
fn insert_backlog(rig: &Rig) {
    for _ in 0..40 {
        rig.pg.execute(
            "INSERT INTO outbox (payload) SELECT to_jsonb(repeat('x', 1000)) FROM generate_series(1, 1000)",
        );
    }
}

/// Waits until the walsender is blocked, because Outfall has stopped reading from the socket.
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
    let walsender = rig.slot_column("active_pid");
    let lsn_before_stall = rig.pg.text("SELECT pg_current_wal_lsn()");
    proxy.set(NetworkCondition::BlackHole);
    insert_backlog(&rig);
    wait_for_back_pressure(&rig);

    // Outfall must keep sending status updates for three times `wal_sender_timeout`.
    let since = rig.pg.text("SELECT now()");
    let sql =
        format!("SELECT count(*) FROM pg_stat_replication WHERE reply_time > '{since}'::timestamptz + '6s'");
    wait_for("status updates over three time-outs", || rig.pg.number(&sql) == 1);
    assert_eq!(rig.slot_column("active_pid"), walsender);
    assert_eq!(rig.slot_column(&format!("confirmed_flush_lsn <= '{lsn_before_stall}'")), "true");

    drop(bridge);
    proxy.set(NetworkCondition::Normal);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_kafka_outage_longer_than_every_timeout_loses_nothing() {
    for mode in ["", CHECKPOINTS_IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.kafka = format!("{mode}\n{SHORT_TIMEOUT}");
        let proxy = rig.proxy_kafka();
        let bridge = rig.start();
        rig.insert(10);
        wait_for("the first events", || bridge.published() == 10);
        proxy.set(NetworkCondition::Refuse);
        proxy.reset();
        rig.insert(10);
        wait_for("a second failed run", || {
            bridge.metric("outfall_faults_total", "kafka-unavailable") >= Some(2.0)
        });
        assert_eq!(bridge.published(), 10);
        assert_eq!(bridge.get("/health/ready").unwrap().0, 503);
        assert_eq!(bridge.get("/health/live").unwrap().0, 200);
        proxy.set(NetworkCondition::Normal);
        rig.wait_for_exactly_once();
    }
}

#[test]
fn lost_replies_repeat_nothing() {
    for (mode, api) in [("", Api::PRODUCE), (AT_LEAST_ONCE, Api::PRODUCE), ("", Api::END_TXN)] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        let proxy = rig.proxy_kafka();
        let (cut, cuts) = mpsc::channel();
        let mut replies = 0;
        let _bridge = rig.start();
        // The proxy cuts the connection in place of every fifth reply, until `cuts` is dropped.
        proxy.set_hook(move |message, _| {
            let is_reply = message == Api::Response(api);
            replies += usize::from(is_reply);
            if is_reply && replies % 5 == 0 && cut.send(()).is_ok() { Verdict::Cut } else { Verdict::Pass }
        });
        let writers = Writers::start(&rig);
        for _ in 0..4 {
            cuts.recv_timeout(Duration::from_secs(60)).unwrap();
        }
        drop(cuts);
        drop(writers);
        rig.wait_for_exactly_once();
    }
}

#[test]
fn a_commit_request_that_arrives_late_cannot_end_the_next_transaction() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    rig.catch_up();
    let (release, held) = mpsc::channel();
    let (answered, answer) = mpsc::channel();
    let mut held = Some(held);
    // The proxy holds back the first commit request and closes its connection, so librdkafka sends a second copy.
    proxy.set_hook(move |message, _| {
        if message == Api::Response(Api::END_TXN) {
            let _ = answered.send(());
        }
        match held.take_if(|_| message == Api::Request(Api::END_TXN)) {
            Some(held) => Verdict::Hold(held),
            None => Verdict::Pass,
        }
    });
    rig.insert(5);
    // The worker freezes after it has written the second transaction's events, and before their checkpoint.
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-events:2")]);
    answer.recv_timeout(Duration::from_secs(60)).unwrap();
    rig.insert(5);
    bridge.wait_until_frozen();
    // The first copy of the commit request reaches the broker while the second transaction is open.
    release.send(()).unwrap();
    answer.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(bridge.log().contains("went unanswered"));
    drop(bridge);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn the_first_request_to_a_partition_is_answered_before_a_second_is_sent() {
    let mut rig = Rig::new();
    rig.file.kafka =
        format!("{CHECKPOINTS_IN_POSTGRES}\nproperties = {{ 'batch.num.messages' = 10, 'linger.ms' = 0 }}");
    let proxy = rig.proxy_kafka();
    let (seen, order) = mpsc::channel();
    rig.catch_up();
    proxy.set_hook(move |message, _| {
        seen.send(message).unwrap();
        Verdict::Pass
    });
    proxy.set(NetworkCondition::Delay(Duration::from_millis(20)));
    rig.pg.execute("INSERT INTO outbox SELECT FROM generate_series(1, 200)");
    rig.catch_up();
    let request_then_reply = [Api::Request(Api::PRODUCE), Api::Response(Api::PRODUCE)];
    let first_two: Vec<_> =
        order.try_iter().filter(|message| request_then_reply.contains(message)).take(2).collect();
    assert_eq!(first_two, request_then_reply);
    rig.assert_exactly_once();
}

#[test]
fn postgres_can_always_shut_down() {
    // Each case has the delivery mode, whether Kafka is cut off, whether the replication socket is full, and the
    // signal for Postgres. SIGINT asks for a fast shutdown, and SIGTERM for a smart one.
    let cases = [
        ("", false, false, libc::SIGINT),
        (CHECKPOINTS_IN_POSTGRES, false, false, libc::SIGINT),
        (CHECKPOINTS_IN_POSTGRES, false, false, libc::SIGTERM),
        ("", true, false, libc::SIGINT),
        ("", true, true, libc::SIGINT),
    ];
    for (mode, is_cut_off, is_full, signal) in cases {
        let mut rig = Rig::new();
        rig.file.kafka = format!("{mode}\n{LONG_TIMEOUTS}");
        let proxy = rig.proxy_kafka();
        let bridge = rig.start();
        let standby_worker = rig.spawn();
        standby_worker.wait_for_state("standby");
        rig.insert(5);
        wait_for("the first events", || bridge.published() == 5);
        if is_cut_off {
            proxy.set(NetworkCondition::BlackHole);
        }
        rig.pg.execute("INSERT INTO outbox DEFAULT VALUES; CREATE TABLE noise AS SELECT 1");
        if is_full {
            insert_backlog(&rig);
            wait_for_back_pressure(&rig);
        }
        rig.pg.shut_down(signal);
        assert!(!rig.pg.log().contains("replication timeout"), "Postgres had to give up on the bridge");
        proxy.set(NetworkCondition::Normal);
        rig.pg.start();
        rig.insert(5);
        wait_for("every row", || rig.findings().missing == 0);
        // At-least-once delivery may repeat events.
        assert!(mode == CHECKPOINTS_IN_POSTGRES || rig.findings() == Findings::default());
    }
}

#[test]
fn a_flood_of_keepalives_gets_a_limited_number_of_replies() {
    let mut rig = Rig::new();
    let kafka = rig.proxy_kafka();
    let postgres = rig.proxy_postgres();
    let (sent, replies) = mpsc::channel();
    let _bridge = rig.start();
    // Let the start finish first. A run that is still opening its connections would end at the shutdown.
    rig.insert(1);
    rig.wait_for_exactly_once();
    kafka.set(NetworkCondition::BlackHole);
    rig.insert(1);
    // Outfall's status updates are CopyData messages, whose tag is `d`.
    postgres.set_hook(move |message, bytes| {
        if message == Api::Request(0) && bytes.starts_with(b"d") {
            sent.send(()).unwrap();
        }
        Verdict::Pass
    });
    // A walsender that is shutting down asks for a reply again and again, until its last position is confirmed.
    rig.pg.stop();
    let count = replies.try_iter().count();
    assert!((1..300).contains(&count), "{count} replies");
}

#[test]
fn a_half_open_stream_fails_the_readiness_check_and_is_replaced() {
    let mut rig = Rig::with(&["wal_sender_timeout = 15s"]);
    let proxy = rig.proxy_postgres();
    let bridge = rig.start();
    // Let the start finish first. A run that is still opening its connections would fail with another fault.
    rig.insert(1);
    rig.wait_for_exactly_once();
    proxy.leave_half_open();
    rig.insert(5);
    wait_for("health to turn red while the stream seems open", || {
        bridge.get("/health/ready").is_some_and(|(code, body)| code == 503 && body.contains("streaming"))
    });
    bridge.wait_for_log("no answer in 15 s");
    rig.wait_for_exactly_once();
}

#[test]
fn a_connection_reset_ends_the_run_even_while_the_queue_is_full() {
    let mut rig = Rig::new();
    rig.file.kafka = LONG_TIMEOUTS.into();
    let kafka = rig.proxy_kafka();
    let postgres = rig.proxy_postgres();
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);
    kafka.set(NetworkCondition::BlackHole);
    insert_backlog(&rig);
    wait_for_back_pressure(&rig);
    postgres.leave_half_open();
    postgres.reset();
    bridge.wait_for_log("could not report to Postgres");
    kafka.set(NetworkCondition::Normal);
    rig.pg.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    rig.wait_for_exactly_once();
}

#[test]
fn a_stop_during_an_outage_does_not_hang() {
    let mut rig = Rig::new();
    rig.file.kafka = LONG_TIMEOUTS.into();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    proxy.set(NetworkCondition::BlackHole);
    insert_backlog(&rig);
    bridge.terminate().succeeds();
    proxy.set(NetworkCondition::Normal);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_first_start_behind_an_open_transaction_names_it_and_leaves_nothing_when_stopped() {
    let rig = Rig::new();
    let mut blocker = rig.pg.client();
    let pid: i32 = blocker.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    // Postgres cannot finish creating a slot while a transaction that has an id is open.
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
    proxy.set_hook(|_, bytes| {
        if let Some(start) = memchr::memmem::find(bytes, b"replication\0database\0") {
            // Postgres accepts any parameter with a dot in its name, and so opens an ordinary session.
            bytes[start..start + 11].copy_from_slice(b"pooler.flag");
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
fn a_server_that_is_not_postgres_or_not_kafka_causes_no_panic() {
    let mut rig = Rig::new();
    // The two addresses are swapped.
    rig.file.url = format!("postgres://u@{}/d", rig.kafka.brokers());
    rig.file.brokers = format!("127.0.0.1:{}", rig.pg.port);
    rig.command("check", &[]).exits(1).says(&["could not connect to Postgres", "could not reach Kafka"]);
}

#[test]
fn an_unexpected_stream_abort_message_is_skipped() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_postgres();
    let (sent, injected) = mpsc::channel();
    let bridge = rig.start();
    proxy.set_hook(move |message, bytes| {
        // A CopyData message (`d`) holds WAL data (`w`), which holds pgoutput's Begin (`B`) or Stream Abort (`A`).
        let starts_with_begin = bytes.len() > 30 && (bytes[0], bytes[5], bytes[30]) == (b'd', b'w', b'B');
        if message == Api::Response(0) && starts_with_begin {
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
    proxy.set_hook(move |_, bytes| {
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
