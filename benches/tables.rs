//! Measures publishing an ordinary table's changes and its snapshot, as change envelopes in JSON without schemas or in Avro.
//!
//! The clock stops at a marker row in the table `zmark`. That row is written after the changes. In a snapshot,
//! the table is read last.

use std::collections::BTreeMap;

use serde_json::json;

use crate::backlog::{self, PARTITIONS, follower, receive};
use crate::debezium::{self, DEFAULT_HEAP_MB, Worker};
use crate::meter::Reading;
use crate::report::{Report, rounds};
use crate::rig::{JSON_CONVERTER, Kafka, Registry, Rig, wait_for};
use crate::turns::{self, Figures};

const ROWS: u64 = 1_000_000;
const NAMES: [&str; 2] = ["Outfall", "Debezium, tuned"];
const TABLES: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, customer uuid, state text, items int, total numeric(12, 2), placed timestamptz, note text);
    CREATE TABLE zmark (id serial PRIMARY KEY); CREATE PUBLICATION shared FOR TABLE orders, zmark";
const INSERT_MARKER: &str = "INSERT INTO zmark DEFAULT VALUES";

/// The totals for each `op` of the envelope. The key `-` stands for tombstones.
type Tally = BTreeMap<char, Totals>;

#[derive(Debug, Default, PartialEq)]
struct Totals {
    count: u64,
    id_sum: u64,
}

impl Totals {
    fn of(ids: impl Iterator<Item = u64>) -> Totals {
        let mut totals = Totals::default();
        for id in ids {
            totals.add(id);
        }
        totals
    }

    fn add(&mut self, id: u64) {
        self.count += 1;
        self.id_sum += id;
    }
}

/// What a run publishes.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    Changes,
    Snapshot,
}

/// The SQL that inserts the orders with ids from `first` to `last`, which are SQL expressions.
fn insert(first: &str, last: &str) -> String {
    format!(
        "INSERT INTO orders SELECT n, gen_random_uuid(), 'placed', n % 9, random() * 1000, clock_timestamp(), \
         'leave it at the door ' || md5(n::text) || md5(random()::text) FROM generate_series({first}, {last}) n"
    )
}

/// Measures a backlog of changes.
pub fn changes(report: &mut Report) {
    let mut rig = backlog::two_host_rig(Kafka::shared());
    let worker = Worker::start(rig.kafka, DEFAULT_HEAP_MB);
    let figures = measure_changes(report, &mut rig, NAMES, [Reader::Json, Reader::Debezium(&worker)]);
    compare_times(report, &figures);
}

/// Measures the same backlog with Avro keys and values.
pub fn avro_changes(report: &mut Report) {
    let mut rig = backlog::two_host_rig(Kafka::shared());
    let [avro, json] = measure_changes(report, &mut rig, ["Avro", "JSON"], [Reader::Avro, Reader::Json]);
    report.at_most("Time relative to JSON", avro.time_relative_to(&json), 1.0);
}

/// Each transaction of the backlog has 60 inserts, 30 updates and 10 deletes.
fn measure_changes(
    report: &mut Report,
    rig: &mut Rig,
    names: [&str; 2],
    readers: [Reader<'_>; 2],
) -> [Figures; 2] {
    let rounds = rounds(3);
    rig.pg.execute(TABLES);
    let runs = plan_runs(rig, &readers, rounds);
    // Create every run's slot before the backlog is written, so that all runs read the same WAL.
    for run in &runs {
        run.configure_rig(rig, Work::Changes);
        run.create_topics(rig);
        match run.reader {
            Reader::Debezium(worker) => {
                worker.0.api.add(&run.name, &run.debezium_config(rig, "no_data"), &rig.pg, &run.name)
            }
            Reader::Json | Reader::Avro | Reader::Baseline => drop(rig.catch_up()),
        }
    }
    // Let each connector publish one event, and then stop it.
    rig.pg.execute(INSERT_MARKER);
    for run in &runs {
        run.configure_rig(rig, Work::Changes);
        match run.reader {
            Reader::Debezium(worker) => {
                receive(&follower(rig.kafka, &[run.topic("zmark")], 1, false));
                worker.stop(&run.name, &rig.pg)
            }
            Reader::Json | Reader::Avro | Reader::Baseline => drop(rig.catch_up()),
        }
    }
    rig.pg.execute(&format!(
        "DO $$ BEGIN FOR t IN 0..{} LOOP {}; UPDATE orders SET state = 'paid' WHERE id BETWEEN t * 60 AND t * 60 + 29; \
         DELETE FROM orders WHERE id BETWEEN t * 60 AND t * 60 + 9; COMMIT; END LOOP; END $$",
        ROWS / 100 - 1,
        insert("t * 60", "t * 60 + 59")
    ));
    rig.pg.execute(INSERT_MARKER);
    rig.pg.execute("CHECKPOINT");
    // Each transaction inserts 60 ids, updates the first 30 of them, and deletes the first 10.
    let first = |count| Totals::of((0..ROWS / 100 * 60).filter(|id| id % 60 < count));
    let expected = Tally::from([('c', first(60)), ('u', first(30)), ('d', first(10)), ('-', first(10))]);
    turns::take(report, names, rounds, |turn| runs[turn.number].time(rig, Work::Changes, &expected))
}

/// Measures the snapshot of a table that already has its rows.
pub fn snapshot(report: &mut Report) {
    let worker = Worker::start(Kafka::shared(), DEFAULT_HEAP_MB);
    let figures = measure_snapshots(report, NAMES, [Reader::Json, Reader::Debezium(&worker)], ROWS);
    compare_times(report, &figures);
}

/// Checks that Outfall's memory use does not grow with the size of the table.
pub fn large_snapshot(report: &mut Report) {
    report.row(["Rows", "Seconds", "CPU seconds", "Peak MB"]);
    let [small, large] = [1, 10].map(|millions| {
        let [ours] = measure_snapshots(&mut Report::default(), [NAMES[0]], [Reader::Json], millions * ROWS);
        report.row([
            format!("{millions}M"),
            ours.seconds.spread(),
            ours.cpu_seconds.spread(),
            ours.memory_mb.spread(),
        ]);
        ours.memory_mb.median()
    });
    report.at_most("Memory at 10M rows relative to 1M rows", large / small, 1.1);
}

/// Compares this build with another, on the changes and on a snapshot.
pub fn against_baseline(report: &mut Report) {
    let readers = [Reader::Json, Reader::Baseline];
    let mut rig = backlog::two_host_rig(Kafka::shared());
    let changes = measure_changes(report, &mut rig, ["Changes", "Changes, baseline build"], readers);
    let snapshots = measure_snapshots(report, ["Snapshot", "Snapshot, baseline build"], readers, ROWS);
    for (work, [ours, baseline]) in [("Changes", changes), ("Snapshot", snapshots)] {
        let ratio = ours.cpu_seconds.median() / baseline.cpu_seconds.median();
        report.at_most(&format!("{work}, CPU time relative to the baseline"), ratio, 1.05);
    }
}

fn compare_times(report: &mut Report, [ours, tuned]: &[Figures; 2]) {
    report.at_most("Time relative to tuned Debezium", ours.time_relative_to(tuned), 0.25);
}

/// Measures snapshots of `rows` rows.
fn measure_snapshots<const N: usize>(
    report: &mut Report,
    names: [&str; N],
    readers: [Reader<'_>; N],
    rows: u64,
) -> [Figures; N] {
    let mut rig = backlog::two_host_rig(Kafka::shared());
    let rounds = rounds(3);
    for sql in [TABLES, &insert("1", &rows.to_string()), INSERT_MARKER, "VACUUM ANALYZE", "CHECKPOINT"] {
        rig.pg.execute(sql);
    }
    let runs = plan_runs(&rig, &readers, rounds);
    let expected = Tally::from([('r', Totals::of(1..=rows))]);
    turns::take(report, names, rounds, |turn| {
        runs[turn.number].create_topics(&rig);
        runs[turn.number].time(&mut rig, Work::Snapshot, &expected)
    })
}

/// Outfall with one of two formats, or Debezium in a Kafka Connect worker.
#[derive(Clone, Copy)]
enum Reader<'a> {
    Json,
    Avro,
    /// The build that `BENCH_BASELINE` names, with JSON.
    Baseline,
    Debezium(&'a Worker),
}

/// One reader's turn in one round.
struct Run<'a> {
    reader: Reader<'a>,
    /// The name of the run's connector, which is also the prefix of its topics.
    name: String,
}

/// The runs in the order of their turns.
fn plan_runs<'a>(rig: &Rig, readers: &[Reader<'a>], rounds: usize) -> Vec<Run<'a>> {
    turns::order(readers.len(), rounds)
        .map(|turn| Run { reader: readers[turn.reader], name: format!("{}_{}", rig.name, turn.number) })
        .collect()
}

impl Run<'_> {
    fn topic(&self, table: &str) -> String {
        format!("{}.public.{table}", self.name)
    }

    fn create_topics(&self, rig: &Rig) {
        rig.kafka.create_topics(&[self.topic("orders")], PARTITIONS);
        rig.kafka.create_topics(&[self.topic("zmark")], 1);
    }

    /// Points the rig's connector file at this run.
    fn configure_rig(&self, rig: &mut Rig, work: Work) {
        let backfill = work == Work::Snapshot;
        let format = if matches!(self.reader, Reader::Avro) { "avro" } else { "json" };
        let section = |table| {
            format!(
                "[[table]]\ntable = '{table}'\nbackfill = {backfill}\nkey_format = '{format}'\npayload_format = '{format}'\n"
            )
        };
        rig.name = self.name.clone();
        rig.binary = matches!(self.reader, Reader::Baseline).then(turns::baseline_binary);
        rig.file.table = String::new();
        rig.file.extra_sections = section("orders") + &section("zmark");
        if matches!(self.reader, Reader::Avro) {
            rig.file.extra_sections += &format!("[registry]\nurl = '{}'", Registry::shared().url());
        }
    }

    fn debezium_config(&self, rig: &Rig, snapshot_mode: &str) -> serde_json::Value {
        let more = json!({
            "publication.name": "shared", "table.include.list": "public.orders,public.zmark", "snapshot.mode": snapshot_mode,
            "key.converter": JSON_CONVERTER, "key.converter.schemas.enable": "false",
            "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": "false",
        });
        debezium::config(&self.name, &rig.pg, debezium::FOR_THROUGHPUT, more)
    }

    /// Measures this run, and checks its records.
    ///
    /// Debezium's clock starts only once it is streaming, or, for a snapshot, once it has created its slot.
    fn time(&self, rig: &mut Rig, work: Work, expected: &Tally) -> Reading {
        self.configure_rig(rig, work);
        let markers = follower(rig.kafka, &[self.topic("zmark")], 1, false);
        let mut client = rig.pg.client();
        if work == Work::Changes {
            // Skip the marker that was published before the backlog.
            receive(&markers);
        }
        let reading = if let Reader::Debezium(worker) = self.reader {
            if work == Work::Snapshot {
                worker.0.api.call_ok(
                    "PUT",
                    &format!("/connectors/{}/config", self.name),
                    &self.debezium_config(rig, "initial"),
                );
                let sql = format!("SELECT FROM pg_replication_slots WHERE slot_name = '{}'", self.name);
                wait_for("Debezium's slot", || client.execute(&sql, &[]).unwrap() == 1);
            } else {
                worker.resume(&self.name);
                wait_for("Debezium to stream", || debezium::is_streaming(&mut client, &self.name));
            }
            turns::time_debezium(worker, &self.name, rig, &markers)
        } else {
            turns::time_outfall(rig, &markers)
        };
        assert_eq!(&self.tally(rig), expected, "{}", self.name);
        rig.kafka.delete_topics(&[self.topic("orders")]);
        reading
    }

    fn tally(&self, rig: &Rig) -> Tally {
        let mut tally = Tally::new();
        rig.kafka.read(&self.topic("orders"), "read_committed", |record| {
            let parse = |bytes: &[u8]| match self.reader {
                Reader::Avro => Registry::shared().decode(bytes),
                _ => serde_json::from_slice(bytes).unwrap(),
            };
            let key = parse(record.key.as_ref().unwrap());
            let op = match &record.value {
                Some(value) => parse(value)["op"].as_str().unwrap().chars().next().unwrap(),
                None => '-',
            };
            tally.entry(op).or_default().add(key["id"].as_u64().unwrap());
        });
        tally
    }
}
