//! The overhead of the sandbox gate: each kit's consumer, compared with the same handler on a bare Kafka client.

use crate::backlog::{self, Backlog, PARTITIONS, USUAL};
use crate::report::{Report, Sample, rounds};
use crate::rig::{Kit, Rig, RouteMap};

const ROWS: u64 = USUAL.rows;
/// The consumer does not time the first fifth of its records.
const TIMED_SHARE: f64 = 0.8;
/// Two runs of the same consumer can differ by a third, so a closer target would be met or missed by chance.
const TARGET: f64 = 0.67;

pub fn compare(report: &mut Report) {
    report.row(["Records", "Kit", "Plain, thousand records a second", "Gated, thousand records a second"]);
    for (name, is_tagged) in [("untagged", false), ("tagged", true)] {
        let rig = backlog::rig();
        let map = RouteMap::start(&rig, PARTITIONS, 1, &[]);
        let bridge = rig.start();
        // No record has the routing key of one of these sandboxes. So the baseline owns every record, and both
        // consumers do the same work.
        for number in 0..20 {
            map.create(&format!("pr-{number}"), &format!("other{number}"));
        }
        let metadata = "jsonb_build_object('baggage', 'tenant=acme,routing-key=k' || n % 100)";
        Backlog { rows_per_transaction: ROWS, metadata_share: f64::from(is_tagged), metadata, ..USUAL }
            .write(&rig.pg);
        rig.catch_up();
        drop(bridge);
        for (kit, rows) in [(Kit::Rust, ROWS), (Kit::Python, ROWS / 4), (Kit::Java, ROWS)] {
            let Rates { plain, gated } = measure(&rig, &map, kit, rows);
            report.row([name, &format!("{kit:?}"), &plain.spread(), &gated.spread()]);
            let ratios = Sample(gated.0.iter().zip(&plain.0).map(|(gated, plain)| gated / plain).collect());
            report.at_least(
                &format!("{kit:?}, {name}, gated throughput relative to plain"),
                ratios.median(),
                TARGET,
            );
        }
    }
}

/// Thousands of records a second, with one reading for each round.
#[derive(Default)]
struct Rates {
    plain: Sample,
    gated: Sample,
}

/// Runs a plain and a gated consumer in each round, and alternates which of them goes first.
fn measure(rig: &Rig, map: &RouteMap<'_>, kit: Kit, rows: u64) -> Rates {
    let mut rates = Rates::default();
    let count = rows.to_string();
    for number in 0..2 * rounds(7) {
        let round = number / 2;
        let is_gated = (number + round) % 2 == 1;
        let group = format!("{}-{kit:?}-{number}", rig.name);
        let mut variables = vec![("DRIVER_COUNT", &*count), ("OUTFALL_SERVICE", &rig.name)];
        if !is_gated {
            variables.push(("DRIVER_GATE", "none"));
        }
        let finished = map.consume_as(kit, [&group, &map.topic, ""], &variables).process.finish().succeeds();
        let seconds: f64 = finished.stdout.trim().parse().unwrap();
        let sample = if is_gated { &mut rates.gated } else { &mut rates.plain };
        sample.0.push(TIMED_SHARE * rows as f64 / seconds / 1000.0);
    }
    rates
}
