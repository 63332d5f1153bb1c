//! Delivery when a broker is slow or has forgotten the producer, and when the Kafka client is short of CPU.

use std::sync::mpsc;
use std::time::Duration;

use crate::rig::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Commits `transactions` transactions of `rows` events each. An event has 1 KB of random data.
fn insert_random_events(rig: &Rig, transactions: usize, rows: usize) {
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

/// Asserts that the log has no fault. Every fault is logged with its code.
#[track_caller]
fn assert_no_failed_run(bridge: &Bridge) {
    let log = bridge.log();
    assert!(!log.contains("code=\""), "{log}");
}

#[test]
fn a_produce_quota_slows_commits_but_causes_no_timeout() {
    const ROWS: usize = 5000;
    let kafka = Kafka::cluster(1);
    kafka.set_produce_quota(Some(60_000));
    // Each case is a delivery mode, a number of Postgres transactions, and whether the rows are backfilled.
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
        insert_random_events(&rig, transactions, ROWS / transactions);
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

/// Replaces the first `from` in the message with `to`, which must have the same length.
/// Returns whether the message contained `from`.
fn replace_in_message(message: &mut [u8], from: &str, to: &str) -> bool {
    let Some(start) = memchr::memmem::find(message, from.as_bytes()) else {
        return false;
    };
    message[start..start + to.len()].copy_from_slice(to.as_bytes());
    true
}

/// Makes the broker answer the next produce request for `topic` with "unknown topic".
///
/// The proxy changes the topic's name in the request, and changes it back in the response.
/// The returned channel receives a message when that response passes.
fn fail_one_request(proxy: &Proxy, topic: String) -> mpsc::Receiver<()> {
    let unknown_topic = topic.to_uppercase();
    let (failure_sender, failure) = mpsc::channel();
    let mut has_changed_request = false;
    proxy.set_hook(move |api, message| {
        if api == Api::Request(Api::PRODUCE) && !has_changed_request {
            has_changed_request = replace_in_message(message, &topic, &unknown_topic);
        } else if api == Api::Response(Api::PRODUCE) && replace_in_message(message, &unknown_topic, &topic) {
            failure_sender.send(()).unwrap();
        }
        Verdict::Pass
    });
    failure
}

/// A broker that has forgotten a producer accepts any sequence number from it. So if the first request
/// fails, a second request that is already in flight could overtake it.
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
        // The delay gives the producer time to send a second request before the first is answered.
        proxy.set(NetworkCondition::Delay(Duration::from_millis(20)));
        rig.pg.execute("INSERT INTO outbox SELECT FROM generate_series(1, 3)");
        failure.recv_timeout(TIMEOUT).unwrap();
        wait_for("the events", || bridge.published() == 4);
        rig.assert_exactly_once();
    }
    kafka.stop(0, libc::SIGKILL);
}

/// Returns the ids and names of the bridge's threads.
fn threads(bridge: &Bridge) -> Vec<(i32, String)> {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", bridge.pid())).unwrap();
    let describe = |task: std::fs::DirEntry| {
        let name = std::fs::read_to_string(task.path().join("comm")).ok()?;
        Some((task.file_name().to_str()?.parse().ok()?, name.trim().to_owned()))
    };
    tasks.flatten().filter_map(describe).collect()
}

/// Pins the bridge to one core, and lets the thread `last` run only when the others are idle.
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

/// Suspends one thread of the bridge for `pause`. Returns as soon as the thread is suspended.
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
fn a_commit_counts_only_after_the_broker_answers_even_if_the_client_is_short_of_cpu() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    rig.insert(1);
    wait_for("the first event", || bridge.published() == 1);

    // Each librdkafka client has one thread named `rdk:main`. The producer's is the one to slow down.
    let mut main_threads = Vec::new();
    wait_for("the producer to be the only Kafka client", || {
        main_threads = threads(&bridge).into_iter().filter(|(_, name)| name == "rdk:main").collect();
        main_threads.len() == 1
    });
    let main_thread = main_threads[0].0;
    schedule_last(&bridge, main_thread);

    // The proxy suspends that thread just before each commit of an event. It then holds the commit
    // request until the test releases it.
    let (commit_sender, held_commits) = mpsc::channel();
    let (release, released) = mpsc::channel();
    let topic = rig.topic("account");
    let mut has_uncommitted_event = false;
    proxy.set_hook(move |api, message| {
        if api == Api::Response(Api::PRODUCE) && memchr::memmem::find(message, topic.as_bytes()).is_some() {
            has_uncommitted_event = true;
            pause_thread(main_thread, Duration::from_millis(300));
        } else if api == Api::Request(Api::END_TXN) && std::mem::take(&mut has_uncommitted_event) {
            let _ = commit_sender.send(());
            let _ = released.recv();
        }
        Verdict::Pass
    });
    for published in 1..6 {
        rig.insert(1);
        held_commits.recv_timeout(TIMEOUT).unwrap();
        assert_eq!(bridge.published(), published, "a commit was counted before the broker had seen it");
        release.send(()).unwrap();
        wait_for("the commit", || {
            assert_no_failed_run(&bridge);
            bridge.published() == published + 1
        });
    }
    rig.assert_exactly_once();
}
