//! Runs Debezium on a Kafka Connect worker with exactly-once delivery, to compare Outfall with it.

use serde_json::{Value, json};

pub use crate::rig::is_streaming;
use crate::rig::{Connect, Kafka, Postgres, STRING_CONVERTER, wait_for};

/// Connector options that override Debezium's defaults.
pub type Tuning = &'static [(&'static str, &'static str)];

pub const FOR_THROUGHPUT: Tuning = &[
    ("snapshot.max.threads", "2"),
    ("max.batch.size", "8192"),
    ("max.queue.size", "32768"),
    ("poll.interval.ms", "5"),
    ("producer.override.linger.ms", "20"),
    ("producer.override.batch.size", "524288"),
    ("producer.override.compression.type", "lz4"),
];
pub const FOR_LATENCY: Tuning = &[("poll.interval.ms", "5")];

/// The heap limit in MB that Kafka Connect has by default.
pub const DEFAULT_HEAP_MB: u32 = 2048;
/// The flags of Kafka's `connect-distributed.sh`, apart from the heap's size.
const JVM_FLAGS: &str = "-server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35 \
    -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";

/// A connector's config, with `name` as its slot and topic prefix. `more` is a JSON object of further options.
pub fn config(name: &str, pg: &Postgres, tuning: Tuning, more: Value) -> Value {
    let mut config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "exactly.once.support": "required",
        "database.hostname": pg.address,
        "database.sslmode": "require",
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
    for (key, value) in tuning {
        config[key] = json!(value);
    }
    for (key, value) in more.as_object().unwrap() {
        config[key] = value.clone();
    }
    config
}

/// A Kafka Connect worker.
pub struct Worker(pub Connect);

impl Worker {
    pub fn start(kafka: &Kafka, heap_mb: u32) -> Worker {
        let flags = format!("-Xms{}M -Xmx{heap_mb}M {JVM_FLAGS}", heap_mb.min(256));
        Worker(Connect::start_with_flags(
            kafka,
            STRING_CONVERTER,
            "exactly.once.source.support=enabled",
            &flags,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Adds an outbox connector, and waits until it is streaming.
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

    /// Stops a connector, and waits until it has released its slot.
    pub fn stop(&self, name: &str, pg: &Postgres) {
        self.0.api.apply_action(name, "stop");
        wait_for("Debezium to stop", || !is_streaming(&mut pg.client(), name));
    }

    pub fn resume(&self, name: &str) {
        self.0.api.apply_action(name, "resume");
    }
}
