//! Backlogs, drained in turns by each reader from a slot of its own on the same WAL.
//!
//! The last row of a backlog goes to a topic of its own, and the clock stops when a `read_committed`
//! consumer gets it. Then the other topics are read back and set against the table.

use std::time::Duration;

use crate::backlog::{self, Backlog, PARTITIONS, Tally, USUAL, follower, receive};
use crate::chart;
use crate::debezium::{self, Worker};
use crate::meter::{Meter, Reading};
use crate::report::{Report, Sample, rounds};
use crate::rig::{Registry, Rig, wait_for};
use crate::turns::{self, Figures};

const MARK: &str = "INSERT INTO outbox (aggregatetype) VALUES ('mark')";
const SCHEMA: &str = r#"{"type": "record", "name": "Moved", "fields": [{"name": "note", "type": "string"}, {"name": "proof", "type": "string"},
    {"name": "at", "type": {"type": "bytes", "logicalType": "decimal", "precision": 18, "scale": 6}}]}"#;
/// Beside its two strings a record has the head, their lengths of two bytes, and a decimal of seven with its length.
const AVRO_BYTES: &str = "length(payload ->> 'note') + length(payload ->> 'proof') + 5 + 2 + 2 + 8";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Outfall,
    /// The build of Outfall that `BENCH_BASELINE` names.
    Baseline,
    UnderAvro,
    Recvlogical,
    Tuned,
    Untuned,
}

struct Run<'a> {
    reader: Reader,
    worker: Option<&'a Worker>,
    /// Of its connector, its slot and its topics.
    name: String,
}

impl Reader {
    fn name(self) -> &'static str {
        match self {
            Reader::Outfall => "Outfall",
            Reader::Baseline => "Outfall, baseline build",
            Reader::UnderAvro => "Outfall, with a contract",
            Reader::Recvlogical => "pg_recvlogical",
            Reader::Tuned => "Debezium, tuned",
            Reader::Untuned => "Debezium, defaults",
        }
    }
}

pub fn usual(report: &mut Report) {
    let readers = [Reader::Outfall, Reader::Recvlogical, Reader::Tuned, Reader::Untuned];
    let all = race(report, USUAL, readers, rounds(5));
    let [ours, plain, tuned, _] = &all;
    let ratio = |figure: fn(&Figures) -> &Sample, other| figure(ours).median() / figure(other).median();
    report.at_most("Time relative to pg_recvlogical", ratio(|of| &of.seconds, plain), 0.85);
    report.at_most("Time relative to tuned Debezium", ratio(|of| &of.seconds, tuned), 0.5);
    report.at_most("CPU time relative to tuned Debezium", ratio(|of| &of.cpu_seconds, tuned), 1.0 / 6.0);
    report.at_most("Memory relative to tuned Debezium", ratio(|of| &of.memory_mb, tuned), 1.0 / 25.0);
    let panel = |title, figure: fn(&Figures) -> &Sample| (title, all.iter().map(figure).collect());
    let panels = [
        panel("Seconds for 1M rows", |of| &of.seconds),
        panel("CPU seconds", |of| &of.cpu_seconds),
        panel("Peak memory, MB", |of| &of.memory_mb),
    ];
    report.chart = Some(chart::bars(&readers.map(Reader::name), &panels));
}

/// Compares this build with another, to show whether a change has cost speed.
pub fn against_baseline(report: &mut Report) {
    let [ours, baseline] = race(report, USUAL, [Reader::Outfall, Reader::Baseline], rounds(7));
    report.at_most(
        "Time, as a share of the baseline's",
        ours.seconds.median() / baseline.seconds.median(),
        1.05,
    );
}

pub fn single_rows(report: &mut Report) {
    variant(report, Backlog { rows_per_transaction: 1, ..USUAL });
}

pub fn one_transaction(report: &mut Report) {
    variant(report, Backlog { rows_per_transaction: USUAL.rows, ..USUAL });
}

pub fn large_payloads(report: &mut Report) {
    variant(report, Backlog { rows: 100_000, digests: 306, ..USUAL });
}

pub fn all_metadata(report: &mut Report) {
    variant(report, Backlog { metadata_share: 1.0, ..USUAL });
}

pub fn many_topics(report: &mut Report) {
    variant(report, Backlog { topics: 200, ..USUAL });
}

fn variant(report: &mut Report, backlog: Backlog) {
    let [ours, _, tuned] =
        race(report, backlog, [Reader::Outfall, Reader::Recvlogical, Reader::Tuned], rounds(3));
    report.at_most("Time relative to tuned Debezium", ours.seconds.median() / tuned.seconds.median(), 1.0);
}

pub fn under_avro(report: &mut Report) {
    let [plain, encoded] = race(report, USUAL, [Reader::Outfall, Reader::UnderAvro], rounds(5));
    report.at_most(
        "Time with a contract relative to no contract",
        encoded.seconds.median() / plain.seconds.median(),
        1.5,
    );
}

pub fn ten_million(report: &mut Report) {
    report.row(["Rows", "Seconds", "CPU seconds", "Peak MB"]);
    let [small, large] = [1, 10].map(|millions| {
        let [ours] = race(
            &mut Report::default(),
            Backlog { rows: millions * USUAL.rows, ..USUAL },
            [Reader::Outfall],
            rounds(3),
        );
        report.row([
            format!("{millions}M"),
            ours.seconds.spread(),
            ours.cpu_seconds.spread(),
            ours.memory_mb.spread(),
        ]);
        ours
    });
    report.at_most(
        "Time at 10M rows relative to 1M rows",
        large.seconds.median() / small.seconds.median(),
        11.0,
    );
    report.at_most(
        "Memory at 10M rows relative to 1M rows",
        large.memory_mb.median() / small.memory_mb.median(),
        1.1,
    );
}

fn race<const N: usize>(
    report: &mut Report,
    backlog: Backlog,
    readers: [Reader; N],
    rounds: usize,
) -> [Figures; N] {
    let mut rig = backlog::rig();
    rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
    let workers = readers
        .map(|reader| matches!(reader, Reader::Tuned | Reader::Untuned).then(|| Worker::start(rig.kafka)));
    let run = |(number, at): (usize, usize)| Run {
        reader: readers[at],
        worker: workers[at].as_ref(),
        name: format!("{}_{number}", rig.name),
    };
    let runs: Vec<_> = turns::order(N, rounds).map(run).collect();
    runs.iter().for_each(|run| run.prepare(&mut rig));
    rig.pg.execute(MARK);
    runs.iter().for_each(|run| run.stop_after_mark(&mut rig));
    backlog.write(&rig.pg);
    rig.pg.execute(MARK);
    let end = rig.pg.text("SELECT pg_current_wal_lsn()");
    let tally = |bytes| Tally::of_table(&rig.pg, "aggregatetype <> 'mark'", bytes);
    let (plain, encoded) =
        (tally(backlog::JSON_BYTES), readers.contains(&Reader::UnderAvro).then(|| tally(AVRO_BYTES)));
    rig.pg.execute("CHECKPOINT");
    turns::take(report, readers.map(Reader::name), rounds, |number| {
        let run = &runs[number];
        match run.reader {
            Reader::Recvlogical => run.read_wal(&rig, &end),
            Reader::UnderAvro => run.publish(&mut rig, &backlog, encoded.as_ref().unwrap()),
            _ => run.publish(&mut rig, &backlog, &plain),
        }
    })
}

impl Run<'_> {
    fn marks(&self) -> [String; 1] {
        [format!("{}.mark", self.name)]
    }

    /// Makes the rig's connector file this run's.
    fn enter(&self, rig: &mut Rig) {
        rig.name = self.name.clone();
        rig.file.tail.clear();
        rig.binary = (self.reader == Reader::Baseline).then(|| {
            std::env::var("BENCH_BASELINE").expect("BENCH_BASELINE must name a release build of outfall")
        });
        if self.reader == Reader::UnderAvro {
            let (url, topic, schema) =
                (Registry::shared().url(), rig.topic("account"), rig.write("moved.avsc", SCHEMA));
            rig.file.tail =
                format!("[registry]\nurl = '{url}'\n[[contract]]\ntopic = '{topic}'\nschema = '{schema}'");
        }
    }

    fn prepare(&self, rig: &mut Rig) {
        rig.kafka.create_topics(&self.marks(), 1);
        self.enter(rig);
        match (self.reader, self.worker) {
            (Reader::Outfall | Reader::Baseline | Reader::UnderAvro, _) => drop(rig.catch_up()),
            (_, None) => rig
                .pg
                .execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", self.name)),
            (reader, Some(worker)) => worker.add(
                &self.name,
                &rig.pg,
                "shared",
                if reader == Reader::Tuned { debezium::FOR_THROUGHPUT } else { &[] },
            ),
        }
    }

    /// Each connector has then published an event, and is stopped as by an outage.
    fn stop_after_mark(&self, rig: &mut Rig) {
        self.enter(rig);
        if matches!(self.reader, Reader::Outfall | Reader::Baseline | Reader::UnderAvro) {
            rig.catch_up();
        } else if let Some(worker) = self.worker {
            receive(&follower(rig.kafka, &self.marks(), 1, false));
            worker.stop(&self.name, &rig.pg);
        }
    }

    /// Debezium's clock starts only once it streams.
    fn publish(&self, rig: &mut Rig, backlog: &Backlog, expected: &Tally) -> Reading {
        self.enter(rig);
        let topics: Vec<_> = backlog.kinds().iter().map(|kind| rig.topic(kind)).collect();
        rig.kafka.create_topics(&topics, PARTITIONS);
        let (marks, mut client) = (follower(rig.kafka, &self.marks(), 1, false), rig.pg.client());
        receive(&marks);
        let reading = if let Some(worker) = self.worker {
            worker.resume(&self.name);
            wait_for("Debezium to stream", || debezium::is_streaming(&mut client, &self.name));
            turns::time_debezium(worker, &self.name, rig, &marks)
        } else {
            turns::time_outfall(rig, &marks)
        };
        assert_eq!(&Tally::of_topics(rig.kafka, &topics), expected, "{}", self.reader.name());
        rig.kafka.delete_topics(&topics);
        reading
    }

    /// It has read everything if it has confirmed the end.
    fn read_wal(&self, rig: &Rig, end: &str) -> Reading {
        let mut command = crate::rig::command(&format!("{}/pg_recvlogical", rig.pg.bin));
        command.args([
            "-d",
            &rig.pg.url(),
            "--slot",
            &self.name,
            "--start",
            "--endpos",
            end,
            "-f",
            "/dev/null",
            "-F",
            "0",
        ]);
        command.args(["-o", "proto_version=1", "-o", "publication_names=shared"]);
        let (meter, mut process) = (Meter::start(), command.spawn().unwrap());
        let mut last = meter.read(process.id());
        while let Some(reading) = meter.try_read(process.id()) {
            assert!(reading.seconds < backlog::TIMEOUT.as_secs_f64(), "pg_recvlogical does not end");
            last = reading;
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(process.wait().unwrap().success());
        let sql = format!(
            "SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        );
        wait_for("pg_recvlogical's slot to reach the end", || rig.pg.text(&sql) == "t");
        last
    }
}
