//! A consumer of each kit on a backlog, against the same handler on the bare client.

use crate::backlog::{self, Backlog, PARTITIONS, USUAL};
use crate::report::{Report, Sample, rounds};
use crate::rig::{Kit, RouteMap};

const ROWS: u64 = USUAL.rows;

pub fn compare(report: &mut Report) {
    report.row(["Records", "Kit", "Plain, thousands a second", "Gated"]);
    for (name, is_tagged, target) in [("untagged", false, 0.9), ("tagged", true, 0.8)] {
        let rig = backlog::rig();
        let (map, bridge) = (RouteMap::start(&rig, PARTITIONS, 1, &[]), rig.start());
        // The baseline owns every record, so that both consumers do the same work.
        (0..20).for_each(|number| drop(map.create(&format!("pr-{number}"), &format!("other{number}"))));
        let metadata = "jsonb_build_object('baggage', 'tenant=acme,routing-key=k' || n % 100)";
        Backlog { rows_per_transaction: ROWS, metadata_share: f64::from(is_tagged), metadata, ..USUAL }
            .write(&rig.pg);
        rig.catch_up();
        drop(bridge);
        for (kit, rows) in [(Kit::Rust, ROWS), (Kit::Python, ROWS / 4), (Kit::Java, ROWS)] {
            let mut rates = [Sample::default(), Sample::default()];
            for number in 0..2 * rounds(7) {
                let (is_gated, group, count) =
                    ((number + number / 2) % 2, format!("{}-{kit:?}-{number}", rig.name), rows.to_string());
                let variables =
                    [("DRIVER_COUNT", &*count), ("OUTFALL_SERVICE", &rig.name), ("DRIVER_GATE", "none")];
                let finished = map
                    .consume_as(kit, [&group, &map.topic, ""], &variables[..3 - is_gated])
                    .process
                    .finish()
                    .succeeds();
                rates[is_gated]
                    .0
                    .push(0.8 * rows as f64 / finished.stdout.trim().parse::<f64>().unwrap() / 1000.0);
            }
            let [plain, gated] = rates;
            report.row([name, &format!("{kit:?}"), &plain.spread(), &gated.spread()]);
            report.at_least(
                &format!("{kit:?}, {name}: gated over plain"),
                Sample(gated.0.iter().zip(&plain.0).map(|(gated, plain)| gated / plain).collect()).median(),
                target,
            );
        }
    }
}
