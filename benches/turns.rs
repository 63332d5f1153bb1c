//! Readers that do the same work in turns. One round more is run first and not counted, to warm the
//! JVMs and the page cache.

use rdkafka::consumer::BaseConsumer;

use crate::backlog::receive;
use crate::debezium::Worker;
use crate::meter::{Meter, Reading};
use crate::report::{Report, Sample};
use crate::rig::Rig;

#[derive(Default)]
pub struct Figures {
    pub seconds: Sample,
    pub cpu_seconds: Sample,
    pub machine_seconds: Sample,
    pub memory_mb: Sample,
}

/// Each run's number and its reader. Each round starts with another reader.
pub fn order(readers: usize, rounds: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..readers * (rounds + 1)).map(move |number| (number, (number + number / readers) % readers))
}

/// `run` is given each number of [`order`].
pub fn take<const N: usize>(
    report: &mut Report,
    names: [&str; N],
    rounds: usize,
    mut run: impl FnMut(usize) -> Reading,
) -> [Figures; N] {
    let mut all = names.map(|_| Figures::default());
    for (number, at) in order(N, rounds) {
        // SAFETY: it touches no memory. The last run's dirty pages must not be written during this one.
        unsafe { libc::sync() };
        let Reading { seconds, cpu_seconds, machine_seconds, memory_mb } = run(number);
        eprintln!(
            "round {}: {}: {seconds:.2} s, {cpu_seconds:.2} of {machine_seconds:.2} CPU seconds, {memory_mb:.0} MB",
            number / N,
            names[at]
        );
        if number >= N {
            all[at].seconds.0.push(seconds);
            all[at].cpu_seconds.0.push(cpu_seconds);
            all[at].machine_seconds.0.push(machine_seconds);
            all[at].memory_mb.0.push(memory_mb);
        }
    }
    report.row(["Reader", "Seconds", "Its CPU seconds", "The machine's", "Peak MB"]);
    for (name, of) in names.iter().zip(&all) {
        let figures = [&of.seconds, &of.cpu_seconds, &of.machine_seconds, &of.memory_mb].map(Sample::spread);
        report.row([name.to_string()].into_iter().chain(figures));
    }
    all
}

/// From before its process starts, to the next mark.
pub fn time_outfall(rig: &Rig, marks: &BaseConsumer) -> Reading {
    let (meter, bridge) = (Meter::start(), rig.spawn());
    receive(marks);
    let reading = meter.read(bridge.pid());
    bridge.terminate().succeeds().never_says("WARN");
    reading
}

/// From now to the next mark. The connector is stopped then.
pub fn time_debezium(worker: &Worker, connector: &str, rig: &Rig, marks: &BaseConsumer) -> Reading {
    let meter = Meter::start_on(worker.pid());
    receive(marks);
    let reading = meter.read(worker.pid());
    worker.stop(connector, &rig.pg);
    reading
}
