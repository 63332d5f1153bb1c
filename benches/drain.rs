//! Measures how fast Outfall, Debezium and `pg_recvlogical` drain a backlog. They take turns, and each run reads
//! the same WAL through its own slot.
//!
//! A marker event follows the backlog, and goes to its own topic. The clock stops when a `read_committed` consumer
//! receives it. The other topics are then read back and compared with the table.

use std::time::Duration;

use crate::backlog::{self, Backlog, PARTITIONS, Tally, USUAL, follower, receive};
use crate::chart;
use crate::debezium::{self, Worker};
use crate::meter::{Meter, Reading};
use crate::report::{Report, Sample, rounds};
use crate::rig::{Registry, Rig, wait_for};
use crate::turns::{self, Figures};

const INSERT_MARKER: &str = "INSERT INTO outbox (aggregatetype) VALUES ('mark')";
const SCHEMA: &str = r#"{"type": "record", "name": "Moved", "fields": [{"name": "note", "type": "string"}, {"name": "proof", "type": "string"},
    {"name": "at", "type": {"type": "bytes", "logicalType": "decimal", "precision": 18, "scale": 6}}]}"#;
/// SQL for the size of a row's Avro record: the two strings, the registry's 5-byte header, 2 bytes for each
/// string's length, and 8 bytes for the 7-byte decimal and its length.
const AVRO_BYTES: &str = "length(payload ->> 'note') + length(payload ->> 'proof') + 5 + 2 + 2 + 8";

/// A program that reads the backlog from Postgres.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reader {
    Outfall,
    /// The build of Outfall that `BENCH_BASELINE` names.
    Baseline,
    /// Outfall with a contract that encodes the payloads as Avro.
    WithContract,
    /// Postgres's own client, which discards what it reads.
    Recvlogical,
    TunedDebezium,
    DefaultDebezium,
}

/// One turn of one reader.
struct Run<'a> {
    reader: Reader,
    /// The Kafka Connect worker, if the reader is Debezium.
    worker: Option<&'a Worker>,
    /// The run's connector, slot and topics are named after this.
    name: String,
}

impl Reader {
    fn is_outfall(self) -> bool {
        matches!(self, Reader::Outfall | Reader::Baseline | Reader::WithContract)
    }

    fn name(self) -> &'static str {
        match self {
            Reader::Outfall => "Outfall",
            Reader::Baseline => "Outfall, baseline build",
            Reader::WithContract => "Outfall, with a contract",
            Reader::Recvlogical => "pg_recvlogical",
            Reader::TunedDebezium => "Debezium, tuned",
            Reader::DefaultDebezium => "Debezium, defaults",
        }
    }
}

/// The main benchmark: every reader on the usual backlog. It also draws the chart.
pub fn usual(report: &mut Report) {
    let readers = [Reader::Outfall, Reader::Recvlogical, Reader::TunedDebezium, Reader::DefaultDebezium];
    let all_figures = measure(report, USUAL, readers, rounds(5));
    let [outfall, recvlogical, tuned, _] = &all_figures;
    let ratio = |figure: fn(&Figures) -> &Sample, other| figure(outfall).median() / figure(other).median();
    report.at_most("Time relative to pg_recvlogical", ratio(|figures| &figures.seconds, recvlogical), 0.85);
    report.at_most("Time relative to tuned Debezium", ratio(|figures| &figures.seconds, tuned), 0.5);
    report.at_most(
        "CPU time relative to tuned Debezium",
        ratio(|figures| &figures.cpu_seconds, tuned),
        1.0 / 6.0,
    );
    report.at_most(
        "Memory relative to tuned Debezium",
        ratio(|figures| &figures.memory_mb, tuned),
        1.0 / 25.0,
    );
    let panel = |title, figure: fn(&Figures) -> &Sample| (title, all_figures.iter().map(figure).collect());
    let panels = [
        panel("Seconds for 1M rows", |figures| &figures.seconds),
        panel("CPU seconds", |figures| &figures.cpu_seconds),
        panel("Peak memory, MB", |figures| &figures.memory_mb),
    ];
    report.chart = Some(chart::bars(&readers.map(Reader::name), &panels));
}

/// Compares this build with another, to show whether a change has made Outfall slower.
pub fn against_baseline(report: &mut Report) {
    let [outfall, baseline] = measure(report, USUAL, [Reader::Outfall, Reader::Baseline], rounds(7));
    report.at_most(
        "Time relative to the baseline",
        outfall.seconds.median() / baseline.seconds.median(),
        1.05,
    );
}

pub fn single_rows(report: &mut Report) {
    measure_variant(report, Backlog { rows_per_transaction: 1, ..USUAL });
}

pub fn one_transaction(report: &mut Report) {
    measure_variant(report, Backlog { rows_per_transaction: USUAL.rows, ..USUAL });
}

pub fn large_payloads(report: &mut Report) {
    measure_variant(report, Backlog { rows: 100_000, digests: 306, ..USUAL });
}

pub fn all_metadata(report: &mut Report) {
    measure_variant(report, Backlog { metadata_share: 1.0, ..USUAL });
}

pub fn many_topics(report: &mut Report) {
    measure_variant(report, Backlog { topics: 200, ..USUAL });
}

/// Compares the readers on a backlog of another shape. Outfall must be at least as fast as tuned Debezium.
fn measure_variant(report: &mut Report, backlog: Backlog) {
    let [outfall, _, tuned] =
        measure(report, backlog, [Reader::Outfall, Reader::Recvlogical, Reader::TunedDebezium], rounds(3));
    report.at_most("Time relative to tuned Debezium", outfall.seconds.median() / tuned.seconds.median(), 1.0);
}

/// Measures the cost of encoding payloads as Avro.
pub fn under_avro(report: &mut Report) {
    let [plain, encoded] = measure(report, USUAL, [Reader::Outfall, Reader::WithContract], rounds(5));
    report.at_most(
        "Time with a contract relative to no contract",
        encoded.seconds.median() / plain.seconds.median(),
        1.5,
    );
}

/// Checks that time grows linearly with the backlog, and that memory stays flat.
pub fn ten_million(report: &mut Report) {
    report.row(["Rows", "Seconds", "CPU seconds", "Peak MB"]);
    let [small, large] = [1, 10].map(|millions| {
        let [outfall] = measure(
            &mut Report::default(),
            Backlog { rows: millions * USUAL.rows, ..USUAL },
            [Reader::Outfall],
            rounds(3),
        );
        report.row([
            format!("{millions}M"),
            outfall.seconds.spread(),
            outfall.cpu_seconds.spread(),
            outfall.memory_mb.spread(),
        ]);
        outfall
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

/// Writes the backlog once, lets each reader drain it in each round, and returns each reader's figures.
fn measure<const N: usize>(
    report: &mut Report,
    backlog: Backlog,
    readers: [Reader; N],
    rounds: usize,
) -> [Figures; N] {
    let mut rig = backlog::rig();
    rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
    let workers = readers.map(|reader| {
        matches!(reader, Reader::TunedDebezium | Reader::DefaultDebezium).then(|| Worker::start(rig.kafka))
    });
    let new_run = |(number, reader_index): (usize, usize)| Run {
        reader: readers[reader_index],
        worker: workers[reader_index].as_ref(),
        name: format!("{}_{number}", rig.name),
    };
    let runs: Vec<_> = turns::order(N, rounds).map(new_run).collect();
    // Every slot must exist before the backlog is written.
    for run in &runs {
        run.prepare(&mut rig);
    }
    rig.pg.execute(INSERT_MARKER);
    for run in &runs {
        run.publish_marker_and_stop(&mut rig);
    }
    backlog.write(&rig.pg);
    rig.pg.execute(INSERT_MARKER);
    let end = rig.pg.text("SELECT pg_current_wal_lsn()");
    let tally = |bytes| Tally::of_table(&rig.pg, "aggregatetype <> 'mark'", bytes);
    let json_tally = tally(backlog::JSON_BYTES);
    let avro_tally = readers.contains(&Reader::WithContract).then(|| tally(AVRO_BYTES));
    rig.pg.execute("CHECKPOINT");
    turns::take(report, readers.map(Reader::name), rounds, |number| {
        let run = &runs[number];
        match run.reader {
            Reader::Recvlogical => run.read_wal(&rig, &end),
            Reader::WithContract => run.publish(&mut rig, &backlog, avro_tally.as_ref().unwrap()),
            _ => run.publish(&mut rig, &backlog, &json_tally),
        }
    })
}

impl Run<'_> {
    fn marker_topics(&self) -> [String; 1] {
        [format!("{}.mark", self.name)]
    }

    /// Points the rig's name, connector file and binary at this run.
    fn configure_rig(&self, rig: &mut Rig) {
        rig.name = self.name.clone();
        rig.file.extra_sections.clear();
        rig.binary = (self.reader == Reader::Baseline).then(|| {
            std::env::var("BENCH_BASELINE").expect("BENCH_BASELINE must name a release build of outfall")
        });
        if self.reader == Reader::WithContract {
            let url = Registry::shared().url();
            let topic = rig.topic("account");
            let schema = rig.write_file("moved.avsc", SCHEMA);
            rig.file.extra_sections =
                format!("[registry]\nurl = '{url}'\n[[contract]]\ntopic = '{topic}'\nschema = '{schema}'");
        }
    }

    /// Creates the run's marker topic and slot.
    fn prepare(&self, rig: &mut Rig) {
        rig.kafka.create_topics(&self.marker_topics(), 1);
        self.configure_rig(rig);
        if self.reader.is_outfall() {
            rig.catch_up();
        } else if let Some(worker) = self.worker {
            let settings = if self.reader == Reader::TunedDebezium { debezium::FOR_THROUGHPUT } else { &[] };
            worker.add(&self.name, &rig.pg, "shared", settings);
        } else {
            rig.pg
                .execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", self.name));
        }
    }

    /// Lets the connector publish the first marker and stops it, so that its timed run resumes as after an outage.
    fn publish_marker_and_stop(&self, rig: &mut Rig) {
        self.configure_rig(rig);
        if self.reader.is_outfall() {
            rig.catch_up();
        } else if let Some(worker) = self.worker {
            receive(&follower(rig.kafka, &self.marker_topics(), 1, false));
            worker.stop(&self.name, &rig.pg);
        }
    }

    /// Times Outfall or Debezium, and checks what it published. Debezium's clock starts only once it is streaming.
    fn publish(&self, rig: &mut Rig, backlog: &Backlog, expected: &Tally) -> Reading {
        self.configure_rig(rig);
        let topics: Vec<_> = backlog.kinds().iter().map(|kind| rig.topic(kind)).collect();
        rig.kafka.create_topics(&topics, PARTITIONS);
        let markers = follower(rig.kafka, &self.marker_topics(), 1, false);
        let mut client = rig.pg.client();
        // Skip the marker that was published before the backlog.
        receive(&markers);
        let reading = if let Some(worker) = self.worker {
            worker.resume(&self.name);
            wait_for("Debezium to stream", || debezium::is_streaming(&mut client, &self.name));
            turns::time_debezium(worker, &self.name, rig, &markers)
        } else {
            turns::time_outfall(rig, &markers)
        };
        assert_eq!(&Tally::of_topics(rig.kafka, &topics), expected, "{}", self.reader.name());
        rig.kafka.delete_topics(&topics);
        reading
    }

    /// Times `pg_recvlogical` up to the LSN `end`. Its slot must confirm `end`, which proves that it read
    /// everything.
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
        let meter = Meter::start();
        let mut process = command.spawn().unwrap();
        let mut last_reading = meter.read(process.id());
        while let Some(reading) = meter.try_read(process.id()) {
            assert!(reading.seconds < backlog::TIMEOUT.as_secs_f64(), "pg_recvlogical does not end");
            last_reading = reading;
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(process.wait().unwrap().success());
        let sql = format!(
            "SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        );
        wait_for("pg_recvlogical's slot to reach the end", || rig.pg.text(&sql) == "t");
        last_reading
    }
}
