//! The benchmarks that drain a backlog of outbox rows, with their targets. `contest` does the measuring.

mod contest;

use std::time::Duration;

use crate::backlog::{Backlog, USUAL};
use crate::chart;
use crate::debezium::DEFAULT_HEAP_MB;
use crate::network;
use crate::report::{Report, Sample, rounds, short};
use crate::turns::{self, Figures};
use contest::{Contest, Reader};

/// The main benchmark: every reader on the usual backlog. It also draws the chart.
pub fn usual(report: &mut Report) {
    let readers = [Reader::Outfall, Reader::Recvlogical, Reader::Debezium { heap_mb: DEFAULT_HEAP_MB }];
    let all_figures = Contest::prepare(USUAL, readers, rounds(3)).measure(report);
    let [outfall, recvlogical, debezium] = &all_figures;
    report.at_most("Time relative to pg_recvlogical", outfall.time_relative_to(recvlogical), 0.8);
    report.at_most("Time relative to tuned Debezium", outfall.time_relative_to(debezium), 0.35);
    let cpu_ratio = outfall.cpu_seconds.median() / debezium.cpu_seconds.median();
    report.at_most("CPU time relative to tuned Debezium", cpu_ratio, 1.0 / 6.0);
    report.at_most("Peak MB", outfall.memory_mb.median(), 64.0);
    let panel = |title, figure: fn(&Figures) -> &Sample| (title, all_figures.iter().map(figure).collect());
    let panels = [
        panel("Seconds for 1M rows", |figures| &figures.seconds),
        panel("CPU seconds", |figures| &figures.cpu_seconds),
        panel("Peak memory, MB", |figures| &figures.memory_mb),
    ];
    report.chart = Some(chart::bars(&["Outfall", "pg_recvlogical", "Debezium, tuned"], &panels));
}

/// Compares this build with another, to show whether a change has made Outfall slower.
pub fn against_baseline(report: &mut Report) {
    let [outfall, baseline] =
        Contest::prepare(USUAL, [Reader::Outfall, Reader::Baseline], rounds(7)).measure(report);
    report.at_most("Time relative to the baseline", outfall.time_relative_to(&baseline), 1.05);
}

/// Finds the smallest heap with which Debezium keeps its speed, and compares Outfall's memory with Debezium's at that heap.
pub fn debezium_heap(report: &mut Report) {
    /// Debezium keeps its speed if it needs at most this multiple of its time with the default heap.
    const SLOWDOWN: f64 = 1.1;
    let [default, half, quarter] =
        [1, 2, 4].map(|divisor| Reader::Debezium { heap_mb: DEFAULT_HEAP_MB / divisor });
    let readers = [Reader::Outfall, default, half, quarter];
    let [outfall, by_heap @ ..] = &Contest::prepare(USUAL, readers, rounds(3)).measure(report);
    let keeps_speed = |figures: &&Figures| figures.time_relative_to(&by_heap[0]) <= SLOWDOWN;
    let smallest = by_heap.iter().rfind(keeps_speed).expect("the default heap");
    let ratio = outfall.memory_mb.median() / smallest.memory_mb.median();
    report.at_most("Memory relative to Debezium with the smallest heap that keeps its speed", ratio, 0.2);
}

/// Checks that read pacing costs nothing on links of several lengths. The shortest is like one within a data centre.
/// The target allows a tenth, because rounds of the same reader differ by that much.
pub fn with_delay(report: &mut Report) {
    report.row(["Added round trip, ms", "Seconds", "Seconds without pacing"]);
    for round_trip_ms in [0.1, 1.0, 20.0] {
        let address = network::delayed_address(Duration::from_secs_f64(round_trip_ms / 1000.0));
        let mut contest = Contest::prepare(USUAL, [Reader::Outfall, Reader::WithoutPacing], rounds(3));
        contest.connect_outfall_to(&address);
        let [paced, unpaced] = contest.measure(&mut Report::default());
        report.row([short(round_trip_ms), paced.seconds.spread(), unpaced.seconds.spread()]);
        let label = format!("At {round_trip_ms} ms, time relative to no pacing");
        report.at_most(&label, paced.time_relative_to(&unpaced), 1.1);
    }
}

/// Compares Outfall with `pg_recvlogical` on backlogs that each differ from the usual one in one respect.
pub fn other_shapes(report: &mut Report) {
    report.row(["Backlog", "Seconds", "pg_recvlogical's seconds", "CPU seconds", "Peak MB"]);
    for (name, backlog, target) in [
        ("One row in each transaction", Backlog { rows_per_transaction: 1, ..USUAL }, 1.0),
        ("All rows in one transaction", Backlog { rows_per_transaction: USUAL.rows, ..USUAL }, 1.0),
        ("Metadata in every row", Backlog { metadata_share: 1.0, ..USUAL }, 1.0),
        ("100,000 rows of 10 kB", Backlog { rows: 100_000, digests: 306, ..USUAL }, 1.5),
    ] {
        let contest = Contest::prepare(backlog, [Reader::Outfall, Reader::Recvlogical], rounds(3));
        let [outfall, recvlogical] = contest.measure(&mut Report::default());
        report.row([
            name.into(),
            outfall.seconds.spread(),
            recvlogical.seconds.spread(),
            outfall.cpu_seconds.spread(),
            outfall.memory_mb.spread(),
        ]);
        let label = format!("{name}, time relative to pg_recvlogical");
        report.at_most(&label, outfall.time_relative_to(&recvlogical), target);
    }
}

/// Measures the cost of encoding payloads as Avro.
pub fn under_avro(report: &mut Report) {
    let [plain, encoded] =
        Contest::prepare(USUAL, [Reader::Outfall, Reader::WithContract], rounds(3)).measure(report);
    report.at_most("Time with a contract relative to no contract", encoded.time_relative_to(&plain), 1.5);
}

pub fn many_topics(report: &mut Report) {
    let [one, many] =
        compare_backlogs(report, [("1 topic", USUAL), ("200 topics", Backlog { topics: 200, ..USUAL })]);
    report.at_most("Time for 200 topics relative to one", many.time_relative_to(&one), 2.0);
}

/// Checks that memory does not grow with the backlog.
pub fn ten_million(report: &mut Report) {
    let large = Backlog { rows: 10 * USUAL.rows, ..USUAL };
    let [small, large] = compare_backlogs(report, [("1M rows", USUAL), ("10M rows", large)]);
    report.at_most("Peak MB at 10M rows", large.memory_mb.median(), 64.0);
    let growth = large.memory_mb.median() / small.memory_mb.median();
    report.at_most("Memory at 10M rows relative to 1M rows", growth, 1.1);
}

/// Lets Outfall drain two backlogs in turns. Each backlog has its own Postgres.
fn compare_backlogs(report: &mut Report, backlogs: [(&str, Backlog); 2]) -> [Figures; 2] {
    let rounds = rounds(3);
    let mut contests = backlogs.map(|(_, backlog)| Contest::prepare(backlog, [Reader::Outfall], rounds));
    turns::take(report, backlogs.map(|(name, _)| name), rounds, |turn| contests[turn.reader].run(turn.round))
}
