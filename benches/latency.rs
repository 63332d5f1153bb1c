//! The time from an insert, which commits immediately, until a `read_committed` consumer receives the event.

use std::time::{Duration, Instant, SystemTime};

use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;

use crate::backlog::{self, Backlog, PARTITIONS, TIMEOUT, USUAL, follower};
use crate::debezium::{self, Tuning, Worker};
use crate::report::{Report, Sample, rounds, short};
use crate::rig::Rig;
use crate::turns;

/// Each reader's name, and its tuning if it is Debezium.
const READERS: [(&str, Option<Tuning>); 3] =
    [("Outfall", None), ("Debezium, tuned", Some(debezium::FOR_LATENCY)), ("Debezium, defaults", Some(&[]))];
/// Indexes into `READERS`.
const OUTFALL: usize = 0;
const TUNED_DEBEZIUM: usize = 1;
const DEFAULT_DEBEZIUM: usize = 2;

#[derive(Clone, Copy)]
struct Load {
    events_per_second: u32,
    seconds: u32,
}

/// The loads that are measured in each round.
const LOADS: [Load; 2] =
    [Load { events_per_second: 10, seconds: 20 }, Load { events_per_second: 500, seconds: 10 }];
/// The only load of the first round, which is not counted.
const WARM_UP: Load = Load { events_per_second: 1000, seconds: 30 };
/// Debezium with its defaults runs in the same JVM as tuned Debezium, which has already warmed it up.
const SHORT_WARM_UP: Load = Load { events_per_second: 500, seconds: 1 };
/// Each new connector gets this load first, which is not counted.
const LEAD_IN: Load = Load { events_per_second: 500, seconds: 2 };

/// The latencies of each round, indexed by reader and then by load.
type Latencies = [[Vec<Sample>; LOADS.len()]; READERS.len()];

pub fn compare(report: &mut Report) {
    let mut rig = backlog::rig();
    rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
    let worker = Worker::start(rig.kafka);
    let base_name = rig.name.clone();
    let mut latencies = Latencies::default();
    for (number, reader) in turns::order(READERS.len(), rounds(3)) {
        let round = number / READERS.len();
        let (name, tuning) = READERS[reader];
        rig.name = format!("{base_name}_{number}");
        if round == 0 {
            let warm_up = if reader == DEFAULT_DEBEZIUM { SHORT_WARM_UP } else { WARM_UP };
            measure(&rig, &worker, tuning, &[warm_up]);
            continue;
        }
        let samples = measure(&rig, &worker, tuning, &[&[LEAD_IN], &LOADS[..]].concat());
        for (load, sample) in samples.into_iter().skip(1).enumerate() {
            eprintln!(
                "round {round}: {name} at {}/s: p50 {:.1} ms, p99 {:.1} ms",
                LOADS[load].events_per_second,
                sample.median(),
                sample.quantile(0.99)
            );
            latencies[reader][load].push(sample);
        }
    }
    add_to_report(report, &latencies);
}

fn add_to_report(report: &mut Report, latencies: &Latencies) {
    report.row(["Events a second", "Reader", "p50, ms", "p99, ms", "Slowest, ms"]);
    for (load, Load { events_per_second, .. }) in LOADS.iter().enumerate() {
        let quantile_by_round = |reader: usize, share| {
            Sample(latencies[reader][load].iter().map(|round| round.quantile(share)).collect())
        };
        for (reader, (name, _)) in READERS.iter().enumerate() {
            report.row([
                &events_per_second.to_string(),
                *name,
                &quantile_by_round(reader, 0.5).spread(),
                &quantile_by_round(reader, 0.99).spread(),
                &short(quantile_by_round(reader, 1.0).quantile(1.0)),
            ]);
        }
        for (name, share, target) in [("p50", 0.5, 0.5), ("p99", 0.99, 1.0)] {
            let ours = quantile_by_round(OUTFALL, share).median();
            let theirs = quantile_by_round(TUNED_DEBEZIUM, share).median();
            let label = format!("{name} at {events_per_second} events a second relative to tuned Debezium");
            report.at_most(&label, ours / theirs, target);
        }
    }
}

/// Starts a new connector, applies each load in turn, and stops the connector. No other connector is running.
///
/// The connector is Outfall's if `tuning` is `None`. Returns the latencies under each load.
fn measure(rig: &Rig, worker: &Worker, tuning: Option<Tuning>, loads: &[Load]) -> Vec<Sample> {
    let topics = [rig.topic("account")];
    rig.kafka.create_topics(&topics, PARTITIONS);
    rig.pg.execute("TRUNCATE outbox");
    let bridge = match tuning {
        None => Some(rig.start()),
        Some(tuning) => {
            worker.add(&rig.name, &rig.pg, "shared", tuning);
            None
        }
    };
    let consumer = follower(rig.kafka, &topics, PARTITIONS, false);
    let samples = loads.iter().map(|load| latencies_under(rig, &consumer, *load)).collect();
    if let Some(bridge) = bridge {
        bridge.terminate().succeeds();
    } else {
        worker.stop(&rig.name, &rig.pg);
    }
    backlog::assert_complete(rig);
    samples
}

/// Returns each event's latency in milliseconds.
///
/// The inserts come at random times, as those of independent users do. They never wait for the reader.
fn latencies_under(rig: &Rig, consumer: &BaseConsumer, load: Load) -> Sample {
    let count = load.events_per_second * load.seconds;
    let mut client = rig.pg.client();
    let mut random = fastrand::Rng::with_seed(7);
    let insert = client.prepare(&Backlog { rows_per_transaction: 1, ..USUAL }.insert()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut due = Instant::now();
            for _ in 0..count {
                // Exponentially distributed gaps make the inserts a Poisson process.
                let gap_seconds = -(1.0 - random.f64()).ln() / f64::from(load.events_per_second);
                due += Duration::from_secs_f64(gap_seconds);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                client.execute(&insert, &[]).unwrap();
            }
        });
        let next_latency = |_| {
            let record = consumer.poll(TIMEOUT).expect("a record").unwrap();
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            let payload: serde_json::Value = serde_json::from_slice(record.payload().unwrap()).unwrap();
            1000.0 * (now - payload["at"].as_f64().unwrap())
        };
        Sample((0..count).map(next_latency).collect())
    })
}
