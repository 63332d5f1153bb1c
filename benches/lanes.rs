//! How each kit's processor scales from 1 to 32 concurrent handlers, on one partition. A handler takes 5 ms.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::report::{Report, Sample, rounds};
use crate::rig::{Bank, Driver, Kit, Rig};

const KEYS: usize = 1000;
const RECORDS_PER_WORKER: usize = 1000;

pub fn compare(report: &mut Report) {
    report.row(["Kit", "1 worker, records a second", "32 workers, records a second"]);
    let rig = Rig::new();
    for kit in [Kit::Rust, Kit::Python, Kit::Java] {
        let mut serial = Sample::default();
        let mut parallel = Sample::default();
        for round in 0..rounds(3) {
            serial.0.push(records_per_second(&rig, kit, 1, round));
            parallel.0.push(records_per_second(&rig, kit, 32, round));
        }
        report.row([format!("{kit:?}"), serial.spread(), parallel.spread()]);
        let speed_up = parallel.median() / serial.median();
        report.at_least(&format!("{kit:?}, throughput of 32 workers relative to 1"), speed_up, 15.0);
    }
}

/// Times a processor from the first record that it handles to the last, and checks the order of each key.
fn records_per_second(rig: &Rig, kit: Kit, workers: usize, round: usize) -> f64 {
    let mut bank = Bank::new(rig, &format!("{kit:?}-{workers}-{round}"), 1, json!({ "workers": workers }));
    bank.setup["database"] = Value::Null;
    bank.setup["nap_ms"] = json!(5);
    let count = workers * RECORDS_PER_WORKER;
    // The handler appends one line to a file for each record, so the file's size shows its progress.
    let mut final_size = 0;
    for offset in 0..count {
        let key = format!("k{}", fastrand::usize(..KEYS));
        bank.send(Some(&key), "{}", 0, &[]);
        final_size += format!("0 {offset} {key}\n").len() as u64;
    }
    bank.flush();
    let driver = bank.start(kit);
    let started = Instant::now();
    let wait_for_size = |size| {
        while std::fs::metadata(&driver.output).map_or(0, |file| file.len()) < size {
            assert!(started.elapsed() < crate::backlog::TIMEOUT);
            std::thread::sleep(Duration::from_millis(2));
        }
        Instant::now()
    };
    let first = wait_for_size(1);
    let last = wait_for_size(final_size);
    let handled = Driver::read(&driver.output);
    assert_eq!(handled.len(), count);
    let mut last_offsets = HashMap::new();
    for (_, offset, key) in handled {
        let previous = last_offsets.insert(key, offset);
        assert!(previous < Some(offset), "a key's records were handled out of order");
    }
    count as f64 / (last - first).as_secs_f64()
}
