//! From a row's insert, which commits at once, to its receipt by a `read_committed` consumer.

use std::time::{Duration, Instant, SystemTime};

use rdkafka::Message;
use rdkafka::consumer::BaseConsumer;

use crate::backlog::{self, Backlog, PARTITIONS, TIMEOUT, USUAL, follower};
use crate::debezium::{self, Tuning, Worker};
use crate::report::{Report, Sample, rounds, short};
use crate::rig::Rig;

const READERS: [(&str, Option<Tuning>); 3] =
    [("Outfall", None), ("Debezium, tuned", Some(debezium::FOR_LATENCY)), ("Debezium, defaults", Some(&[]))];
/// Events a second, and for how many seconds in each round.
const LOADS: [(u32, u32); 2] = [(10, 20), (500, 10)];
const WARM_UP: (u32, u32) = (1000, 30);

pub fn compare(report: &mut Report) {
    let mut rig = backlog::rig();
    rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
    let (worker, stem) = (Worker::start(rig.kafka), rig.name.clone());
    let mut all: [[Vec<Sample>; 2]; 3] = Default::default();
    for number in 0..READERS.len() * (rounds(3) + 1) {
        let (round, at) = (number / READERS.len(), (number + number / READERS.len()) % READERS.len());
        rig.name = format!("{stem}_{number}");
        let loads = if round == 0 {
            vec![if at < 2 { WARM_UP } else { (500, 1) }]
        } else {
            [&[(500, 2)], &LOADS[..]].concat()
        };
        for (load, sample) in measure(&rig, &worker, READERS[at].1, &loads).into_iter().skip(1).enumerate() {
            eprintln!(
                "round {round}: {} at {}/s: p50 {:.1} ms, p99 {:.1} ms",
                READERS[at].0,
                LOADS[load].0,
                sample.median(),
                sample.quantile(0.99)
            );
            all[at][load].push(sample);
        }
    }
    report.row(["Events a second", "Reader", "p50, ms", "p99, ms", "Slowest"]);
    for (load, (rate, _)) in LOADS.iter().enumerate() {
        let of = |at: usize, share| Sample(all[at][load].iter().map(|round| round.quantile(share)).collect());
        for (at, (name, _)) in READERS.iter().enumerate() {
            report.row([
                &rate.to_string(),
                *name,
                &of(at, 0.5).spread(),
                &of(at, 0.99).spread(),
                &short(of(at, 1.0).quantile(1.0)),
            ]);
        }
        for (name, share, target) in [("p50", 0.5, 0.5), ("p99", 0.99, 1.0)] {
            report.at_most(
                &format!("{name} at {rate} a second, over tuned Debezium's"),
                of(0, share).median() / of(1, share).median(),
                target,
            );
        }
    }
}

/// With a new connector, which is the only one that runs.
fn measure(rig: &Rig, worker: &Worker, tuning: Option<Tuning>, loads: &[(u32, u32)]) -> Vec<Sample> {
    let topics = [rig.topic("account")];
    rig.kafka.create_topics(&topics, PARTITIONS);
    rig.pg.execute("TRUNCATE outbox");
    let bridge = tuning.is_none().then(|| rig.start());
    tuning.inspect(|tuning| worker.add(&rig.name, &rig.pg, "shared", tuning));
    let consumer = follower(rig.kafka, &topics, PARTITIONS, false);
    let samples =
        loads.iter().map(|(rate, seconds)| under_load(rig, &consumer, *rate, rate * seconds)).collect();
    if bridge.map(|bridge| bridge.terminate().succeeds()).is_none() {
        worker.stop(&rig.name, &rig.pg);
    }
    backlog::assert_complete(rig);
    samples
}

/// In milliseconds. Events come at random, as independent users' do, and never wait for the reader.
fn under_load(rig: &Rig, consumer: &BaseConsumer, rate: u32, count: u32) -> Sample {
    let (mut client, mut random) = (rig.pg.client(), fastrand::Rng::with_seed(7));
    let insert = client.prepare(&Backlog { rows_per_transaction: 1, ..USUAL }.insert()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut due = Instant::now();
            for _ in 0..count {
                due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / f64::from(rate));
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                client.execute(&insert, &[]).unwrap();
            }
        });
        let delay = |_| {
            let record = consumer.poll(TIMEOUT).expect("a record").unwrap();
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            let payload: serde_json::Value = serde_json::from_slice(record.payload().unwrap()).unwrap();
            1000.0 * (now - payload["at"].as_f64().unwrap())
        };
        Sample((0..count).map(delay).collect())
    })
}
