//! The rows that the benchmarks write, and the check that all of them arrived.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::rig::{Kafka, Postgres, Rig};

pub const PARTITIONS: i32 = 6;
pub const JSON_BYTES: &str = "length(payload::text)";
pub const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Backlog {
    pub rows: u64,
    pub rows_per_transaction: u64,
    /// Each adds 32 bytes that do not compress to a row of about 250.
    pub digests: u32,
    pub metadata_share: f64,
    /// SQL, in which `n` is the row's number in its transaction.
    pub metadata: &'static str,
    pub topics: u32,
}

pub const USUAL: Backlog = Backlog {
    rows: 1_000_000,
    rows_per_transaction: 100,
    digests: 5,
    metadata_share: 0.1,
    metadata: "jsonb_build_object('routing-key', 'k7', 'tenant', 'acme')",
    topics: 1,
};

pub fn rig() -> Rig {
    let rig = Rig::with(&[
        "shared_buffers = 256MB",
        "max_wal_size = 16GB",
        "autovacuum = off",
        "max_replication_slots = 100",
        "max_wal_senders = 100",
        "max_connections = 200",
    ]);
    rig.pg.execute("DROP TRIGGER note ON outbox");
    rig
}

impl Backlog {
    /// What each topic's name ends in.
    pub fn kinds(&self) -> Vec<String> {
        (0..self.topics)
            .map(|number| if number == 0 { "account".into() } else { format!("account{number}") })
            .collect()
    }

    /// One transaction.
    pub fn insert(&self) -> String {
        let Backlog { rows_per_transaction, digests, metadata_share, metadata, topics, .. } = self;
        format!(
            "INSERT INTO outbox (aggregatetype, aggregateid, payload, metadata) \
             SELECT concat('account', nullif(floor(random() * {topics}), 0)), 'account-' || floor(random() * 10000), \
               jsonb_build_object('at', extract(epoch FROM clock_timestamp()), 'note', repeat('paid in full ', 12), \
                 'proof', (SELECT string_agg(md5(random()::text), '') FROM generate_series(n, n + {digests} - 1))), \
               CASE WHEN random() < {metadata_share} THEN {metadata} END \
             FROM generate_series(1, {rows_per_transaction}) n"
        )
    }

    pub fn write(&self, pg: &Postgres) {
        let transactions = self.rows / self.rows_per_transaction;
        pg.execute(&format!(
            "DO $$ BEGIN FOR t IN 1..{transactions} LOOP {}; COMMIT; END LOOP; END $$",
            self.insert()
        ));
    }
}

/// A `read_committed` consumer at the start of the topics.
pub fn follower(kafka: &Kafka, topics: &[String], partitions: i32, reports_ends: bool) -> BaseConsumer {
    let (mut config, mut assignment) = (kafka.config(), TopicPartitionList::new());
    config
        .set("group.id", "bench")
        .set("enable.auto.commit", "false")
        .set("isolation.level", "read_committed");
    config.set("fetch.queue.backoff.ms", "10").set("enable.partition.eof", reports_ends.to_string());
    for topic in topics {
        (0..partitions).for_each(|partition| {
            assignment.add_partition_offset(topic, partition, Offset::Offset(0)).unwrap()
        });
    }
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.assign(&assignment).unwrap();
    consumer
}

pub fn receive(consumer: &BaseConsumer) {
    consumer.poll(TIMEOUT).expect("a record").unwrap();
}

/// The outbox's one topic holds each of its rows once.
pub fn assert_complete(rig: &Rig) {
    assert_eq!(
        Tally::of_topics(rig.kafka, &[rig.topic("account")]),
        Tally::of_table(&rig.pg, "true", JSON_BYTES)
    );
}

/// Of some rows: their count, the sum of their ids, and the bytes of their payloads.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally([u64; 3]);

impl Tally {
    pub fn of_table(pg: &Postgres, condition: &str, bytes: &str) -> Tally {
        let sums = pg.column(&format!(
            "SELECT unnest(ARRAY[count(*), sum(id), sum({bytes})]) FROM outbox WHERE {condition}"
        ));
        Tally([0, 1, 2].map(|at| sums[at].parse().unwrap()))
    }

    /// It panics at an id that comes twice.
    pub fn of_topics(kafka: &Kafka, topics: &[String]) -> Tally {
        let partitions = kafka.partition_count(&topics[0]);
        let (consumer, mut open) =
            (follower(kafka, topics, partitions, true), topics.len() * partitions as usize);
        let (mut seen, Tally([mut count, mut ids, mut bytes])) = (Vec::new(), Tally::default());
        while open > 0 {
            match consumer.poll(TIMEOUT).expect("the end of the topics") {
                Err(KafkaError::PartitionEOF(_)) => open -= 1,
                outcome => {
                    let record = outcome.unwrap();
                    let id = record.headers().unwrap().iter().find(|header| header.key == "id").unwrap();
                    let id: usize = str::from_utf8(id.value.unwrap()).unwrap().parse().unwrap();
                    seen.resize(seen.len().max(id + 1), false);
                    assert!(!std::mem::replace(&mut seen[id], true), "the event {id} came twice");
                    (count, ids, bytes) = (count + 1, ids + id as u64, bytes + record.payload_len() as u64);
                }
            }
        }
        Tally([count, ids, bytes])
    }
}
