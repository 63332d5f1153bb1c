//! Measures how much of a broker's produce quota Outfall turns into committed events. Only payload bytes count.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::report::{Report, short};
use crate::rig::{AT_LEAST_ONCE, Bridge, Kafka, Postgres, Rig, wait_for, wait_within};

const QUOTA_BYTES_PER_SECOND: u32 = 60_000;
const EVENTS: u64 = 12_000;
const PAYLOAD_BYTES: u64 = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Load {
    SmallTransactions,
    OneTransaction,
    Backfill,
    /// The quota begins while a writer keeps the connector busy.
    FastAtFirst,
}

/// Each case's label, its lines for the `[kafka]` section, and its load.
const CASES: [(&str, &str, Load); 6] = [
    ("Exactly once", "", Load::SmallTransactions),
    ("At least once", AT_LEAST_ONCE, Load::SmallTransactions),
    ("One Postgres transaction", "", Load::OneTransaction),
    ("Backfill", "", Load::Backfill),
    ("Quota begins mid-run, exactly once", "", Load::FastAtFirst),
    ("Quota begins mid-run, at least once", AT_LEAST_ONCE, Load::FastAtFirst),
];

/// Inserts `transactions` transactions of `rows` rows each, with random payloads from the table `noise`.
///
/// A payload repeats only in a later call, which is too far away for compression to benefit.
fn insert(rig: &Rig, transactions: u64, rows: u64) {
    let transaction = |number| {
        let first = number * rows;
        format!(
            "BEGIN; INSERT INTO outbox (aggregateid, payload)
             SELECT 'k' || n % 7, payload FROM noise WHERE n > {first} AND n <= {first} + {rows}; COMMIT;"
        )
    };
    rig.pg.execute(&(0..transactions).map(transaction).collect::<String>());
}

/// Creates a case's database, and writes its backlog if it has one.
fn prepare(kafka: &'static Kafka, mode: &str, load: Load) -> Rig {
    let mut rig = Rig::on(Postgres::new(&[]), kafka);
    // Each client id has a quota of its own.
    rig.file.kafka = format!("{mode}\nproperties.'client.id' = '{}'", rig.name);
    rig.pg.execute(&format!(
        r"CREATE TABLE noise AS SELECT n, (
              SELECT to_jsonb(left(translate(encode(string_agg(sha512((random() + n + part)::text::bytea), ''), 'base64'), E'\n', ''), {PAYLOAD_BYTES} - 2))
              FROM generate_series(1, 12) part) AS payload
          FROM generate_series(1, {EVENTS}) n;
          CREATE INDEX ON noise (n)"
    ));
    if load == Load::Backfill {
        rig.file.outbox = "backfill = true".into();
    } else {
        rig.catch_up();
    }
    match load {
        Load::SmallTransactions => insert(&rig, EVENTS / 10, 10),
        Load::OneTransaction | Load::Backfill => insert(&rig, 1, EVENTS),
        Load::FastAtFirst => {}
    }
    rig
}

struct Measurement {
    seconds: f64,
    /// The number of faults in the worker's log.
    failed_runs: usize,
}

/// Times the publishing of `EVENTS` more events.
///
/// If a worker is already `running`, this inserts the events. Otherwise it starts a worker on the backlog.
fn measure(rig: &Rig, running: Option<Bridge>) -> Measurement {
    let began = Instant::now();
    let before = running.as_ref().map_or(0, Bridge::published);
    if running.is_some() {
        insert(rig, 12, EVENTS / 12);
    }
    let bridge = running.unwrap_or_else(|| rig.spawn());
    wait_within(Duration::from_secs(600), "the events", || bridge.published() >= before + EVENTS);
    Measurement {
        seconds: began.elapsed().as_secs_f64(),
        failed_runs: bridge.log().matches("code=\"").count(),
    }
}

pub fn share(report: &mut Report) {
    let kafka = Kafka::cluster(1);
    let rigs = CASES.map(|(_, mode, load)| (prepare(kafka, mode, load), load));
    let running = rigs.each_ref().map(|(rig, load)| (*load == Load::FastAtFirst).then(|| rig.start()));
    // Keep the running workers busy at full speed until the quota is set.
    let has_quota = AtomicBool::new(false);
    thread::scope(|scope| {
        for (rig, _) in rigs.iter().filter(|(_, load)| *load == Load::FastAtFirst) {
            scope.spawn(|| {
                while !has_quota.load(SeqCst) {
                    insert(rig, 12, EVENTS / 12);
                }
            });
        }
        wait_for("a fast run", || running.iter().flatten().all(|bridge| bridge.published() > 3 * EVENTS));
        kafka.set_produce_quota(Some(QUOTA_BYTES_PER_SECOND));
        has_quota.store(true, SeqCst);
    });
    report.row(["Case", "Seconds", "Share of the quota", "Failed runs"]);
    // All cases run at the same time.
    thread::scope(|scope| {
        let mut measurements = Vec::new();
        for ((rig, _), running) in rigs.iter().zip(running) {
            measurements.push(scope.spawn(move || measure(rig, running)));
        }
        for ((name, ..), measurement) in CASES.iter().zip(measurements) {
            let Measurement { seconds, failed_runs } = measurement.join().unwrap();
            let share = (EVENTS * PAYLOAD_BYTES) as f64 / seconds / f64::from(QUOTA_BYTES_PER_SECOND);
            report.row([name.to_string(), short(seconds), short(share), failed_runs.to_string()]);
            report.at_least(&format!("{name}, share of the quota"), share, 0.8);
        }
    });
    kafka.stop(0, libc::SIGKILL);
}
