//! Runs the route map, and the sandbox commands and consumers that use it.

use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::Value;

use super::machine::{free_port, new_folder, wait_for};
use super::{Bridge, Driver, Finished, Kit, Rig};

/// Replicas of `outfall routes serve`, for one service that has the rig's name and reads one topic.
pub struct RouteMap<'a> {
    pub rig: &'a Rig,
    pub topic: String,
    /// Each replica's listening address, which stays the same across restarts.
    pub addresses: Vec<String>,
    /// Extra flags for `outfall routes serve`.
    pub flags: Vec<String>,
    replicas: Mutex<Vec<Bridge>>,
    producer: FutureProducer,
}

impl<'a> RouteMap<'a> {
    /// Creates the rig's `account` topic, starts the replicas, and waits until they are ready.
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
        map.start_replicas();
        map
    }

    /// Kills every replica with SIGKILL.
    pub fn kill(&self) {
        self.replicas.lock().unwrap().clear();
    }

    pub fn signal(&self, number: i32) {
        for replica in self.replicas.lock().unwrap().iter() {
            replica.signal(number);
        }
    }

    /// Starts a replica at each address, and waits until all are ready.
    pub fn start_replicas(&self) {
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

    /// The value for `OUTFALL_ROUTES_URL`, which lists every replica.
    pub fn url(&self) -> String {
        self.addresses.iter().map(|address| format!("http://{address}")).collect::<Vec<_>>().join(",")
    }

    /// Calls `action` with the first replica.
    pub fn with_first_replica<R>(&self, action: impl FnOnce(&Bridge) -> R) -> R {
        action(&self.replicas.lock().unwrap()[0])
    }

    /// The service's current routes, as a gate would fetch them.
    pub fn snapshot(&self) -> Value {
        let path = format!("/v1/services/{}/snapshot?topic={}", self.rig.name, self.topic);
        let (status, body) = self.with_first_replica(|replica| replica.get(&path)).unwrap();
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// The command `outfall sandbox WORDS` for the rig's service. `words` is split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.rig.outfall();
        command
            .arg("sandbox")
            .args(words.split(' '))
            .env("OUTFALL_ROUTES_URL", self.url())
            .env("OUTFALL_SERVICE", &self.rig.name);
        command
    }

    /// Runs [`RouteMap::command`], and waits for it to exit.
    pub fn sandbox(&self, words: &str) -> Finished {
        Bridge::spawn(&mut self.command(words)).finish()
    }

    /// Creates a sandbox that claims these routing keys, and returns its id.
    #[track_caller]
    pub fn create(&self, name: &str, keys: &str) -> String {
        let created = self
            .sandbox(&format!("create {name} --topic {} --key {keys} --json", self.topic))
            .succeeds()
            .json();
        created["sandbox"].as_str().unwrap().to_owned()
    }

    /// The consumer groups of the service's sandboxes.
    pub fn sandbox_groups(&self) -> Vec<String> {
        self.rig.kafka.groups(&format!("{}.", self.rig.name))
    }

    /// Produces a record directly, with the routing key in its `baggage` header, as a service that uses
    /// OpenTelemetry would. Returns the record's offset.
    pub fn publish(&self, partition: i32, key: Option<&str>) -> i64 {
        let baggage = key.map(|key| format!("tenant=acme,routing-key={key}"));
        let mut offset = None;
        wait_for("the broker to accept a record", || {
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

    /// Starts a consumer of the rig's service in the named sandbox, or the baseline if `sandbox` is empty.
    pub fn consume(&self, kit: Kit, sandbox: &str, variables: &[(&str, &str)]) -> Driver {
        self.consume_as(kit, [&self.rig.name, &self.topic, sandbox], variables)
    }

    /// Like [`RouteMap::consume`], for any service and topic.
    pub fn consume_as(
        &self,
        kit: Kit,
        [service, topic, sandbox]: [&str; 3],
        variables: &[(&str, &str)],
    ) -> Driver {
        let mut command = kit.command();
        let output = new_folder("driver").join("handled");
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
