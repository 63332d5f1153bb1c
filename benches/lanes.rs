//! Each kit's processor on one partition, with a handler that takes 5 ms.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::report::{Report, Sample, rounds};
use crate::rig::{Bank, Driver, Kit, Rig};

const KEYS: usize = 1000;
const RECORDS_PER_WORKER: usize = 1000;

pub fn compare(report: &mut Report) {
    report.row(["Kit", "1 worker, records a second", "32 workers"]);
    let rig = Rig::new();
    for kit in [Kit::Rust, Kit::Python, Kit::Java] {
        let mut rates = [Sample::default(), Sample::default()];
        for round in 0..rounds(3) {
            for (rates, workers) in rates.iter_mut().zip([1, 32]) {
                rates.0.push(rate(&rig, kit, workers, round));
            }
        }
        report.row([format!("{kit:?}"), rates[0].spread(), rates[1].spread()]);
        report.at_least(
            &format!("{kit:?}: 32 workers over one"),
            rates[1].median() / rates[0].median(),
            15.0,
        );
    }
}

/// From the first record that is handled to the last.
fn rate(rig: &Rig, kit: Kit, workers: usize, round: usize) -> f64 {
    let mut bank = Bank::new(rig, &format!("{kit:?}-{workers}-{round}"), 1, json!({ "workers": workers }));
    (bank.setup["database"], bank.setup["nap_ms"]) = (Value::Null, json!(5));
    let (count, mut bytes) = (workers * RECORDS_PER_WORKER, 0);
    for offset in 0..count {
        let key = format!("k{}", fastrand::usize(..KEYS));
        bank.send(Some(&key), "{}", 0, &[]);
        bytes += format!("0 {offset} {key}\n").len() as u64;
    }
    bank.flush();
    let (driver, started) = (bank.start(kit), Instant::now());
    let [first, last] = [1, bytes].map(|size| {
        while std::fs::metadata(&driver.output).map_or(0, |file| file.len()) < size {
            assert!(started.elapsed() < crate::backlog::TIMEOUT);
            std::thread::sleep(Duration::from_millis(2));
        }
        Instant::now()
    });
    let (handled, mut latest) = (Driver::read(&driver.output), HashMap::new());
    assert_eq!(handled.len(), count);
    assert!(
        handled.into_iter().all(|(_, offset, key)| latest.insert(key, offset) < Some(offset)),
        "order was not kept"
    );
    count as f64 / (last - first).as_secs_f64()
}
