//! Compares the committed rows with what a `read_committed` consumer finds in the topics.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

// Payloads are hashed with SHA-1 first, because the standard hasher is far slower in a debug build.
use openssl::sha::sha1;
use postgres::fallible_iterator::FallibleIterator;

use super::{Record, Rig, java_partition, wait_for};

/// The checker's own replication slot. See [`Rig::order_by_wal`].
const COMMIT_ORDER_SLOT: &str = "oracle";

/// How many rows or records are wrong, by kind of error. All counts are zero after exactly-once delivery.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Committed rows that have no record.
    pub missing: usize,
    /// Records that repeat an earlier record's id.
    pub repeated: usize,
    /// Repeated records whose position differs from that of the first copy.
    pub repositioned: usize,
    /// Records whose id belongs to no committed row, for example because the row was rolled back.
    pub unknown: usize,
    /// Records whose topic, key, value or routing key differs from the row's.
    pub altered: usize,
    /// Records that first arrive after a later event of the same key.
    pub reordered: usize,
    /// Records that are not in the partition that Kafka's Java producer would choose out of three.
    pub in_wrong_partition: usize,
    /// Records whose position is not greater than that of the previous record in the partition.
    pub position_not_increasing: usize,
}

/// What the checker remembers about one committed row. It keeps only hashes, so that millions of rows fit in memory.
struct ExpectedRow {
    /// The row's place in commit order.
    rank: i64,
    /// A hash of the aggregate type, key, payload and routing key.
    content_hash: u64,
    /// A hash of the `position` header of the row's first record. `None` until a record is found.
    position_hash: Option<u64>,
}

/// The latest first-time records that the checker has read from one topic.
#[derive(Default)]
struct TopicProgress {
    rank_by_key: HashMap<Vec<u8>, i64>,
    position_by_partition: HashMap<i32, String>,
}

impl TopicProgress {
    /// Checks the position, partition and order of the first record of the row that has this `rank`.
    fn check_order(&mut self, record: Record, rank: i64, findings: &mut Findings) {
        if let Some(position) = record.header("position") {
            let previous = self.position_by_partition.insert(record.partition, position.clone());
            if previous.is_some_and(|previous| previous >= position) {
                findings.position_not_increasing += 1;
            }
        }
        if let Some(key) = record.key {
            if record.partition != java_partition(&key, 3) {
                findings.in_wrong_partition += 1;
            }
            let previous = self.rank_by_key.insert(key, rank);
            if previous.is_some_and(|previous| previous > rank) {
                findings.reordered += 1;
            }
        }
    }
}

impl Rig {
    /// Makes the checker read the commit order from a replication slot of its own. Call this before any insert.
    ///
    /// Otherwise the checker orders rows by `id`, which is correct unless two transactions write one key at once.
    pub fn order_by_wal(&self) {
        self.pg.execute(&format!(
            "SELECT pg_create_logical_replication_slot('{COMMIT_ORDER_SLOT}', 'test_decoding')"
        ));
    }

    /// Reads the outbox's topics to their ends, and compares them with the committed rows.
    pub fn findings(&self) -> Findings {
        let hasher = RandomState::new();
        let mut expected = self.expected_rows(&hasher);
        let mut findings = Findings::default();
        for aggregate_type in
            self.pg.column("SELECT DISTINCT aggregatetype FROM ledger UNION SELECT 'account'")
        {
            let mut progress = TopicProgress::default();
            // This reads only committed records. "read_uncommitted" makes it wait for open transactions.
            self.kafka.read(&self.topic(&aggregate_type), "read_uncommitted", |record| {
                let position = record.header("position");
                // Only a record with Debezium's headers, which include no `type`, may lack a position.
                assert!(position.is_some() || record.header("type").is_none());
                let id = record.header("id").unwrap().parse().unwrap();
                let Some(row) = expected.get_mut(&id) else {
                    findings.unknown += 1;
                    return;
                };
                let content_hash = hasher.hash_one((
                    &aggregate_type,
                    record.key.as_deref(),
                    record.value.as_deref().map(sha1),
                    record.header("routing-key"),
                ));
                if content_hash != row.content_hash {
                    findings.altered += 1;
                }
                let position_hash = hasher.hash_one(&position);
                if let Some(first_position_hash) = row.position_hash {
                    findings.repeated += 1;
                    if position_hash != first_position_hash {
                        findings.repositioned += 1;
                    }
                } else {
                    row.position_hash = Some(position_hash);
                    progress.check_order(record, row.rank, &mut findings);
                }
            });
        }
        findings.missing = expected.values().filter(|row| row.position_hash.is_none()).count();
        findings
    }

    /// The committed rows, by id.
    fn expected_rows(&self, hasher: &RandomState) -> HashMap<i64, ExpectedRow> {
        let mut client = self.pg.client();
        let mut expected = HashMap::new();
        let mut rows = client
            .query_raw("SELECT id, aggregatetype, aggregateid, payload, routing_key FROM ledger", [""; 0])
            .unwrap();
        while let Some(row) = rows.next().unwrap() {
            let bytes = |column| row.get::<_, Option<&str>>(column).map(str::as_bytes);
            let content_hash = hasher.hash_one((
                row.get::<_, String>(1),
                bytes(2),
                bytes(3).map(sha1),
                row.get::<_, Option<String>>(4),
            ));
            let id = row.get(0);
            expected.insert(id, ExpectedRow { rank: id, content_hash, position_hash: None });
        }
        let count_slots =
            format!("SELECT count(*) FROM pg_replication_slots WHERE slot_name = '{COMMIT_ORDER_SLOT}'");
        if self.pg.number(&count_slots) == 1 {
            let ids = self.pg.column(&format!(
                r"SELECT substring(data from 'id\[bigint\]:(\d+)') FROM pg_logical_slot_peek_changes('{COMMIT_ORDER_SLOT}', NULL, NULL)
                  WHERE data LIKE 'table public.outbox: INSERT%'"
            ));
            assert_eq!(ids.len(), expected.len(), "the WAL and the ledger disagree");
            for (id, rank) in ids.iter().zip(0..) {
                expected.get_mut(&id.parse().unwrap()).unwrap().rank = rank;
            }
        }
        assert!(!expected.is_empty(), "there is nothing to check");
        expected
    }

    /// Asserts that the topics have each committed row once, unchanged and in order, and nothing else.
    #[track_caller]
    pub fn assert_exactly_once(&self) {
        assert_eq!(self.findings(), Findings::default());
    }

    /// Like [`Rig::assert_exactly_once`], but first waits until a running worker has published every row.
    #[track_caller]
    pub fn wait_for_exactly_once(&self) {
        let mut findings = Findings::default();
        wait_for("every row to be published", || {
            findings = self.findings();
            findings.missing == 0
        });
        assert_eq!(findings, Findings::default());
    }
}
