//! Many connectors on several workers that share their brokers. Each connector has its own outbox, in one database.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::machine::{free_port, new_folder, wait_for};
use super::{Bridge, Record, RestClient, Rig};

pub struct Fleet {
    pub rig: Rig,
    pub connector_count: usize,
    pub workers: Vec<FleetWorker>,
    writer: Option<(Arc<AtomicBool>, JoinHandle<()>)>,
}

pub struct FleetWorker {
    pub bridge: Bridge,
    /// Holds this worker's own copy of the connector files.
    pub folder: PathBuf,
}

impl FleetWorker {
    /// The connectors that are in this state on this very worker.
    pub fn connectors_in(&self, state: &str) -> BTreeSet<String> {
        let (_, text) = self.bridge.get("/metrics").unwrap_or_default();
        let end = format!("\",state=\"{state}\"}} 1");
        let name = |line: &str| {
            Some(line.strip_prefix("outfall_connector_state{connector=\"")?.strip_suffix(&end)?.to_owned())
        };
        text.lines().filter_map(name).collect()
    }

    /// The value of a metric that is about the whole worker.
    pub fn gauge(&self, name: &str) -> Option<usize> {
        let (_, text) = self.bridge.get("/metrics")?;
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
    }

    pub fn api(&self) -> RestClient {
        RestClient(format!("http://{}", self.bridge.listen))
    }
}

impl Fleet {
    /// Creates the outboxes and their topics, and starts no worker.
    pub fn new(connector_count: usize) -> Fleet {
        let settings = ["max_replication_slots", "max_wal_senders", "max_connections"]
            .map(|name| format!("{name} = {}", 50 + 4 * connector_count));
        Fleet::on(Rig::with(&settings.each_ref().map(String::as_str)), connector_count)
    }

    pub fn on(rig: Rig, connector_count: usize) -> Fleet {
        let fleet = Fleet { rig, connector_count, workers: Vec::new(), writer: None };
        for index in 0..connector_count {
            fleet.rig.pg.execute(&format!(
                "CREATE TABLE outbox_{index} (id bigserial PRIMARY KEY, aggregateid text DEFAULT 'k', payload text DEFAULT '')"
            ));
        }
        fleet
            .rig
            .kafka
            .create_topics(&Vec::from_iter((0..connector_count).map(|index| fleet.name(index))), 1);
        fleet
    }

    /// The name of a connector, and of its topic.
    pub fn name(&self, index: usize) -> String {
        format!("{}_{index}", self.rig.name)
    }

    /// The name of the config topic, and of the workers' group.
    pub fn shared_topic(&self) -> String {
        format!("shared.{}", self.rig.name)
    }

    /// A connector's file, which ends in its `[[outbox]]` section.
    pub fn file(&self, index: usize) -> String {
        let (url, name) = (self.rig.pg.url(), self.name(index));
        format!(
            "[postgres]\nurl = '{url}'\n[kafka]\n[[outbox]]\ntable = 'outbox_{index}'\ntopic = '{name}'\nbackfill = true\n"
        )
    }

    pub fn path(&self, worker: usize, index: usize) -> PathBuf {
        self.workers[worker].folder.join(format!("{}.toml", self.name(index)))
    }

    /// Starts a worker with the files of all connectors.
    pub fn add_worker(&mut self) {
        let folder = new_folder("worker");
        for index in 0..self.connector_count {
            std::fs::write(folder.join(format!("{}.toml", self.name(index))), self.file(index)).unwrap();
        }
        self.add_worker_in(folder, &[]);
    }

    pub fn add_worker_in(&mut self, folder: PathBuf, arguments: &[&str]) {
        let listen = format!("127.0.0.1:{}", free_port());
        let mut command = self.rig.outfall();
        command.arg("run").arg(&folder).args(["--listen", &listen, "--brokers", &self.rig.file.brokers]);
        let mut bridge =
            Bridge::spawn(command.args(["--connectors-topic", &self.shared_topic()]).args(arguments));
        bridge.listen = listen;
        self.workers.push(FleetWorker { bridge, folder });
    }

    /// The connectors that each worker publishes.
    pub fn spread(&self) -> Vec<BTreeSet<String>> {
        self.workers.iter().map(|worker| worker.connectors_in("streaming")).collect()
    }

    /// The number of connections that are waiting for the lock of a slot's holder.
    pub fn standby_connections(&self) -> usize {
        let sql = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND wait_event = 'advisory'";
        self.rig.pg.number(sql) as usize
    }

    /// Whether every connector streams, no worker has two more than another, and each connector has one standby.
    pub fn is_settled(&self) -> bool {
        let counts = Vec::from_iter(self.spread().iter().map(BTreeSet::len));
        let standbys = if self.workers.len() > 1 { self.connector_count } else { 0 };
        counts.iter().sum::<usize>() == self.connector_count
            && counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1
            && self
                .workers
                .iter()
                .all(|worker| worker.gauge("outfall_fleet_workers") == Some(self.workers.len()))
            && self.standby_connections() == standbys
    }

    #[track_caller]
    pub fn wait_until_settled(&self) {
        wait_for("the fleet to settle", || self.is_settled());
    }

    /// Inserts one row into each outbox, again and again with this pause.
    pub fn start_writing(&mut self, pause: Duration) {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (mut client, flag, count) = (self.rig.pg.client(), is_stopped.clone(), self.connector_count);
        let thread = std::thread::spawn(move || {
            for index in (0..count).cycle().take_while(|_| !flag.load(Ordering::Relaxed)) {
                if client.batch_execute(&format!("INSERT INTO outbox_{index} DEFAULT VALUES")).is_err() {
                    return;
                }
                std::thread::sleep(pause / count as u32);
            }
        });
        self.writer = Some((is_stopped, thread));
    }

    pub fn stop_writing(&mut self) {
        if let Some((is_stopped, thread)) = self.writer.take() {
            is_stopped.store(true, Ordering::Relaxed);
            thread.join().unwrap();
        }
    }

    /// Waits until the connector has published its outbox, and asserts that its topic has each row once and in order.
    #[track_caller]
    pub fn wait_for_rows(&self, index: usize) -> Vec<Record> {
        let expected = self.rig.pg.column(&format!("SELECT id::text FROM outbox_{index} o ORDER BY o.id"));
        let mut records = Vec::new();
        wait_for(&format!("the last row of {}", self.name(index)), || {
            records = self.rig.kafka.visible_records(&self.name(index));
            records.last().and_then(|record| record.header("id")).as_ref() == expected.last()
        });
        assert_eq!(Vec::from_iter(records.iter().map(|record| record.header("id").unwrap())), expected);
        records
    }

    /// Stops the writes, and does [`Fleet::wait_for_rows`] for every connector.
    #[track_caller]
    pub fn assert_exactly_once(&mut self) {
        self.stop_writing();
        for index in 0..self.connector_count {
            assert!(!self.wait_for_rows(index).is_empty());
        }
    }
}
