//! What the parts of a run know about the connector, and about the runs before this one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use outfall_core::event::Position;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::snapshot_barrier::SnapshotBarrier;
use super::status::SharedStatus;
use crate::config::Connector;
use crate::dead_letters::filter::RefusedKeys;
use crate::kafka::TopicRules;

pub struct RunContext {
    pub connector: Arc<Connector>,
    pub status: SharedStatus,
    /// Is cancelled when the connector is asked to stop.
    pub stop: CancellationToken,
    /// Whether the run ends once it has published everything that was committed before its start.
    pub until_caught_up: bool,
    /// Whether this worker has created the slot, or has begun a run, since it started the connector.
    pub has_started: AtomicBool,
    /// The position of the event at which the previous run failed. This run commits the earlier transactions
    /// before it tries that event again, so that they are published even if it fails again.
    pub barrier: Option<Position>,
    /// The same, if that event was from a table snapshot.
    pub snapshot_barrier: Option<SnapshotBarrier>,
    /// What earlier runs have learned about the topics' limits from the events that Kafka rejected.
    pub rules: TopicRules,
    /// The rows that Kafka has rejected, of the tables whose rows are still being read.
    pub refused_keys: RefusedKeys,
    /// The warnings about tables that the latest start has logged.
    pub table_warnings: BTreeSet<String>,
    /// What the connector's first ordinary tables wait for. A start and the background both update it.
    pub older_writers: watch::Sender<OlderWriters>,
}

/// The open transactions that may be older than the publication of the ordinary tables.
#[derive(Default)]
pub struct OlderWriters {
    pub publication_oid: Option<u32>,
    pub xids: Vec<u32>,
}
