//! Debezium's outbox router on a Kafka Connect worker, exactly once.

use std::process::Child;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::rig::{Kafka, Postgres, free_port, new_folder, servers, wait_for};

pub type Tuning = &'static [(&'static str, &'static str)];

pub const FOR_THROUGHPUT: Tuning = &[
    ("max.batch.size", "8192"),
    ("max.queue.size", "32768"),
    ("poll.interval.ms", "5"),
    ("producer.override.linger.ms", "20"),
    ("producer.override.batch.size", "524288"),
    ("producer.override.compression.type", "lz4"),
];
pub const FOR_LATENCY: Tuning = &[("poll.interval.ms", "5")];

pub struct Worker {
    process: Child,
    url: String,
}

impl Worker {
    pub fn start(kafka: &Kafka) -> Worker {
        let (folder, url) = (new_folder("connect"), format!("http://127.0.0.1:{}", free_port()));
        let (name, converter) =
            (folder.file_name().unwrap().display(), "org.apache.kafka.connect.storage.StringConverter");
        let mut properties = format!(
            "bootstrap.servers={}\ngroup.id={name}\nlisteners={url}\nplugin.discovery=service_load\nexactly.once.source.support=enabled\n\
             key.converter={converter}\nvalue.converter={converter}\noffset.storage.partitions=1\nstatus.storage.partitions=1\n",
            kafka.brokers()
        );
        for kind in ["config", "offset", "status"] {
            properties +=
                &format!("{kind}.storage.topic={name}-{kind}\n{kind}.storage.replication.factor=1\n");
        }
        std::fs::write(folder.join("properties"), properties).unwrap();
        let (log, mut command) = (std::fs::File::create(folder.join("log")).unwrap(), servers());
        command
            .arg("connect-run")
            .arg(folder.join("properties"))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let worker = Worker { process: command.spawn().unwrap(), url };
        worker.call("GET", "/health", Value::Null);
        worker
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Its slot is `name`, and so is the start of its topics. Returns once it streams.
    pub fn add(&self, name: &str, pg: &Postgres, publication: &str, tuning: Tuning) {
        let mut config = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "exactly.once.support": "required",
            "database.hostname": "127.0.0.1",
            "database.port": pg.port.to_string(),
            "database.user": "postgres",
            "database.password": "none",
            "database.dbname": pg.database,
            "topic.prefix": name,
            "slot.name": name,
            "plugin.name": "pgoutput",
            "publication.name": publication,
            "publication.autocreate.mode": "disabled",
            "snapshot.mode": "no_data",
            "table.include.list": "public.outbox",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.route.topic.replacement": format!("{name}.${{routedByValue}}"),
            "transforms.outbox.table.fields.additional.placement": "type:header,metadata:header",
        });
        for (key, value) in tuning {
            config[key] = json!(value);
        }
        self.call("PUT", &format!("/connectors/{name}/config"), config);
        wait_for("Debezium to stream", || {
            let status = self.call("GET", &format!("/connectors/{name}/status"), Value::Null);
            assert!(!status.contains("FAILED"), "{status}");
            is_streaming(&mut pg.client(), name)
        });
    }

    /// Returns once it has let go of its slot.
    pub fn stop(&self, name: &str, pg: &Postgres) {
        self.call("PUT", &format!("/connectors/{name}/stop"), Value::Null);
        wait_for("Debezium to stop", || !is_streaming(&mut pg.client(), name));
    }

    pub fn resume(&self, name: &str) {
        self.call("PUT", &format!("/connectors/{name}/resume"), Value::Null);
    }

    /// A worker refuses calls while it starts or rebalances, so they are repeated.
    fn call(&self, method: &str, path: &str, body: Value) -> String {
        static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
        });
        let mut text = String::new();
        wait_for(&format!("Kafka Connect to take {method} {path}"), || {
            let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
            let request = request.header("content-type", "application/json");
            let answer = match method {
                "GET" => AGENT.run(request.body(()).unwrap()),
                _ => AGENT.run(
                    request.body(if body.is_null() { String::new() } else { body.to_string() }).unwrap(),
                ),
            };
            answer.is_ok_and(|mut answer| {
                text = answer.body_mut().read_to_string().unwrap();
                assert_ne!(answer.status(), 400, "{text}");
                answer.status().is_success()
            })
        });
        text
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

pub fn is_streaming(client: &mut postgres::Client, slot: &str) -> bool {
    let sql = "SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = $1 AND state <> 'startup'";
    !client.query(sql, &[&slot]).unwrap().is_empty()
}
