//! What `outfall status` reports. The field names are those of its JSON output.

use std::collections::BTreeMap;

use outfall_core::checkpoint::TableSnapshot;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use serde::{Deserialize, Serialize};

use crate::backfill::snapshot::StaleTable;
use crate::dead_letters::store::replays;
use crate::kafka::effective_settings::EffectiveSettings;
use crate::ops::MAX_LISTED_NAMES;
use crate::pipeline::{HotKey, State, Status};
use crate::support::progress::describe_pace;

/// The producer settings of each connector, as a worker's `/settings` route returns them.
pub type WorkerConfigs = BTreeMap<String, EffectiveSettings>;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub connector: String,
    /// `new`, `stopped`, `paused`, `backfilling`, `streaming`, `failed`, or `unknown` if a server does not answer.
    pub state: &'static str,
    pub fault: Option<Fault>,
    pub slot: Option<SlotReport>,
    pub checkpoint_lsn: Option<Lsn>,
    /// The commit time of the last published event.
    pub last_event_at: Option<String>,
    pub backfill_done: u64,
    pub backfill_remaining: u64,
    pub snapshots: Vec<SnapshotReport>,
    pub stale_tables: Vec<StaleTable>,
    pub blocked_tables: Vec<BlockedTable>,
    /// The ordinary tables that the file selects, and that have not joined the connector yet.
    pub waiting_tables: Vec<String>,
    /// How many dead letters wait in Postgres, including the events that are held behind a bad one.
    pub dead_letters: u64,
    pub replays: Vec<replays::UnfinishedReplay>,
    pub topics: Vec<TopicReport>,
    /// `None` if no worker answered, or if the worker does not have this connector.
    pub worker: Option<WorkerReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effective_config: Option<EffectiveConfig>,
}

/// A table whose changes wait in the WAL.
#[derive(Debug, Serialize)]
pub struct BlockedTable {
    pub table: String,
    /// Why the table is blocked, if a worker has reported that.
    pub fault: Option<Fault>,
}

#[derive(Debug, Serialize)]
pub struct SnapshotReport {
    pub table: String,
    pub rows_read: u64,
    /// An estimate.
    pub rows_remaining: u64,
    pub is_resync: bool,
    pub deleted_keys: u64,
    /// The progress in words, for the text output.
    #[serde(skip)]
    pub progress: String,
}

impl SnapshotReport {
    pub fn new(snapshot: &TableSnapshot) -> SnapshotReport {
        SnapshotReport {
            table: snapshot.table.to_string(),
            rows_read: snapshot.rows,
            rows_remaining: snapshot.remaining(),
            is_resync: snapshot.resync.is_some(),
            deleted_keys: snapshot.deleted_keys(),
            progress: snapshot.describe_progress(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct EffectiveConfig {
    /// The client that the settings were read back from.
    pub source: &'static str,
    pub settings: EffectiveSettings,
}

#[derive(Debug, Serialize)]
pub struct TopicReport {
    pub topic: String,
    pub partitions: usize,
    /// The pinned partition count, over which the keys are spread.
    pub partitions_in_use: i32,
    /// The size of the fullest partition in use, divided by their mean size, in offsets. 1 means an even spread.
    pub skew: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct SlotReport {
    pub name: String,
    pub holder_pid: Option<i32>,
    pub confirmed_lsn: Lsn,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    /// How much more WAL can be written before Postgres invalidates the slot. `None` if there is no limit.
    pub safe_wal_bytes: Option<i64>,
    pub failover: bool,
}

/// One connector, as a worker's `/status` route returns it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerReport {
    pub connector: String,
    /// The worker that this report is from.
    #[serde(default)]
    pub worker: String,
    pub state: State,
    pub ready: bool,
    pub fault: Option<Fault>,
    pub events_published: u64,
    pub events_per_second: f64,
    pub lag_seconds: Option<f64>,
    pub hot_keys: Vec<HotKey>,
    /// Why the worker cannot check the publication and the tables. `None` while it can.
    pub watch_failure: Option<String>,
    /// Why a change to a contract's files is not in force.
    #[serde(default)]
    pub contract_problems: Vec<Fault>,
    /// Why the last resync of a stale table has failed, by the table's name.
    #[serde(default)]
    pub resync_failures: BTreeMap<String, Fault>,
    /// Why each blocked table is blocked, by its OID.
    #[serde(default)]
    pub blockages: BTreeMap<u32, Fault>,
    /// Why a change to the connector's file is not in force.
    #[serde(default)]
    pub file_problems: Vec<Fault>,
    pub retained_bytes: Option<u64>,
    pub safe_wal_bytes: Option<i64>,
    #[serde(default)]
    pub backfill_remaining: u64,
    /// The rate of a backfill or snapshot, and the time that is left, as in ", 900 a second, about 2 min left".
    #[serde(default)]
    pub backfill_pace: String,
    /// The open transactions that the connector is waiting for, each as a sentence.
    #[serde(default)]
    pub waits: Vec<String>,
    /// Why each table that has not joined yet is waiting.
    #[serde(default)]
    pub waiting_tables: Vec<Fault>,
    /// What is wrong with each stale table, by its name.
    #[serde(default)]
    pub stale_tables: BTreeMap<String, String>,
    #[serde(default)]
    pub dead_letters: u64,
    #[serde(default)]
    pub is_cleanup_failing: bool,
    /// Each topic with its partition skew.
    #[serde(default)]
    pub skews: Vec<(String, f64)>,
}

impl WorkerReport {
    pub fn new(name: &str, worker: &str, status: &Status) -> WorkerReport {
        WorkerReport {
            connector: name.to_owned(),
            worker: worker.to_owned(),
            state: status.state,
            ready: status.is_ready(),
            fault: status.fault.clone(),
            events_published: status.events_published,
            events_per_second: status.events_per_second,
            hot_keys: status.hot_keys.clone(),
            watch_failure: status.watch_failure.clone(),
            contract_problems: status.contract_problems.clone(),
            resync_failures: status.resync_failures.clone(),
            blockages: status
                .blockages
                .iter()
                .map(|(oid, blockage)| (*oid, blockage.fault.clone()))
                .collect(),
            lag_seconds: status.lag().map(|lag| lag.as_secs_f64()),
            file_problems: status.file_problems.clone(),
            retained_bytes: status.slot.as_ref().map(|slot| slot.retained_bytes),
            safe_wal_bytes: status.slot.as_ref().and_then(|slot| slot.safe_wal_bytes),
            backfill_remaining: status.backfill_remaining,
            backfill_pace: describe_pace(status.old_rows_per_second, Some(status.backfill_remaining)),
            waits: status.blockers.list(),
            waiting_tables: status.waiting_tables.values().take(MAX_LISTED_NAMES).cloned().collect(),
            stale_tables: BTreeMap::new(),
            dead_letters: status.dead_letters,
            is_cleanup_failing: status.is_cleanup_failing,
            skews: status.skews.clone(),
        }
    }
}
