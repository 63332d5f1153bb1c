//! Sandboxes come and go under load and faults, and each record must still have one owner.
//! `scripts/soak sandboxes` runs the same at full length, through `CHURN_SANDBOXES`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;

use crate::rig::*;

/// Each lane has one sandbox at a time, on keys of its own. The last key is never claimed.
const LANES: usize = 3;
const KEYS: usize = 2 * LANES + 1;

type Place = (i32, i64);

#[derive(Debug, Default)]
struct Findings {
    records: usize,
    in_sandboxes: usize,
    abandoned: usize,
    by_two_versions: usize,
    by_nobody: usize,
}

struct Churn<'a> {
    map: RouteMap<'a>,
    kits: &'a [Kit],
    variables: &'a [(&'a str, &'a str)],
    total: usize,
    started: AtomicUsize,
    lanes_left: AtomicUsize,
    partitions: AtomicI32,
    /// Each consumer that has ever run, with its version.
    outputs: Mutex<Vec<(String, PathBuf)>>,
    abandoned: Mutex<BTreeMap<Place, String>>,
}

#[test]
fn each_record_has_one_owner_through_claims_releases_lag_and_outages() {
    let total = std::env::var("CHURN_SANDBOXES").map_or(12, |count| count.parse().unwrap());
    let findings = churn(&Kit::ALL, &[], total);
    assert_eq!((findings.by_two_versions, findings.by_nobody), (0, 0));
    assert!(findings.in_sandboxes >= total && findings.abandoned > 0);
}

#[test]
fn a_gate_that_polls_the_current_claims_fails_the_same_test() {
    let findings = churn(&[Kit::Rust], &[("DRIVER_GATE", "polling")], 24);
    assert!(findings.by_two_versions > 0 && findings.by_nobody > 0);
}

fn churn(kits: &[Kit], variables: &[(&str, &str)], total: usize) -> Findings {
    let rig = Rig::new();
    kits.iter().for_each(|kit| drop(kit.command()));
    let churn = Churn {
        map: RouteMap::start(&rig, 3, 2, &[]),
        kits,
        variables,
        total,
        started: AtomicUsize::new(0),
        lanes_left: AtomicUsize::new(LANES),
        partitions: AtomicI32::new(3),
        outputs: Mutex::default(),
        abandoned: Mutex::default(),
    };
    let _bridge = rig.start();
    let baselines = std::thread::scope(|scope| {
        let churn = &churn;
        (0..LANES).for_each(|lane| drop(scope.spawn(move || churn.run_lane(lane))));
        scope.spawn(|| churn.load());
        churn.disturb()
    });
    rig.catch_up();
    let ends: Vec<_> = (0..churn.partitions.load(SeqCst))
        .map(|partition| (partition, churn.map.publish(partition, None)))
        .collect();
    wait_for("the baseline to reach the end", || {
        let handled = churn.handled();
        ends.iter().all(|end| handled.contains_key(end))
    });
    drop(baselines);
    assert_eq!(churn.map.sandbox_groups(), [""; 0]);
    let findings = churn.judge();
    println!("{total} sandboxes of {kits:?}: {findings:?}");
    findings
}

impl Churn<'_> {
    fn consume(&self, number: usize, sandbox: &str) -> Driver {
        let driver = self.map.consume(self.kits[number % self.kits.len()], sandbox, self.variables);
        self.outputs.lock().unwrap().push((sandbox.to_owned(), driver.output.clone()));
        driver
    }

    fn is_over(&self) -> bool {
        self.lanes_left.load(SeqCst) == 0
    }

    /// Through the bridge, with its transactions, and straight to Kafka, which reaches new partitions too.
    fn load(&self) {
        let (mut client, mut random) = (self.map.rig.pg.client(), Rng::with_seed(1));
        let insert = format!(
            "INSERT INTO outbox (aggregateid, metadata) SELECT random()::text, \
             CASE WHEN random() < 0.7 THEN jsonb_build_object('routing-key', 'k' || floor(random() * {KEYS})) END FROM generate_series(1, 5)"
        );
        while !self.is_over() {
            client.batch_execute(&insert).unwrap();
            self.map.publish(
                random.i32(0..self.partitions.load(SeqCst)),
                Some(&format!("k{}", random.usize(..KEYS))),
            );
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    fn run_lane(&self, lane: usize) {
        /// Also ends the other threads if this one fails.
        struct Leave<'a>(&'a AtomicUsize);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        let _leave = Leave(&self.lanes_left);
        for number in std::iter::repeat_with(|| self.started.fetch_add(1, SeqCst))
            .take_while(|number| *number < self.total)
        {
            let id = self.map.create(&format!("lane{lane}"), &format!("k{},k{}", 2 * lane, 2 * lane + 1));
            let run = || {
                let driver = self.consume(number, &id);
                wait_for("a sandbox to handle records", || driver.keys().len() >= 3);
                driver
            };
            let (_driver, drain) = match number % 11 {
                3 => (None, "0s"),
                5 => (Some(run()).and(None), "0s"),
                7 => (Some(run()), "0s"),
                9 => (Some(run()).and(None).or_else(|| Some(run())), "60s"),
                _ => (Some(run()), "60s"),
            };
            let release = self.map.sandbox(&format!("release {id} --drain {drain} --json"));
            let report = release.json();
            let left = report["abandoned"].as_array().unwrap();
            assert!(report["state"] == "released" && (drain == "0s" || left.is_empty()), "{report}");
            release.exits(i32::from(!left.is_empty()));
            let place = |record: &serde_json::Value| {
                (
                    record["partition"].as_i64().unwrap() as i32,
                    record["offset"].as_str().unwrap().parse().unwrap(),
                )
            };
            self.abandoned.lock().unwrap().extend(left.iter().map(|record| (place(record), id.clone())));
        }
    }

    /// Each fault lasts for a few sandboxes. Returns the baseline's consumers.
    fn disturb(&self) -> Vec<Driver> {
        let start = |round: usize| (0..3).map(|at| self.consume(round + at, "")).collect::<Vec<_>>();
        let let_pass = |count: usize| {
            let goal = self.started.load(SeqCst) + count;
            wait_for("more sandboxes", || self.started.load(SeqCst) >= goal || self.is_over());
        };
        let (mut baselines, mut rounds) = (start(0), 0);
        for round in (0..).take_while(|_| !self.is_over()) {
            rounds += 1;
            let_pass(2);
            match round % 5 {
                0 => {
                    baselines.iter().for_each(|baseline| baseline.process.signal(libc::SIGSTOP));
                    let_pass(4);
                    baselines.iter().for_each(|baseline| baseline.process.signal(libc::SIGCONT));
                }
                1 if self.partitions.load(SeqCst) < 8 => {
                    self.map.rig.kafka.grow_topic(&self.map.topic, self.partitions.load(SeqCst) + 1);
                    self.partitions.fetch_add(1, SeqCst);
                }
                3 => baselines[round % 3] = self.consume(round, ""),
                _ => {
                    self.map.kill();
                    std::thread::sleep(Duration::from_millis(1500));
                    self.map.revive();
                }
            }
        }
        assert!(rounds >= 4, "not every kind of fault has happened");
        baselines
    }

    /// For each record, the versions that have handled it, and the key that they saw.
    fn handled(&self) -> BTreeMap<Place, BTreeSet<(String, String)>> {
        let mut handled = BTreeMap::<_, BTreeSet<_>>::new();
        for (version, output) in &*self.outputs.lock().unwrap() {
            for (partition, offset, key) in Driver::read(output) {
                handled.entry((partition, offset)).or_default().insert((version.clone(), key));
            }
        }
        handled
    }

    fn judge(&self) -> Findings {
        let (mut handled, abandoned, mut findings) =
            (self.handled(), self.abandoned.lock().unwrap(), Findings::default());
        for record in self.map.rig.kafka.records(&self.map.topic) {
            let (place, baggage) =
                ((record.partition, record.offset), record.header("baggage").unwrap_or_default());
            let (key, handlers) = (
                baggage.split_once("routing-key=").map_or("-", |(_, key)| key),
                handled.remove(&place).unwrap_or_default(),
            );
            assert!(
                handlers.iter().all(|(version, seen)| seen == key && (version.is_empty() || key != "-")),
                "{place:?}: {handlers:?}"
            );
            let owners: BTreeSet<_> =
                handlers.iter().map(|(version, _)| version).chain(abandoned.get(&place)).collect();
            findings.records += 1;
            findings.in_sandboxes += usize::from(handlers.iter().any(|(version, _)| !version.is_empty()));
            findings.abandoned += usize::from(abandoned.contains_key(&place));
            findings.by_two_versions += usize::from(owners.len() > 1);
            findings.by_nobody += usize::from(owners.is_empty());
        }
        assert_eq!(handled, BTreeMap::new());
        findings
    }
}
