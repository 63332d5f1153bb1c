//! Measures how fast Outfall, Debezium and `pg_recvlogical` drain a backlog. They take turns, and each run reads
//! the same WAL through its own slot.
//!
//! A marker event follows the backlog, and goes to its own topic. The clock stops when a `read_committed` consumer
//! receives it. The other topics are then read back and compared with the table.

use std::rc::Rc;
use std::time::Duration;

use crate::backlog::{self, Backlog, PARTITIONS, Tally, follower, receive};
use crate::debezium::{self, Worker};
use crate::meter::{Meter, Reading};
use crate::network;
use crate::report::Report;
use crate::rig::{Kafka, Registry, Rig, wait_for};
use crate::turns::{self, Figures, Turn};

const INSERT_MARKER: &str = "INSERT INTO outbox (aggregatetype) VALUES ('mark')";
const SCHEMA: &str = r#"{"type": "record", "name": "Moved", "fields": [{"name": "note", "type": "string"}, {"name": "proof", "type": "string"},
    {"name": "at", "type": {"type": "bytes", "logicalType": "decimal", "precision": 18, "scale": 6}}]}"#;
/// SQL for the size of a row's Avro record: the two strings, the registry's 5-byte header, 2 bytes for each
/// string's length, and 8 bytes for the 7-byte decimal and its length.
const AVRO_BYTES: &str = "length(payload ->> 'note') + length(payload ->> 'proof') + 5 + 2 + 2 + 8";

/// A program that reads the backlog from Postgres.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Outfall,
    /// The build of Outfall that `BENCH_BASELINE` names.
    Baseline,
    /// Outfall with a contract that encodes the payloads as Avro.
    WithContract,
    /// Outfall with its read pacing switched off, which only a build for tests allows.
    WithoutPacing,
    /// Postgres's own client, which discards what it reads.
    Recvlogical,
    /// Debezium, tuned for throughput.
    Debezium {
        heap_mb: u32,
    },
}

impl Reader {
    fn is_outfall(self) -> bool {
        !matches!(self, Reader::Recvlogical | Reader::Debezium { .. })
    }

    fn name(self) -> String {
        match self {
            Reader::Outfall => "Outfall".into(),
            Reader::Baseline => "Outfall, baseline build".into(),
            Reader::WithContract => "Outfall, with a contract".into(),
            Reader::WithoutPacing => "Outfall, without pacing".into(),
            Reader::Recvlogical => "pg_recvlogical".into(),
            Reader::Debezium { heap_mb } => format!("Debezium, tuned, {heap_mb} MB heap"),
        }
    }
}

/// A backlog that has been written, and a slot from before it for each turn of each reader.
pub struct Contest<const N: usize> {
    rig: Rig,
    backlog: Backlog,
    readers: [Reader; N],
    rounds: usize,
    /// The runs in the order of their turns.
    runs: Vec<Run>,
    /// The LSN at which the backlog ends.
    end: String,
    json_tally: Tally,
    avro_tally: Option<Tally>,
}

/// One turn of one reader.
struct Run {
    reader: Reader,
    /// The Kafka Connect worker, if the reader is Debezium.
    worker: Option<Rc<Worker>>,
    /// The run's connector, slot and topics are named after this.
    name: String,
}

impl<const N: usize> Contest<N> {
    pub fn prepare(backlog: Backlog, readers: [Reader; N], rounds: usize) -> Contest<N> {
        let mut rig = backlog::two_host_rig(Kafka::shared());
        rig.pg.execute("CREATE PUBLICATION shared FOR TABLE outbox");
        let workers = readers.map(|reader| match reader {
            Reader::Debezium { heap_mb } => Some(Rc::new(Worker::start(rig.kafka, heap_mb))),
            _ => None,
        });
        let new_run = |turn: Turn| Run {
            reader: readers[turn.reader],
            worker: workers[turn.reader].clone(),
            name: format!("{}_{}", rig.name, turn.number),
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
        Contest { rig, backlog, readers, rounds, runs, end, json_tally, avro_tally }
    }

    /// Makes Outfall reach Postgres at another of its addresses.
    pub fn connect_outfall_to(&mut self, address: &str) {
        self.rig.file.url = network::tls_url(&self.rig.pg, address);
    }

    /// Lets each reader drain the backlog in each round, and returns each reader's figures.
    pub fn measure(mut self, report: &mut Report) -> [Figures; N] {
        let names = self.readers.map(Reader::name);
        turns::take(report, names.each_ref().map(String::as_str), self.rounds, |turn| self.run(turn.number))
    }

    /// Measures the turn with this number.
    pub fn run(&mut self, number: usize) -> Reading {
        let run = &self.runs[number];
        match run.reader {
            Reader::Recvlogical => run.read_wal(&self.rig, &self.end),
            Reader::WithContract => {
                run.publish(&mut self.rig, &self.backlog, self.avro_tally.as_ref().unwrap())
            }
            _ => run.publish(&mut self.rig, &self.backlog, &self.json_tally),
        }
    }
}

impl Run {
    fn marker_topics(&self) -> [String; 1] {
        [format!("{}.mark", self.name)]
    }

    /// Points the rig's name, connector file and binary at this run.
    fn configure_rig(&self, rig: &mut Rig) {
        rig.name = self.name.clone();
        rig.file.extra_sections.clear();
        rig.variables.clear();
        if self.reader == Reader::WithoutPacing {
            rig.variables.push(("OUTFALL_NO_PACING", "1".into()));
        }
        rig.binary = (self.reader == Reader::Baseline).then(turns::baseline_binary);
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
        } else if let Some(worker) = &self.worker {
            worker.add(&self.name, &rig.pg, "shared", debezium::FOR_THROUGHPUT);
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
        } else if let Some(worker) = &self.worker {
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
        let reading = if let Some(worker) = &self.worker {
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
            &rig.file.url,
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
