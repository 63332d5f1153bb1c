//! Compares the committed rows with what a `read_committed` consumer finds in the topics.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

// For payloads, since in a debug build the standard hasher takes far longer.
use openssl::sha::sha1;
use postgres::fallible_iterator::FallibleIterator;

use super::{Rig, java_partition, wait_for};

const ORACLE: &str = "oracle";

/// Counts of what is wrong.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub missing: usize,
    pub repeated: usize,
    /// A repeat with another position than the first copy's.
    pub repositioned: usize,
    /// No committed row has its id, so it was rolled back.
    pub unknown: usize,
    /// Its topic, key, value or routing key is not the row's.
    pub altered: usize,
    /// It first arrives after a later event of its key.
    pub reordered: usize,
    pub misplaced: usize,
    /// Its position is not above the one before it in the partition.
    pub position_fell: usize,
}

struct Expected {
    /// Its place in commit order.
    rank: i64,
    content: u64,
    position: Option<u64>,
}

impl Rig {
    /// Has the checker take commit order from a slot of its own. Otherwise it goes by `id`, which is
    /// right as long as no two transactions write one key at once.
    pub fn order_by_wal(&self) {
        self.pg.execute(&format!("SELECT pg_create_logical_replication_slot('{ORACLE}', 'test_decoding')"));
    }

    pub fn findings(&self) -> Findings {
        let hasher = RandomState::new();
        let (mut expected, mut findings) = (self.expected(&hasher), Findings::default());
        for kind in self.pg.column("SELECT DISTINCT aggregatetype FROM ledger UNION SELECT 'account'") {
            let topic = self.topic(&kind);
            let (mut last_rank, mut last_position) = (HashMap::new(), HashMap::new());
            self.kafka.read(&topic, "read_uncommitted", |record| {
                // A connector in Debezium's form writes none, and then has Debezium's headers.
                assert!(record.header("position").is_some() || record.header("type").is_none());
                let position = record.header("position");
                let Some(row) = expected.get_mut(&record.header("id").unwrap().parse().unwrap()) else {
                    return findings.unknown += 1;
                };
                let content = hasher.hash_one((
                    &kind,
                    record.key.as_deref(),
                    record.value.as_deref().map(sha1),
                    record.header("routing-key"),
                ));
                findings.altered += usize::from(content != row.content);
                if let Some(first) = row.position {
                    findings.repeated += 1;
                    return findings.repositioned += usize::from(first != hasher.hash_one(&position));
                }
                row.position = Some(hasher.hash_one(&position));
                findings.position_fell += usize::from(
                    position.is_some()
                        && last_position.insert(record.partition, position.clone()) >= Some(position),
                );
                if let Some(key) = record.key {
                    findings.misplaced += usize::from(record.partition != java_partition(&key, 3));
                    findings.reordered += usize::from(last_rank.insert(key, row.rank) > Some(row.rank));
                }
            });
        }
        findings.missing = expected.values().filter(|row| row.position.is_none()).count();
        findings
    }

    fn expected(&self, hasher: &RandomState) -> HashMap<i64, Expected> {
        let (mut client, mut expected) = (self.pg.client(), HashMap::new());
        let mut rows = client
            .query_raw("SELECT id, aggregatetype, aggregateid, payload, routing_key FROM ledger", [""; 0])
            .unwrap();
        while let Some(row) = rows.next().unwrap() {
            let bytes = |at| row.get::<_, Option<&str>>(at).map(str::as_bytes);
            let content = hasher.hash_one((
                row.get::<_, String>(1),
                bytes(2),
                bytes(3).map(sha1),
                row.get::<_, Option<String>>(4),
            ));
            expected.insert(row.get(0), Expected { rank: row.get(0), content, position: None });
        }
        if self.pg.number(&format!("SELECT count(*) FROM pg_replication_slots WHERE slot_name = '{ORACLE}'"))
            == 1
        {
            let ids = self.pg.column(&format!(
                r"SELECT substring(data from 'id\[bigint\]:(\d+)') FROM pg_logical_slot_peek_changes('{ORACLE}', NULL, NULL)
                  WHERE data LIKE 'table public.outbox: INSERT%'"
            ));
            assert_eq!(ids.len(), expected.len(), "the oracle and the ledger disagree");
            ids.iter()
                .zip(0..)
                .for_each(|(id, rank)| expected.get_mut(&id.parse().unwrap()).unwrap().rank = rank);
        }
        assert!(!expected.is_empty(), "there is nothing to check");
        expected
    }

    /// Every committed row once, and nothing else.
    #[track_caller]
    pub fn assert_exactly_once(&self) {
        assert_eq!(self.findings(), Findings::default());
    }

    /// For a bridge that is still running: waits until nothing is missing, then checks the rest.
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
