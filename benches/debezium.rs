//! Debezium on a Kafka Connect worker, exactly once.

use serde_json::{Value, json};

pub use crate::rig::is_streaming;
use crate::rig::{Connect, Kafka, Postgres, STRING_CONVERTER, wait_for};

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

/// Its slot is `name`, and so is the start of its topics.
pub fn config(name: &str, pg: &Postgres, tuning: Tuning, more: Value) -> Value {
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
        "publication.autocreate.mode": "disabled",
        "snapshot.mode": "no_data",
    });
    tuning.iter().for_each(|(key, value)| config[key] = json!(value));
    more.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    config
}

pub struct Worker(pub Connect);

impl Worker {
    pub fn start(kafka: &Kafka) -> Worker {
        Worker(Connect::start(kafka, STRING_CONVERTER, "exactly.once.source.support=enabled"))
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// An outbox connector. Returns once it streams.
    pub fn add(&self, name: &str, pg: &Postgres, publication: &str, tuning: Tuning) {
        let router = json!({
            "publication.name": publication,
            "table.include.list": "public.outbox",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.route.topic.replacement": format!("{name}.${{routedByValue}}"),
            "transforms.outbox.table.fields.additional.placement": "type:header,metadata:header",
        });
        self.0.api.add(name, &config(name, pg, tuning, router), pg, name);
    }

    /// Returns once it has let go of its slot.
    pub fn stop(&self, name: &str, pg: &Postgres) {
        self.0.api.order(name, "stop");
        wait_for("Debezium to stop", || !is_streaming(&mut pg.client(), name));
    }

    pub fn resume(&self, name: &str) {
        self.0.api.order(name, "resume");
    }
}
