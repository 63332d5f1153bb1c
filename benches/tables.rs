//! An ordinary table's changes and its snapshot, as envelopes in JSON without schemas.
//!
//! The clock stops at a row of the table `zmark`, which is written last, or read last.

use std::collections::BTreeMap;

use serde_json::json;

use crate::backlog::{self, PARTITIONS, follower, receive};
use crate::debezium::{self, Worker};
use crate::meter::Reading;
use crate::report::{Report, rounds};
use crate::rig::{JSON_CONVERTER, Rig, wait_for};
use crate::turns::{self, Figures};

const ROWS: u64 = 1_000_000;
const NAMES: [&str; 2] = ["Outfall", "Debezium, tuned"];
const TABLES: &str = "
    CREATE TABLE orders (id bigint PRIMARY KEY, customer uuid, state text, items int, total numeric(12, 2), placed timestamptz, note text);
    CREATE TABLE zmark (id serial PRIMARY KEY); CREATE PUBLICATION shared FOR TABLE orders, zmark";
const MARK: &str = "INSERT INTO zmark DEFAULT VALUES";

/// For each `op`, the count of its records and the sum of their ids. `-` is a tombstone.
type Tally = BTreeMap<char, (u64, u64)>;

fn insert(first: &str, last: &str) -> String {
    format!(
        "INSERT INTO orders SELECT n, gen_random_uuid(), 'placed', n % 9, random() * 1000, clock_timestamp(), \
         'leave it at the door ' || md5(n::text) || md5(random()::text) FROM generate_series({first}, {last}) n"
    )
}

fn tally_of(ids: impl Iterator<Item = u64>) -> (u64, u64) {
    ids.fold((0, 0), |(count, sum), id| (count + 1, sum + id))
}

/// Each transaction has 60 inserts, 30 updates and 10 deletes.
pub fn changes(report: &mut Report) {
    let (mut rig, rounds) = (backlog::rig(), rounds(3));
    let worker = Worker::start(rig.kafka);
    rig.pg.execute(TABLES);
    let runs = runs(&rig, Some(&worker), rounds);
    for run in &runs {
        run.enter(&mut rig, false);
        run.create_topics(&rig);
        match run.worker {
            Some(worker) => worker.0.api.add(&run.name, &run.config(&rig, "no_data"), &rig.pg, &run.name),
            None => drop(rig.catch_up()),
        }
    }
    rig.pg.execute(MARK);
    for run in &runs {
        run.enter(&mut rig, false);
        match run.worker {
            Some(worker) => {
                receive(&follower(rig.kafka, &[run.topic("zmark")], 1, false));
                worker.stop(&run.name, &rig.pg)
            }
            None => drop(rig.catch_up()),
        }
    }
    rig.pg.execute(&format!(
        "DO $$ BEGIN FOR t IN 0..{} LOOP {}; UPDATE orders SET state = 'paid' WHERE id BETWEEN t * 60 AND t * 60 + 29; \
         DELETE FROM orders WHERE id BETWEEN t * 60 AND t * 60 + 9; COMMIT; END LOOP; END $$",
        ROWS / 100 - 1,
        insert("t * 60", "t * 60 + 59")
    ));
    rig.pg.execute(MARK);
    rig.pg.execute("CHECKPOINT");
    let first = |count| tally_of((0..ROWS / 100 * 60).filter(|id| id % 60 < count));
    let expected = Tally::from([('c', first(60)), ('u', first(30)), ('d', first(10)), ('-', first(10))]);
    let figures = turns::take(report, NAMES, rounds, |number| runs[number].time(&mut rig, false, &expected));
    judge(report, &figures);
}

pub fn snapshot(report: &mut Report) {
    let figures = snapshots(report, NAMES, ROWS);
    judge(report, &figures);
}

pub fn large_snapshot(report: &mut Report) {
    report.row(["Rows", "Seconds", "CPU seconds", "Peak MB"]);
    let [small, large] = [1, 10].map(|millions| {
        let [ours] = snapshots(&mut Report::default(), [NAMES[0]], millions * ROWS);
        report.row([
            format!("{millions}M"),
            ours.seconds.spread(),
            ours.cpu_seconds.spread(),
            ours.memory_mb.spread(),
        ]);
        ours.memory_mb.median()
    });
    report.at_most("Memory at 10M, over that at 1M", large / small, 1.1);
}

fn judge(report: &mut Report, [ours, tuned]: &[Figures; 2]) {
    report.at_most("Time, over tuned Debezium's", ours.seconds.median() / tuned.seconds.median(), 0.5);
}

fn snapshots<const N: usize>(report: &mut Report, names: [&str; N], rows: u64) -> [Figures; N] {
    let (mut rig, rounds) = (backlog::rig(), rounds(3));
    let worker = (N > 1).then(|| Worker::start(rig.kafka));
    for sql in [TABLES, &insert("1", &rows.to_string()), MARK, "VACUUM ANALYZE", "CHECKPOINT"] {
        rig.pg.execute(sql);
    }
    let (runs, expected) = (runs(&rig, worker.as_ref(), rounds), Tally::from([('r', tally_of(1..=rows))]));
    turns::take(report, names, rounds, |number| {
        runs[number].create_topics(&rig);
        runs[number].time(&mut rig, true, &expected)
    })
}

struct Run<'a> {
    /// `None`: it is Outfall's.
    worker: Option<&'a Worker>,
    name: String,
}

fn runs<'a>(rig: &Rig, worker: Option<&'a Worker>, rounds: usize) -> Vec<Run<'a>> {
    let run =
        |(number, at)| Run { worker: worker.filter(|_| at == 1), name: format!("{}_{number}", rig.name) };
    turns::order(1 + usize::from(worker.is_some()), rounds).map(run).collect()
}

impl Run<'_> {
    fn topic(&self, table: &str) -> String {
        format!("{}.public.{table}", self.name)
    }

    fn create_topics(&self, rig: &Rig) {
        rig.kafka.create_topics(&[self.topic("orders")], PARTITIONS);
        rig.kafka.create_topics(&[self.topic("zmark")], 1);
    }

    /// Makes the rig's connector file this run's.
    fn enter(&self, rig: &mut Rig, backfill: bool) {
        let section = |table| format!("[[table]]\ntable = '{table}'\nbackfill = {backfill}\n");
        (rig.name, rig.file.table, rig.file.tail) =
            (self.name.clone(), String::new(), section("orders") + &section("zmark"));
    }

    fn config(&self, rig: &Rig, snapshot_mode: &str) -> serde_json::Value {
        let more = json!({
            "publication.name": "shared", "table.include.list": "public.orders,public.zmark", "snapshot.mode": snapshot_mode,
            "key.converter": JSON_CONVERTER, "key.converter.schemas.enable": "false",
            "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": "false",
        });
        debezium::config(&self.name, &rig.pg, debezium::FOR_THROUGHPUT, more)
    }

    /// Debezium's clock starts only once it streams, or has made its slot.
    fn time(&self, rig: &mut Rig, is_snapshot: bool, expected: &Tally) -> Reading {
        self.enter(rig, is_snapshot);
        let (marks, mut client) = (follower(rig.kafka, &[self.topic("zmark")], 1, false), rig.pg.client());
        if !is_snapshot {
            receive(&marks);
        }
        let reading = if let Some(worker) = self.worker {
            if is_snapshot {
                worker.0.api.must(
                    "PUT",
                    &format!("/connectors/{}/config", self.name),
                    &self.config(rig, "initial"),
                );
                let sql = format!("SELECT FROM pg_replication_slots WHERE slot_name = '{}'", self.name);
                wait_for("Debezium's slot", || client.execute(&sql, &[]).unwrap() == 1);
            } else {
                worker.resume(&self.name);
                wait_for("Debezium to stream", || debezium::is_streaming(&mut client, &self.name));
            }
            turns::time_debezium(worker, &self.name, rig, &marks)
        } else {
            turns::time_outfall(rig, &marks)
        };
        assert_eq!(&self.tally(rig), expected, "{}", self.name);
        rig.kafka.delete_topics(&[self.topic("orders")]);
        reading
    }

    fn tally(&self, rig: &Rig) -> Tally {
        let mut tally = Tally::new();
        rig.kafka.read(&self.topic("orders"), "read_committed", |record| {
            let key: serde_json::Value = serde_json::from_slice(record.key.as_ref().unwrap()).unwrap();
            let op = record
                .value
                .as_ref()
                .map_or('-', |_| record.text().split_once("\"op\":\"").unwrap().1.chars().next().unwrap());
            let (count, sum) = tally.entry(op).or_default();
            (*count, *sum) = (*count + 1, *sum + key["id"].as_u64().unwrap());
        });
        tally
    }
}
