//! The rows that the benchmarks write, and the check that all of them arrived.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::network;
use crate::rig::{Kafka, Postgres, Rig};

/// The partition count of the topics that are measured.
pub const PARTITIONS: i32 = 6;
/// SQL for the size of a row's record, when its payload is published unchanged.
pub const JSON_BYTES: &str = "length(payload::text)";
/// How long a benchmark waits for any one thing before it fails.
pub const TIMEOUT: Duration = Duration::from_secs(600);

/// Describes the outbox rows to write.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub rows: u64,
    pub rows_per_transaction: u64,
    /// The number of random MD5 digests in a payload. Each adds 32 bytes that barely compress, on top of
    /// about 250 bytes for the rest of the row.
    pub digests: u32,
    /// The fraction of rows that have metadata, from 0 to 1.
    pub metadata_share: f64,
    /// An SQL expression for the metadata, in which `n` is the row's number in its transaction.
    pub metadata: &'static str,
    /// The number of topics over which the rows are spread at random.
    pub topics: u32,
}

/// The backlog of the `drain` benchmark. Other benchmarks vary it.
pub const USUAL: Backlog = Backlog {
    rows: 1_000_000,
    rows_per_transaction: 100,
    digests: 5,
    metadata_share: 0.1,
    metadata: "jsonb_build_object('routing-key', 'k7', 'tenant', 'acme')",
    topics: 1,
};

/// A rig whose Postgres is sized for benchmarks. It has no trigger that copies rows to the tests' ledger.
pub fn rig() -> Rig {
    rig_on(Kafka::shared())
}

/// Like [`rig`], but Postgres is on another host, and the connector uses TLS.
pub fn two_host_rig(kafka: &'static Kafka) -> Rig {
    let mut rig = rig_on(kafka);
    network::move_to_test_host(&mut rig.pg);
    rig.file.url = network::tls_url(&rig.pg, &rig.pg.address);
    rig
}

fn rig_on(kafka: &'static Kafka) -> Rig {
    let pg = Postgres::new(&[
        "shared_buffers = 256MB",
        "max_wal_size = 16GB",
        "autovacuum = off",
        "max_replication_slots = 100",
        "max_wal_senders = 100",
        "max_connections = 200",
    ]);
    let mut rig = Rig::on(pg, kafka);
    rig.pg.execute("DROP TRIGGER note ON outbox");
    // Each round of a benchmark has a connector of its own on the same outbox.
    rig.file.has_name = true;
    rig
}

impl Backlog {
    /// The aggregate types of the rows. Each is the last part of a topic's name.
    pub fn kinds(&self) -> Vec<String> {
        (0..self.topics)
            .map(|number| if number == 0 { "account".into() } else { format!("account{number}") })
            .collect()
    }

    /// The SQL that inserts one transaction's rows.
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

    /// Inserts and commits the whole backlog.
    pub fn write(&self, pg: &Postgres) {
        let transactions = self.rows / self.rows_per_transaction;
        pg.execute(&format!(
            "DO $$ BEGIN FOR t IN 1..{transactions} LOOP {}; COMMIT; END LOOP; END $$",
            self.insert()
        ));
    }
}

/// A `read_committed` consumer that starts at the beginning of the topics.
///
/// With `reports_ends`, it gets a `PartitionEOF` error whenever it reaches the end of a partition.
pub fn follower(kafka: &Kafka, topics: &[String], partitions: i32, reports_ends: bool) -> BaseConsumer {
    let mut config = kafka.config();
    config
        .set("group.id", "bench")
        .set("enable.auto.commit", "false")
        .set("isolation.level", "read_committed")
        .set("fetch.queue.backoff.ms", "10")
        .set("enable.partition.eof", reports_ends.to_string());
    let mut assignment = TopicPartitionList::new();
    for topic in topics {
        for partition in 0..partitions {
            assignment.add_partition_offset(topic, partition, Offset::Offset(0)).unwrap();
        }
    }
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.assign(&assignment).unwrap();
    consumer
}

/// Waits for the next record, and discards it.
pub fn receive(consumer: &BaseConsumer) {
    consumer.poll(TIMEOUT).expect("a record").unwrap();
}

/// Asserts that the `account` topic has each row of the outbox exactly once.
pub fn assert_complete(rig: &Rig) {
    assert_eq!(
        Tally::of_topics(rig.kafka, &[rig.topic("account")]),
        Tally::of_table(&rig.pg, "true", JSON_BYTES)
    );
}

/// Totals over a set of events. A table and its topics must have the same totals.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    count: u64,
    id_sum: u64,
    payload_bytes: u64,
}

impl Tally {
    /// Totals the outbox rows that match `condition`. `bytes` is SQL for the size of a row's record.
    pub fn of_table(pg: &Postgres, condition: &str, bytes: &str) -> Tally {
        let sums = pg.column(&format!(
            "SELECT unnest(ARRAY[count(*), sum(id), sum({bytes})]) FROM outbox WHERE {condition}"
        ));
        let [count, id_sum, payload_bytes] = [0, 1, 2].map(|index| sums[index].parse().unwrap());
        Tally { count, id_sum, payload_bytes }
    }

    /// Totals the records of topics that all have the same partition count. Panics if an id appears twice.
    pub fn of_topics(kafka: &Kafka, topics: &[String]) -> Tally {
        let partitions = kafka.partition_count(&topics[0]);
        let consumer = follower(kafka, topics, partitions, true);
        let mut unfinished_partitions = topics.len() * partitions as usize;
        let mut is_seen = Vec::new();
        let mut tally = Tally::default();
        while unfinished_partitions > 0 {
            let record = match consumer.poll(TIMEOUT).expect("the end of the topics") {
                Err(KafkaError::PartitionEOF(_)) => {
                    unfinished_partitions -= 1;
                    continue;
                }
                outcome => outcome.unwrap(),
            };
            let header = record.headers().unwrap().iter().find(|header| header.key == "id").unwrap();
            let id: usize = str::from_utf8(header.value.unwrap()).unwrap().parse().unwrap();
            is_seen.resize(is_seen.len().max(id + 1), false);
            assert!(!is_seen[id], "the event {id} was published twice");
            is_seen[id] = true;
            tally.count += 1;
            tally.id_sum += id as u64;
            tally.payload_bytes += record.payload_len() as u64;
        }
        tally
    }
}
