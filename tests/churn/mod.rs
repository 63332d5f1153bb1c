//! Sandboxes are created and released under load and faults, and each record must still have one owner.
//!
//! `scripts/soak sandboxes` runs these tests with more sandboxes, by setting `CHURN_SANDBOXES`.

mod own_database;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;

use self::own_database::OwnDatabase;
use crate::rig::*;

/// A lane is a thread that runs one sandbox after another. Each lane claims two routing keys of its own.
const LANES: usize = 3;
/// The number of routing keys in the traffic. No lane claims the last one.
const KEYS: usize = 2 * LANES + 1;

/// A record's partition and offset.
type RecordId = (i32, i64);

/// Counts of records, by who owned them. A version is the baseline or one sandbox.
#[derive(Debug, Default)]
struct Ownership {
    records: usize,
    in_sandboxes: usize,
    /// Records that a sandbox had not finished when it was released.
    abandoned: usize,
    by_two_versions: usize,
    by_nobody: usize,
}

/// The state that the threads of one test share.
struct Churn<'a> {
    map: RouteMap<'a>,
    own_database: OwnDatabase<'a>,
    /// The consumers use these kits in turn.
    kits: &'a [Kit],
    /// Environment variables for every consumer.
    variables: &'a [(&'a str, &'a str)],
    total_sandboxes: usize,
    started_sandboxes: AtomicUsize,
    running_lanes: AtomicUsize,
    partitions: AtomicI32,
    /// The version and the output file of each consumer that has ever run. The baseline's version is empty.
    outputs: Mutex<Vec<(String, PathBuf)>>,
    /// Each record that a release reported as abandoned, with the id of its sandbox.
    abandoned: Mutex<BTreeMap<RecordId, String>>,
}

/// Counts a lane as finished when it is dropped, so that the other threads end even if the lane panics.
struct LaneGuard<'a>(&'a AtomicUsize);

impl Drop for LaneGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[test]
fn each_record_has_one_owner_through_claims_releases_lag_and_outages() {
    let total = std::env::var("CHURN_SANDBOXES").map_or(12, |count| count.parse().unwrap());
    let ownership = run_churn(&Kit::ALL, &[], total);
    assert_eq!(ownership.by_two_versions, 0);
    assert_eq!(ownership.by_nobody, 0);
    assert!(ownership.in_sandboxes >= total);
    assert!(ownership.abandoned > 0);
}

/// Shows that the test above can fail, by running it with a deliberately naive gate.
#[test]
fn a_gate_that_polls_the_current_claims_fails_the_same_test() {
    let ownership = run_churn(&[Kit::Rust], &[("DRIVER_GATE", "polling")], 24);
    assert!(ownership.by_two_versions > 0);
    assert!(ownership.by_nobody > 0);
}

/// Creates and releases `total` sandboxes under load and faults, and then counts each record's owners.
fn run_churn(kits: &[Kit], variables: &[(&str, &str)], total: usize) -> Ownership {
    let mut rig = Rig::for_consumers();
    rig.file.extra_sections =
        format!("[[outbox]]\ntable = 'outfall.outbox'\ntopic = '{}'", rig.topic("account"));
    // Asking for a kit's command builds the kit, which must not happen in the middle of the test.
    for kit in kits {
        kit.command();
    }
    let map = RouteMap::start(&rig, 3, 2, &[]);
    let churn = Churn {
        own_database: OwnDatabase::start(&map),
        map,
        kits,
        variables,
        total_sandboxes: total,
        started_sandboxes: AtomicUsize::new(0),
        running_lanes: AtomicUsize::new(LANES),
        partitions: AtomicI32::new(3),
        outputs: Mutex::default(),
        abandoned: Mutex::default(),
    };
    let _bridge = rig.start();
    let baselines = std::thread::scope(|scope| {
        let churn = &churn;
        for lane in 0..LANES {
            scope.spawn(move || churn.run_lane(lane));
        }
        scope.spawn(|| churn.generate_load());
        churn.run_baselines_through_faults()
    });

    // One last record without a routing key marks the end of each partition.
    rig.catch_up();
    churn.own_database.wait_until_published();
    let end_markers: Vec<RecordId> = (0..churn.partitions.load(SeqCst))
        .map(|partition| (partition, churn.map.publish(partition, None)))
        .collect();
    wait_for("the baseline to reach the end", || {
        let handled = churn.handled_records();
        end_markers.iter().all(|marker| handled.contains_key(marker))
    });
    drop(baselines);
    churn.own_database.assert_no_real_event_is_held();
    assert_eq!(churn.map.sandbox_groups(), [""; 0]);
    let ownership = churn.count_owners();
    println!("{total} sandboxes of {kits:?}: {ownership:?}");
    ownership
}

impl Churn<'_> {
    /// Starts a consumer. `number` picks its kit, and `sandbox` is empty for the baseline.
    fn start_consumer(&self, number: usize, sandbox: &str) -> Driver {
        let kit = self.kits[number % self.kits.len()];
        let driver = self.map.consume(kit, sandbox, self.variables);
        self.outputs.lock().unwrap().push((sandbox.to_owned(), driver.output.clone()));
        driver
    }

    fn is_finished(&self) -> bool {
        self.running_lanes.load(SeqCst) == 0
    }

    /// Writes records in two ways until the lanes finish. Those that go through the bridge arrive in Kafka
    /// transactions. Those that go straight to Kafka also reach the partitions that are added later.
    fn generate_load(&self) {
        let mut client = self.map.rig.pg.client();
        let mut random = Rng::with_seed(1);
        let insert = format!(
            "INSERT INTO outbox (aggregateid, metadata) SELECT random()::text, \
             CASE WHEN random() < 0.7 THEN jsonb_build_object('routing-key', 'k' || floor(random() * {KEYS})) END FROM generate_series(1, 5)"
        );
        while !self.is_finished() {
            client.batch_execute(&insert).unwrap();
            let partition = random.i32(0..self.partitions.load(SeqCst));
            let routing_key = format!("k{}", random.usize(..KEYS));
            self.map.publish(partition, Some(&routing_key));
            std::thread::sleep(Duration::from_millis(25));
        }
    }

    /// Runs one sandbox after another, until the lanes together have started `total_sandboxes`.
    fn run_lane(&self, lane: usize) {
        let _guard = LaneGuard(&self.running_lanes);
        loop {
            let number = self.started_sandboxes.fetch_add(1, SeqCst);
            if number >= self.total_sandboxes {
                return;
            }
            self.run_sandbox(lane, number);
        }
    }

    /// Creates a sandbox, uses it and releases it. `number` decides what happens to its consumer.
    fn run_sandbox(&self, lane: usize, number: usize) {
        let id = self.map.create(&format!("lane{lane}"), &format!("k{},k{}", 2 * lane, 2 * lane + 1));
        // The sandbox's numbers start at 1, or else near the real ones, which grow by two for each sandbox.
        let first_number = if number.is_multiple_of(2) { 1 } else { 2 * number };
        self.own_database.emit_test_events(&format!("k{}", 2 * lane), first_number, 4);
        self.own_database.emit_real_events(2);
        let start_and_wait = || {
            let driver = self.start_consumer(number, &id);
            wait_for("a sandbox to handle records", || driver.keys().len() >= 3);
            driver
        };
        let (_driver, drain) = match number % 11 {
            // The consumer never starts.
            3 => (None, "0s"),
            // The consumer is killed before the release.
            5 => {
                drop(start_and_wait());
                (None, "0s")
            }
            // The consumer is running, but gets no time to finish.
            7 => (Some(start_and_wait()), "0s"),
            // The consumer is killed and restarted.
            9 => {
                drop(start_and_wait());
                (Some(start_and_wait()), "60s")
            }
            _ => (Some(start_and_wait()), "60s"),
        };
        self.release(&id, drain);
    }

    /// Releases a sandbox, and remembers the records that it abandoned.
    fn release(&self, id: &str, drain: &str) {
        let release = self.map.sandbox(&format!("release {id} --drain {drain} --json"));
        let report = release.json();
        let abandoned = report["abandoned"].as_array().unwrap();
        assert!(report["state"] == "released", "{report}");
        assert!(drain == "0s" || abandoned.is_empty(), "{report}");
        release.exits(if abandoned.is_empty() { 0 } else { 1 });
        for record in abandoned {
            let partition = record["partition"].as_i64().unwrap() as i32;
            let offset = record["offset"].as_str().unwrap().parse().unwrap();
            self.abandoned.lock().unwrap().insert((partition, offset), id.to_owned());
        }
    }

    /// Starts the baseline's consumers, and causes a fault every few sandboxes until the lanes finish.
    /// Returns those consumers, which are still running.
    fn run_baselines_through_faults(&self) -> Vec<Driver> {
        let mut baselines: Vec<_> = (0..3).map(|number| self.start_consumer(number, "")).collect();
        let mut round = 0;
        while !self.is_finished() {
            self.wait_for_more_sandboxes(2);
            match round % 5 {
                // The baseline falls several sandboxes behind.
                0 => {
                    baselines.iter().for_each(|baseline| baseline.process.signal(libc::SIGSTOP));
                    self.wait_for_more_sandboxes(4);
                    baselines.iter().for_each(|baseline| baseline.process.signal(libc::SIGCONT));
                }
                // The topic gets another partition.
                1 if self.partitions.load(SeqCst) < 8 => {
                    self.map.rig.kafka.grow_topic(&self.map.topic, self.partitions.load(SeqCst) + 1);
                    self.partitions.fetch_add(1, SeqCst);
                }
                // One of the baseline's consumers is killed and replaced.
                3 => baselines[round % 3] = self.start_consumer(round, ""),
                // The route map is down. The sleep is the length of the outage.
                _ => {
                    self.map.kill();
                    std::thread::sleep(Duration::from_millis(1500));
                    self.map.start_replicas();
                }
            }
            round += 1;
        }
        assert!(round >= 4, "not every kind of fault has happened");
        baselines
    }

    fn wait_for_more_sandboxes(&self, count: usize) {
        let goal = self.started_sandboxes.load(SeqCst) + count;
        wait_for("more sandboxes", || self.started_sandboxes.load(SeqCst) >= goal || self.is_finished());
    }

    /// Returns, for each record, the versions that have handled it and the routing key that each of them saw.
    fn handled_records(&self) -> BTreeMap<RecordId, BTreeSet<(String, String)>> {
        let mut handled = BTreeMap::<_, BTreeSet<_>>::new();
        for (version, output) in &*self.outputs.lock().unwrap() {
            for (partition, offset, key) in Driver::read(output) {
                handled.entry((partition, offset)).or_default().insert((version.clone(), key));
            }
        }
        handled
    }

    /// Counts the owners of each record in the topic. A version owns a record that it handled or abandoned.
    fn count_owners(&self) -> Ownership {
        let mut handled = self.handled_records();
        let abandoned = self.abandoned.lock().unwrap();
        let mut ownership = Ownership::default();
        for record in self.map.rig.kafka.records(&self.map.topic) {
            let id = (record.partition, record.offset);
            let baggage = record.header("baggage").unwrap_or_default();
            // A consumer's output has "-" for a record without a routing key.
            let key = baggage.split_once("routing-key=").map_or("-", |(_, key)| key);
            let handlers = handled.remove(&id).unwrap_or_default();
            let is_in_sandbox = handlers.iter().any(|(version, _)| !version.is_empty());
            assert!(handlers.iter().all(|(_, seen_key)| seen_key == key), "{id:?}: {handlers:?}");
            assert!(!is_in_sandbox || key != "-", "a sandbox handled the untagged {id:?}: {handlers:?}");

            let owners: BTreeSet<_> =
                handlers.iter().map(|(version, _)| version).chain(abandoned.get(&id)).collect();
            ownership.records += 1;
            ownership.in_sandboxes += usize::from(is_in_sandbox);
            ownership.abandoned += usize::from(abandoned.contains_key(&id));
            ownership.by_two_versions += usize::from(owners.len() > 1);
            ownership.by_nobody += usize::from(owners.is_empty());
        }
        assert_eq!(handled, BTreeMap::new(), "consumers handled records that were never committed");
        ownership
    }
}
