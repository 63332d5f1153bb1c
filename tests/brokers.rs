//! Brokers that are slow or forget a producer, and a Kafka client that is short of CPU.

use std::sync::mpsc;
use std::time::Duration;

use crate::rig::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// Inserts events of 1 KB that do not compress.
fn insert_noise(rig: &Rig, transactions: usize, rows: usize) {
    let insert = format!(
        "BEGIN;
         INSERT INTO outbox (aggregateid, payload)
         SELECT 'k' || n % 7, (SELECT to_jsonb(encode(string_agg(sha512((random() + n + part)::text::bytea), ''), 'base64'))
                               FROM generate_series(1, 12) part)
         FROM generate_series(1, {rows}) n;
         COMMIT;"
    );
    rig.pg.execute(&insert.repeat(transactions));
}

#[track_caller]
fn assert_no_failed_run(bridge: &Bridge) {
    let log = bridge.log();
    assert!(!log.contains("code=\""), "{log}");
}

#[test]
fn a_produce_quota_slows_commits_and_times_none_out() {
    const ROWS: usize = 5000;
    let kafka = Kafka::cluster(1);
    kafka.set_produce_quota(Some(60_000));
    // Each case: the mode, the number of Postgres transactions, and whether they predate the slot.
    let cases = [("", 500, false), (AT_LEAST_ONCE, 500, false), ("", 1, false), ("", 1, true)];
    let rigs = cases.map(|(mode, transactions, is_backfill)| {
        let mut rig = Rig::on(Postgres::new(&[]), kafka);
        // Each client id has a quota of its own.
        rig.file.kafka = format!("{mode}\nproperties.'client.id' = '{}'", rig.name);
        if is_backfill {
            rig.file.outbox = "backfill = true".into();
        } else {
            rig.catch_up();
        }
        insert_noise(&rig, transactions, ROWS / transactions);
        rig
    });
    let bridges = rigs.each_ref().map(Rig::spawn);
    // The broker lets the first 600 KB through at full speed.
    for bridge in &bridges {
        wait_for("commits well beyond the first burst", || {
            assert_no_failed_run(bridge);
            bridge.published() >= 1000
        });
        assert!(bridge.published() < ROWS as u64, "the quota is not in force");
    }
    kafka.set_produce_quota(None);
    for (rig, bridge) in rigs.iter().zip(&bridges) {
        wait_for("the rest", || bridge.published() == ROWS as u64);
        assert_no_failed_run(bridge);
        rig.assert_exactly_once();
    }
    drop(bridges);
    kafka.stop(0, libc::SIGKILL);
}

/// Replaces `from` with `to`, which has the same length. Returns whether the message held it.
fn replace(message: &mut [u8], from: &str, to: &str) -> bool {
    let found = memchr::memmem::find(message, from.as_bytes());
    found.inspect(|at| message[*at..][..to.len()].copy_from_slice(to.as_bytes())).is_some()
}

/// Has the broker answer the next request for `topic` as one that has yet to hear of the topic.
fn fail_one_request(proxy: &Proxy, topic: String) -> mpsc::Receiver<()> {
    let unknown = topic.to_uppercase();
    let (failed, failure) = mpsc::channel();
    let mut is_done = false;
    proxy.hook(move |what, message| {
        if what == Api::Request(Api::PRODUCE) && !is_done {
            is_done = replace(message, &topic, &unknown);
        } else if what == Api::Response(Api::PRODUCE) && replace(message, &unknown, &topic) {
            failed.send(()).unwrap();
        }
        Verdict::Pass
    });
    failure
}

#[test]
fn a_broker_that_has_forgotten_the_producer_loses_and_reorders_nothing() {
    let settings = ["producer.id.expiration.ms=2000", "producer.id.expiration.check.interval.ms=100"];
    let kafka = Kafka::custom(1, |_, _, _| settings.map(String::from).into());
    for mode in ["", AT_LEAST_ONCE] {
        let mut rig = Rig::on(Postgres::new(&[]), kafka);
        rig.file.kafka = format!("{mode}\nproperties.'batch.num.messages' = 1");
        let proxy = rig.proxy_kafka();
        let bridge = rig.start();
        let topic = rig.topic("account");
        rig.pg.execute("INSERT INTO outbox DEFAULT VALUES");
        let partition = rig.wait_for_records(1)[0].partition;
        wait_for("the broker to forget the producer", || kafka.known_producers(&topic, partition) == 0);
        let failure = fail_one_request(&proxy, topic);
        // The delay gives a second request the time to leave before the first is answered.
        proxy.set(Weather::Delay(Duration::from_millis(20)));
        rig.pg.execute("INSERT INTO outbox SELECT FROM generate_series(1, 3)");
        failure.recv_timeout(PATIENCE).unwrap();
        wait_for("the events", || bridge.published() == 4);
        rig.assert_exactly_once();
    }
    kafka.stop(0, libc::SIGKILL);
}

/// The ids and names of the bridge's threads.
fn threads(bridge: &Bridge) -> Vec<(i32, String)> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", bridge.pid())).unwrap();
    let describe = |task: std::fs::DirEntry| {
        let name = std::fs::read_to_string(task.path().join("comm")).ok()?;
        Some((task.file_name().to_str()?.parse().ok()?, name.trim().to_owned()))
    };
    tasks.flatten().filter_map(describe).collect()
}

/// Puts the bridge on one core, where every other thread goes before `last`.
fn schedule_last(bridge: &Bridge, last: i32) {
    // SAFETY: an empty set is all zeros, and each pointer is to a live value of the size given.
    unsafe {
        let mut core = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut core);
        for (thread, _) in threads(bridge) {
            libc::sched_setaffinity(thread, size_of::<libc::cpu_set_t>(), &core);
        }
        assert_eq!(libc::sched_setscheduler(last, libc::SCHED_IDLE, &std::mem::zeroed()), 0);
    }
}

/// Stops one thread of the bridge, and returns. The thread goes on after `pause`.
fn pause_thread(thread: i32, pause: Duration) {
    let (stopped, has_stopped) = mpsc::channel();
    // SAFETY: these requests take no address, and `waitpid` accepts a null status.
    std::thread::spawn(move || unsafe {
        assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize), 0);
        libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize);
        libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL);
        stopped.send(()).unwrap();
        std::thread::sleep(pause);
        libc::ptrace(libc::PTRACE_DETACH, thread, 0usize, 0usize);
    });
    has_stopped.recv().unwrap();
}

#[test]
fn a_commit_counts_only_once_the_broker_has_answered_however_starved_the_client_is() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);
    let mut main_threads = Vec::new();
    wait_for("the producer to be the only Kafka client", || {
        main_threads = threads(&bridge).into_iter().filter(|(_, name)| name == "rdk:main").collect();
        main_threads.len() == 1
    });
    let main_thread = main_threads[0].0;
    schedule_last(&bridge, main_thread);

    // The thread stops just before each commit of an event. The proxy holds the commit request until it is released.
    let (arrived, arrivals) = mpsc::channel();
    let (release, released) = mpsc::channel();
    let topic = rig.topic("account");
    let mut has_event = false;
    proxy.hook(move |what, message| {
        if what == Api::Response(Api::PRODUCE) && memchr::memmem::find(message, topic.as_bytes()).is_some() {
            has_event = true;
            pause_thread(main_thread, Duration::from_millis(300));
        } else if what == Api::Request(Api::END_TXN) && std::mem::take(&mut has_event) {
            let _ = arrived.send(());
            let _ = released.recv();
        }
        Verdict::Pass
    });
    for published in 1..6 {
        rig.insert(1);
        arrivals.recv_timeout(PATIENCE).unwrap();
        assert_eq!(bridge.published(), published, "a commit was counted before the broker had seen it");
        release.send(()).unwrap();
        wait_for("the commit", || {
            assert_no_failed_run(&bridge);
            bridge.published() == published + 1
        });
    }
    rig.assert_exactly_once();
}
