//! What a fleet costs, and how long its connectors pause when a worker joins or dies.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::meter::{self, Meter};
use crate::report::{Report, short};
use crate::rig::*;

const IDLE_TIME: Duration = Duration::from_secs(40);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(600);
/// Each connector gets one event in this time, one after another. A longer delay of an event is a pause.
const WRITE_PAUSE: Duration = Duration::from_secs(10);

/// Returns the seconds until the connectors are spread evenly, each with one standby.
fn settle(fleet: &Fleet) -> f64 {
    let began = Instant::now();
    wait_within(SETTLE_TIMEOUT, "the fleet to settle", || fleet.is_settled());
    began.elapsed().as_secs_f64()
}

fn start(connector_count: usize, worker_count: usize) -> (Fleet, f64) {
    let mut fleet = Fleet::new(connector_count);
    for _ in 0..worker_count {
        fleet.add_worker();
    }
    let seconds = settle(&fleet);
    (fleet, seconds)
}

struct IdleCost {
    postgres_percent: f64,
    workers_percent: f64,
    workers_mb: f64,
    /// The mean number of connections to Postgres.
    connections: f64,
}

fn measure_idle(fleet: &Fleet) -> IdleCost {
    std::thread::sleep(Duration::from_secs(10));
    let mut client = fleet.rig.pg.client();
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'outfall%'";
    let meters = Vec::from_iter(fleet.workers.iter().map(|worker| Meter::start_on(worker.bridge.pid())));
    let (began, postgres_before) = (Instant::now(), meter::family_cpu_seconds(fleet.rig.pg.pid()));
    let mut connections = 0;
    for _ in 0..IDLE_TIME.as_secs() {
        std::thread::sleep(Duration::from_secs(1));
        connections += client.query_one(sql, &[]).unwrap().get::<_, i64>(0);
    }
    let percent = |cpu_seconds: f64| 100.0 * cpu_seconds / began.elapsed().as_secs_f64();
    let readings = Vec::from_iter(
        meters.iter().zip(&fleet.workers).map(|(meter, worker)| meter.read(worker.bridge.pid())),
    );
    IdleCost {
        postgres_percent: percent(meter::family_cpu_seconds(fleet.rig.pg.pid()) - postgres_before),
        workers_percent: percent(readings.iter().map(|reading| reading.cpu_seconds).sum()),
        workers_mb: readings.iter().map(|reading| reading.memory_mb).sum(),
        connections: connections as f64 / IDLE_TIME.as_secs_f64(),
    }
}

/// Measures 24 idle connectors on three workers.
pub fn small(report: &mut Report) {
    let (fleet, _) = start(24, 3);
    let cost = measure_idle(&fleet);
    let most = fleet.spread().iter().map(BTreeSet::len).max().unwrap();
    report.at_most("Connectors on the fullest worker", most as f64, 9.0);
    report.at_most("Postgres's CPU, % of one core", cost.postgres_percent, 5.0);
    report.at_most("Connections to Postgres for each connector", cost.connections / 24.0, 2.1);
}

/// Measures 200 connectors on four workers: idle, and then under writes while a fifth joins and one is killed.
pub fn large(report: &mut Report) {
    const CONNECTORS: usize = 200;
    let (mut fleet, first_seconds) = start(CONNECTORS, 4);
    eprintln!("The fleet has settled after {first_seconds:.0} s.");
    let cost = measure_idle(&fleet);
    let each = |total: f64| short(total / CONNECTORS as f64);
    report.row(["What", "Figure"]);
    report.row(["Seconds to settle at the first start, which creates every slot", &short(first_seconds)]);
    report.row(["Connections to Postgres for each idle connector", &each(cost.connections)]);
    report.row(["Postgres's CPU for each idle connector, % of one core", &each(cost.postgres_percent)]);
    report.row(["The workers' CPU for each idle connector, % of one core", &each(cost.workers_percent)]);
    report.row(["The workers' MB for each idle connector", &each(cost.workers_mb)]);

    fleet.start_writing(WRITE_PAUSE);
    std::thread::sleep(Duration::from_secs(15));
    let now_ms = || jiff::Timestamp::now().as_millisecond();
    let mut phases: Vec<(&str, Range<i64>)> = Vec::new();
    for phase in ["nothing changes", "a worker joins", "a worker is killed"] {
        let began = now_ms();
        match phase {
            "a worker joins" => fleet.add_worker(),
            "a worker is killed" => drop(fleet.workers.remove(0)),
            _ => std::thread::sleep(Duration::from_secs(10)),
        }
        let seconds = settle(&fleet);
        if !phases.is_empty() {
            report.row([format!("Seconds to settle when {phase}"), short(seconds)]);
        }
        std::thread::sleep(Duration::from_secs(5));
        phases.push((phase, began..now_ms()));
    }
    fleet.stop_writing();
    let records = Vec::from_iter((0..CONNECTORS).flat_map(|index| fleet.wait_for_rows(index)));
    for (phase, time) in phases {
        let delay = |record: &Record| {
            let committed: i64 = record.header("commit-time")?.parse().ok()?;
            time.contains(&committed).then_some(record.timestamp_ms - committed)
        };
        let longest = records.iter().filter_map(delay).max().unwrap() as f64 / 1000.0;
        report.row([format!("Longest wait of any event when {phase}, seconds"), short(longest)]);
    }
}

/// Measures how the memory of one connector grows with the size of its rows, when it has a backlog of them.
pub fn row_sizes(report: &mut Report) {
    report.row(["Row, MB", "Peak MB"]);
    for megabytes in [1, 8, 24] {
        let mut rig = Rig::new();
        rig.file.kafka = "properties.'message.max.bytes' = 30000000".into();
        rig.kafka.create_topic(&rig.topic("account"), 1, &[("max.message.bytes", "30000000")]);
        rig.catch_up();
        let rows = 400 / megabytes;
        rig.pg.execute(&format!(
            "DROP TRIGGER note ON outbox; \
             INSERT INTO outbox (payload) SELECT to_jsonb(repeat('x', {megabytes} * 1000000)) FROM generate_series(1, {rows})"
        ));
        let bridge = rig.spawn();
        wait_for("the rows", || bridge.published() == rows);
        report.row([megabytes.to_string(), short(bridge.peak_memory_mb())]);
    }
}
