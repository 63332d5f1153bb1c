//! A route map, and consumers that are built on each kit.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, Once};
use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::Value;

use super::machine::{QUICK_START, command, free_port, new_folder, run, wait_for};
use super::{Bridge, Finished, Rig};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kit {
    Rust,
    Python,
    Java,
    Spring,
}

/// Replicas for one service, which is named after the rig and reads one topic.
pub struct RouteMap<'a> {
    pub rig: &'a Rig,
    pub topic: String,
    pub addresses: Vec<String>,
    pub flags: Vec<String>,
    replicas: Mutex<Vec<Bridge>>,
    producer: FutureProducer,
}

/// Dropping it is `kill -9`.
pub struct Driver {
    pub process: Bridge,
    pub output: PathBuf,
}

fn build_kits() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| drop(run(command(&format!("{ROOT}/scripts/kits")).arg("build"))));
}

/// With the Python kit installed.
pub fn python(script: &str) -> Command {
    build_kits();
    let mut python = command(&format!("{ROOT}/target/python/bin/python"));
    python.env_clear().arg(format!("{ROOT}/tests/drivers/{script}"));
    python
}

fn rust(example: &str) -> Command {
    static BUILT: Once = Once::new();
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    BUILT.call_once(|| {
        drop(run(command(env!("CARGO"))
            .args(["build", "-q", "--examples", "--profile", profile])
            .current_dir(ROOT)))
    });
    let path = Path::new(env!("CARGO_BIN_EXE_outfall")).with_file_name("examples").join(example);
    let mut program = command(path.to_str().unwrap());
    program.env_clear();
    program
}

/// A class, or a source file.
fn java(main: &str) -> Command {
    build_kits();
    let (mut java, target) = (command("java"), format!("{ROOT}/tests/drivers/java/target"));
    java.env_clear().envs(std::env::var("PATH").map(|path| ("PATH", path)));
    if cfg!(debug_assertions) {
        java.arg("-Xmx128m").args(QUICK_START.split(' '));
    }
    java.args(["-cp", &format!("{target}/classes:{target}/dependency/*"), main]);
    java
}

impl Kit {
    pub const ALL: [Kit; 4] = [Kit::Rust, Kit::Python, Kit::Java, Kit::Spring];

    /// Its driver.
    pub fn command(self) -> Command {
        match self {
            Kit::Rust => rust("driver"),
            Kit::Python => python("driver.py"),
            Kit::Java => java("drivers.Plain"),
            Kit::Spring => java("drivers.Spring"),
        }
    }

    pub fn example(self) -> Command {
        match self {
            Kit::Rust => rust("balances"),
            Kit::Python => python("../../clients/python/examples/balances.py"),
            Kit::Java | Kit::Spring => java(&format!("{ROOT}/clients/java/examples/Balances.java")),
        }
    }
}

impl<'a> RouteMap<'a> {
    pub fn start(rig: &'a Rig, partitions: i32, replicas: usize, flags: &[&str]) -> RouteMap<'a> {
        let topic = rig.topic("account");
        rig.kafka.create_topic(&topic, partitions, &[]);
        let map = RouteMap {
            rig,
            topic,
            addresses: (0..replicas).map(|_| format!("127.0.0.1:{}", free_port())).collect(),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            replicas: Mutex::default(),
            producer: rig
                .kafka
                .config()
                .set("linger.ms", "0")
                .set("topic.metadata.refresh.interval.ms", "500")
                .create()
                .unwrap(),
        };
        map.revive();
        map
    }

    pub fn kill(&self) {
        self.replicas.lock().unwrap().clear();
    }

    pub fn signal(&self, which: i32) {
        self.replicas.lock().unwrap().iter().for_each(|replica| replica.signal(which));
    }

    pub fn revive(&self) {
        let start = |address: &String| {
            let mut serve = self.rig.outfall();
            serve.args([
                "routes",
                "serve",
                "--database",
                &self.rig.file.url,
                "--brokers",
                &self.rig.file.brokers,
                "--listen",
                address,
            ]);
            let mut replica = Bridge::spawn(serve.args(&self.flags));
            replica.listen = address.clone();
            wait_for("the route map to be ready", || {
                assert!(!replica.has_exited());
                replica.get("/health/ready").is_some_and(|(status, _)| status == 200)
            });
            replica
        };
        *self.replicas.lock().unwrap() = self.addresses.iter().map(start).collect();
    }

    pub fn url(&self) -> String {
        self.addresses.iter().map(|address| format!("http://{address}")).collect::<Vec<_>>().join(",")
    }

    pub fn ask<R>(&self, question: impl FnOnce(&Bridge) -> R) -> R {
        question(&self.replicas.lock().unwrap()[0])
    }

    pub fn snapshot(&self) -> Value {
        let (status, body) = self
            .ask(|replica| {
                replica.get(&format!("/v1/services/{}/snapshot?topic={}", self.rig.name, self.topic))
            })
            .unwrap();
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// `outfall sandbox` with these words, for the rig's service.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.rig.outfall();
        command
            .arg("sandbox")
            .args(words.split(' '))
            .env("OUTFALL_ROUTES_URL", self.url())
            .env("OUTFALL_SERVICE", &self.rig.name);
        command
    }

    pub fn sandbox(&self, words: &str) -> Finished {
        Bridge::spawn(&mut self.command(words)).finish()
    }

    /// Returns its id.
    #[track_caller]
    pub fn create(&self, name: &str, keys: &str) -> String {
        let created = self
            .sandbox(&format!("create {name} --topic {} --key {keys} --json", self.topic))
            .succeeds()
            .json();
        created["sandbox"].as_str().unwrap().to_owned()
    }

    pub fn sandbox_groups(&self) -> Vec<String> {
        self.rig.kafka.groups(&format!("{}.", self.rig.name))
    }

    /// As a service with OpenTelemetry would. Returns the offset.
    pub fn publish(&self, partition: i32, key: Option<&str>) -> i64 {
        let baggage = key.map(|key| format!("tenant=acme,routing-key={key}"));
        let mut offset = None;
        wait_for("a record to be taken", || {
            let headers = OwnedHeaders::new()
                .insert(Header { key: "id", value: Some("direct") })
                .insert(Header { key: "baggage", value: baggage.as_ref() });
            let record =
                FutureRecord::<str, _>::to(&self.topic).partition(partition).payload("{}").headers(headers);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
            offset = runtime
                .block_on(self.producer.send(record, Duration::ZERO))
                .ok()
                .map(|delivery| delivery.offset);
            offset.is_some()
        });
        offset.unwrap()
    }

    /// `sandbox` is empty for the baseline.
    pub fn consume(&self, kit: Kit, sandbox: &str, variables: &[(&str, &str)]) -> Driver {
        self.consume_as(kit, [&self.rig.name, &self.topic, sandbox], variables)
    }

    pub fn consume_as(
        &self,
        kit: Kit,
        [service, topic, sandbox]: [&str; 3],
        variables: &[(&str, &str)],
    ) -> Driver {
        let (mut command, output) = (kit.command(), new_folder("driver").join("handled"));
        command
            .args([&self.rig.kafka.brokers(), service, topic])
            .arg(&output)
            .envs(self.rig.variables.iter().cloned());
        command
            .env("OUTFALL_ROUTES_URL", self.url())
            .env("OUTFALL_SANDBOX", sandbox)
            .envs(variables.iter().copied());
        Driver { process: Bridge::spawn(&mut command), output }
    }
}

impl Driver {
    /// Each record's partition, offset and key, with `-` for none.
    pub fn read(output: &Path) -> Vec<(i32, i64, String)> {
        let parse = |line: &str| {
            let words: Vec<_> = line.strip_suffix('\n')?.split(' ').collect();
            Some((words[0].parse().unwrap(), words[1].parse().unwrap(), words[2].to_owned()))
        };
        std::fs::read_to_string(output).unwrap_or_default().split_inclusive('\n').filter_map(parse).collect()
    }

    pub fn keys(&self) -> Vec<String> {
        Driver::read(&self.output).into_iter().map(|(.., key)| key).collect()
    }

    /// Waits for as many records, and compares their keys.
    #[track_caller]
    pub fn handles(&self, keys: &[&str]) {
        wait_for(&format!("a consumer to handle {keys:?}"), || self.keys().len() >= keys.len());
        assert_eq!(self.keys(), keys);
    }
}
