//! Lets several readers take turns at the same work, and reports their figures. A reader is a program that reads
//! from Postgres, such as Outfall or Debezium.
//!
//! An extra first round warms up the JVMs and the page cache, and is not counted. A run ends when a consumer
//! receives the marker event, which is written after the backlog and has a topic of its own.

use rdkafka::consumer::BaseConsumer;

use crate::backlog::receive;
use crate::debezium::Worker;
use crate::meter::{Meter, Reading};
use crate::report::{Report, Sample};
use crate::rig::Rig;

/// One reader's readings from all counted rounds.
#[derive(Default)]
pub struct Figures {
    pub seconds: Sample,
    pub cpu_seconds: Sample,
    pub machine_seconds: Sample,
    pub memory_mb: Sample,
}

impl Figures {
    pub fn time_relative_to(&self, other: &Figures) -> f64 {
        self.seconds.median() / other.seconds.median()
    }
}

/// One run of one reader.
#[derive(Clone, Copy)]
pub struct Turn {
    /// How many turns come before this one.
    pub number: usize,
    /// Round zero is the warm-up.
    pub round: usize,
    /// The reader's index.
    pub reader: usize,
}

/// Yields every turn, including those of the warm-up round.
///
/// Each round starts with the next reader. For three readers, the order is 0 1 2, 1 2 0, 2 0 1, and so on.
pub fn order(readers: usize, rounds: usize) -> impl Iterator<Item = Turn> {
    (0..readers * (rounds + 1)).map(move |number| {
        let round = number / readers;
        Turn { number, round, reader: (number + round) % readers }
    })
}

/// Calls `run` with each turn of [`order`], adds a table to the report, and returns each reader's figures.
pub fn take<const N: usize>(
    report: &mut Report,
    names: [&str; N],
    rounds: usize,
    mut run: impl FnMut(Turn) -> Reading,
) -> [Figures; N] {
    let mut all_figures = names.map(|_| Figures::default());
    for turn @ Turn { round, reader, .. } in order(N, rounds) {
        // Flush the previous run's dirty pages now, so that writing them does not slow this run down.
        // SAFETY: `sync` takes no arguments and accesses no memory of this process.
        unsafe { libc::sync() };
        let Reading { seconds, cpu_seconds, machine_seconds, memory_mb } = run(turn);
        eprintln!(
            "round {round}: {}: {seconds:.2} s, {cpu_seconds:.2} of {machine_seconds:.2} CPU seconds, {memory_mb:.0} MB",
            names[reader]
        );
        if round > 0 {
            let figures = &mut all_figures[reader];
            figures.seconds.0.push(seconds);
            figures.cpu_seconds.0.push(cpu_seconds);
            figures.machine_seconds.0.push(machine_seconds);
            figures.memory_mb.0.push(memory_mb);
        }
    }
    report.row(["", "Seconds", "CPU seconds", "Whole-machine CPU seconds", "Peak MB"]);
    for (name, figures) in names.iter().zip(&all_figures) {
        report.row([
            name.to_string(),
            figures.seconds.spread(),
            figures.cpu_seconds.spread(),
            figures.machine_seconds.spread(),
            figures.memory_mb.spread(),
        ]);
    }
    all_figures
}

/// The path of the build that the benchmarks with `baseline` in their name compare this one with.
pub fn baseline_binary() -> String {
    std::env::var("BENCH_BASELINE").expect("BENCH_BASELINE must name a release build of outfall")
}

/// Measures Outfall from just before its process starts until the next marker event, and then stops it.
pub fn time_outfall(rig: &Rig, markers: &BaseConsumer) -> Reading {
    let meter = Meter::start();
    let bridge = rig.spawn();
    receive(markers);
    let reading = meter.read(bridge.pid());
    bridge.terminate().succeeds().never_says("WARN");
    reading
}

/// Measures a running Debezium connector from now until the next marker event, and then stops it.
pub fn time_debezium(worker: &Worker, connector: &str, rig: &Rig, markers: &BaseConsumer) -> Reading {
    let meter = Meter::start_on(worker.pid());
    receive(markers);
    let reading = meter.read(worker.pid());
    worker.stop(connector, &rig.pg);
    reading
}
