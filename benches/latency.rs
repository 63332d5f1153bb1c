//! The time from an insert, which commits immediately, until a `read_committed` consumer receives the event.

use std::time::{Duration, Instant, SystemTime};

use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;

use crate::backlog::{self, Backlog, PARTITIONS, TIMEOUT, USUAL, follower};
use crate::debezium::{self, DEFAULT_HEAP_MB, Worker};
use crate::report::{Report, Sample, rounds, short};
use crate::rig::{Kafka, Rig};
use crate::turns;

/// Every topic has a replica on each broker, and a write needs two of them.
const BROKERS: usize = 3;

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
/// Each new connector gets this load first, which is not counted.
const LEAD_IN: Load = Load { events_per_second: 500, seconds: 2 };
/// A quantile has a target only if this many events of a round lie above it. With fewer, it is mostly chance.
const MIN_SLOWER_EVENTS: f64 = 10.0;

/// A program that publishes the events.
#[derive(Clone, Copy)]
enum Reader<'a> {
    Outfall,
    /// The build of Outfall that `BENCH_BASELINE` names.
    Baseline,
    Debezium(&'a Worker),
}

/// One reader's latencies in each round, for each load.
type Latencies = [Vec<Sample>; LOADS.len()];

pub fn compare(report: &mut Report) {
    let mut rig = backlog::two_host_rig(Kafka::cluster(BROKERS));
    rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
    let worker = Worker::start(rig.kafka, DEFAULT_HEAP_MB);
    compare_with(report, &mut rig, ("tuned Debezium", Reader::Debezium(&worker)), 0.5);
    drop(worker);
    stop_brokers(rig.kafka);
}

/// Compares this build with another, to show what a change does to the latency.
pub fn against_baseline(report: &mut Report) {
    let mut rig = backlog::two_host_rig(Kafka::cluster(BROKERS));
    compare_with(report, &mut rig, ("the baseline", Reader::Baseline), 1.2);
    stop_brokers(rig.kafka);
}

/// Idle brokers would take CPU time from the next benchmark.
fn stop_brokers(kafka: &Kafka) {
    for node in 0..BROKERS {
        kafka.stop(node, libc::SIGKILL);
    }
}

/// Lets Outfall and the `other` reader take turns. `target` is for the ratios of their latencies.
fn compare_with(report: &mut Report, rig: &mut Rig, other: (&str, Reader<'_>), target: f64) {
    let readers = [("Outfall", Reader::Outfall), other];
    let base_name = rig.name.clone();
    let mut latencies = [Latencies::default(), Latencies::default()];
    for turn in turns::order(readers.len(), rounds(3)) {
        let (name, reader) = readers[turn.reader];
        rig.name = format!("{base_name}_{}", turn.number);
        if turn.round == 0 {
            measure(rig, reader, &[WARM_UP]);
            continue;
        }
        let samples = measure(rig, reader, &[&[LEAD_IN], &LOADS[..]].concat());
        for (load, sample) in samples.into_iter().skip(1).enumerate() {
            eprintln!(
                "round {}: {name} at {}/s: p50 {:.1} ms, p99 {:.1} ms",
                turn.round,
                LOADS[load].events_per_second,
                sample.median(),
                sample.quantile(0.99)
            );
            latencies[turn.reader][load].push(sample);
        }
    }
    add_to_report(report, readers.map(|(name, _)| name), &latencies, target);
}

fn add_to_report(report: &mut Report, names: [&str; 2], latencies: &[Latencies; 2], target: f64) {
    report.row(["Events a second", "Reader", "p50, ms", "p99, ms", "Slowest, ms"]);
    for (load, Load { events_per_second, seconds }) in LOADS.iter().enumerate() {
        let quantile_by_round = |reader: usize, share| {
            Sample(latencies[reader][load].iter().map(|round| round.quantile(share)).collect())
        };
        for (reader, name) in names.iter().enumerate() {
            report.row([
                &events_per_second.to_string(),
                *name,
                &quantile_by_round(reader, 0.5).spread(),
                &quantile_by_round(reader, 0.99).spread(),
                &short(quantile_by_round(reader, 1.0).quantile(1.0)),
            ]);
        }
        for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
            let slower_events = f64::from(events_per_second * seconds) * (1.0 - share);
            if slower_events < MIN_SLOWER_EVENTS {
                continue;
            }
            let [ours, theirs] = [0, 1].map(|reader| quantile_by_round(reader, share).median());
            let label = format!("{name} at {events_per_second} events a second relative to {}", names[1]);
            report.at_most(&label, ours / theirs, target);
        }
    }
}

/// Starts a new connector, applies each load in turn, and stops the connector. No other connector is running.
///
/// Returns the latencies under each load.
fn measure(rig: &mut Rig, reader: Reader<'_>, loads: &[Load]) -> Vec<Sample> {
    let topics = [rig.topic("account")];
    rig.kafka.create_topics(&topics, PARTITIONS);
    rig.pg.execute("TRUNCATE outbox");
    rig.binary = matches!(reader, Reader::Baseline).then(turns::baseline_binary);
    let bridge = match reader {
        Reader::Outfall | Reader::Baseline => Some(rig.start()),
        Reader::Debezium(worker) => {
            worker.add(&rig.name, &rig.pg, "shared", debezium::FOR_LATENCY);
            None
        }
    };
    let consumer = follower(rig.kafka, &topics, PARTITIONS, false);
    let samples = loads.iter().map(|load| latencies_under(rig, &consumer, *load)).collect();
    if let Some(bridge) = bridge {
        bridge.terminate().succeeds();
    } else if let Reader::Debezium(worker) = reader {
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
