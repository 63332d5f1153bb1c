//! `outfall status`: a connector's state as its slot and its checkpoint show it. It needs no worker,
//! and adds what a worker knows where one answers.

pub mod command;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::checkpoint::{Checkpoint, TableSnapshot};
use outfall_core::delivery::StartPlan;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use serde::{Deserialize, Serialize};

use crate::config::Connector;
use crate::dead_letters::store::{self, replays};
use crate::kafka::effective_settings::{self, EffectiveSettings};
use crate::kafka::{Consumer, Isolation};
use crate::pipeline::{Catalog, HotKey, State, Status, skew};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Session, schema};

const TOPICS_TIMEOUT: Duration = Duration::from_secs(5);

/// By connector, as the listener's `/settings` gives them.
pub type WorkerConfigs = BTreeMap<String, EffectiveSettings>;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub connector: String,
    /// `new`, `stopped`, `paused`, `backfilling`, `streaming`, `failed`, or `unknown` where a server does not answer.
    pub state: &'static str,
    pub fault: Option<Fault>,
    pub slot: Option<SlotReport>,
    pub checkpoint_lsn: Option<Lsn>,
    /// The commit time of the last published event.
    pub last_event_at: Option<String>,
    pub backfill_done: u64,
    pub backfill_remaining: u64,
    pub snapshots: Vec<SnapshotReport>,
    /// The events that wait in Postgres, bad and held.
    pub dead_letters: u64,
    pub replays: Vec<replays::Unfinished>,
    pub topics: Vec<TopicReport>,
    pub worker: Option<WorkerReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effective_config: Option<EffectiveConfig>,
}

#[derive(Debug, Serialize)]
pub struct SnapshotReport {
    pub table: String,
    pub rows_read: u64,
    /// An estimate.
    pub rows_remaining: u64,
}

#[derive(Debug, Serialize)]
pub struct EffectiveConfig {
    /// The client that they were read back from.
    pub source: &'static str,
    pub settings: EffectiveSettings,
}

#[derive(Debug, Serialize)]
pub struct TopicReport {
    pub topic: String,
    pub partitions: usize,
    /// The pinned count, which keys are spread over.
    pub partitions_in_use: i32,
    /// The fullest partition in use over their mean, by the offsets that they hold. 1 is even.
    pub skew: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct SlotReport {
    pub name: String,
    pub holder_pid: Option<i32>,
    pub confirmed_lsn: Lsn,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    pub safe_wal_bytes: Option<i64>,
    pub failover: bool,
}

/// One connector, as the listener's `/status` gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerReport {
    pub connector: String,
    pub state: State,
    pub ready: bool,
    pub fault: Option<Fault>,
    pub events_published: u64,
    pub events_per_second: f64,
    pub lag_seconds: Option<f64>,
    pub hot_keys: Vec<HotKey>,
    /// Why the worker cannot check the publication and the tables, while it cannot.
    pub watch_failure: Option<String>,
}

impl WorkerReport {
    pub fn new(name: &str, status: &Status) -> WorkerReport {
        WorkerReport {
            connector: name.to_owned(),
            state: status.state,
            ready: status.is_ready(),
            fault: status.fault.clone(),
            events_published: status.events_published,
            events_per_second: status.events_per_second,
            hot_keys: status.hot_keys.clone(),
            watch_failure: status.watch_failure.clone(),
            lag_seconds: status.lag().map(|lag| lag.as_secs_f64()),
        }
    }
}

pub async fn status(connector: &Arc<Connector>, workers: &[WorkerReport]) -> Report {
    let worker = workers.iter().find(|worker| worker.connector == connector.name).cloned();
    let mut report =
        Report { connector: connector.name.clone(), state: "unknown", worker, ..Report::default() };
    if let Err(fault) = inspect(connector, &mut report).await {
        report.fault = Some(fault);
    }
    if report.state == "stopped" && report.worker.as_ref().is_some_and(|worker| worker.state == State::Paused)
    {
        report.state = "paused";
    }
    // Only a worker knows of a bad event.
    if let Some(worker) =
        report.worker.as_ref().filter(|worker| worker.state == State::Failed && report.state == "stopped")
    {
        (report.state, report.fault) = ("failed", worker.fault.clone());
    }
    report.fault = report.fault.map(|fault| fault.for_file(&connector.file));
    report
}

async fn inspect(connector: &Arc<Connector>, report: &mut Report) -> Result<(), Fault> {
    let connector = &*crate::pipeline::resolve(connector).await?;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let slot = slot::read(&session, &connector.postgres).await?;
    report.slot = slot.as_ref().map(|state| SlotReport {
        name: connector.postgres.slot.clone(),
        holder_pid: state.holder,
        confirmed_lsn: state.slot.confirmed_lsn,
        lag_bytes: state.unconfirmed_bytes,
        retained_bytes: state.retained_bytes,
        safe_wal_bytes: state.safe_wal_bytes,
        failover: state.failover,
    });
    let survey = Catalog::take(&session, connector).await?;
    if let Some(problem) = survey.problems.first() {
        report.state = "failed";
        return Err(problem.clone());
    }
    let (_, identity) = Replication::connect(&session).await?;
    let (facts, verdict) = survey.forecast(&session, connector, &identity, slot.as_ref()).await?;
    if let Some(checkpoint) = &facts.checkpoint {
        let committed = checkpoint
            .last_transaction
            .and_then(|last| jiff::Timestamp::from_microsecond(last.commit_time_us).ok());
        (report.checkpoint_lsn, report.last_event_at) =
            (Some(checkpoint.lsn), committed.map(|at| at.to_string()));
        (report.backfill_done, report.backfill_remaining) =
            (checkpoint.backfill.done, checkpoint.backfill.remaining());
        let progress = |it: &TableSnapshot| SnapshotReport {
            table: it.table.to_string(),
            rows_read: it.rows,
            rows_remaining: it.remaining(),
        };
        report.snapshots = checkpoint.snapshots.iter().map(progress).collect();
        if schema::DEAD_LETTERS.are_usable(&session).await? {
            report.replays = replays::unfinished(&session, &connector.postgres.slot).await?;
            report.dead_letters =
                store::admin::count(&session, &connector.postgres.slot, &store::admin::Choice::All).await?.0;
        }
        let _ =
            tokio::time::timeout(TOPICS_TIMEOUT, describe_topics(connector, checkpoint, &mut report.topics))
                .await;
    }
    let verdict = verdict.and_then(|plan| survey.check_columns(facts.checkpoint.as_ref()).map(|()| plan));
    report.state = match &verdict {
        Err(_) => "failed",
        Ok(StartPlan::Fresh { .. } | StartPlan::Adopt) => "new",
        Ok(_) if slot.is_none_or(|state| state.holder.is_none()) => "stopped",
        Ok(StartPlan::Backfill(_)) => "backfilling",
        Ok(_) if !report.snapshots.is_empty() => "backfilling",
        Ok(_) => "streaming",
    };
    verdict.map(drop)
}

/// As many as there is time for, and none where the role may not look at them.
async fn describe_topics(
    connector: &Connector,
    checkpoint: &Checkpoint,
    reports: &mut Vec<TopicReport>,
) -> Result<(), Fault> {
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    for (topic, pinned) in &checkpoint.partitions {
        let ranges = consumer.ranges(topic).await?;
        let counts: Vec<_> =
            ranges.iter().take(*pinned as usize).map(|range| (range.end - range.start) as u64).collect();
        reports.push(TopicReport {
            topic: topic.clone(),
            partitions: ranges.len(),
            partitions_in_use: *pinned,
            skew: skew(&counts),
        });
    }
    Ok(())
}

/// The worker's own where it has given them, since its file may be older than this one.
pub fn effective_config(connector: &Connector, workers: &WorkerConfigs) -> Result<EffectiveConfig, Fault> {
    Ok(match workers.get(&connector.name) {
        Some(settings) => EffectiveConfig { source: "the worker's producer", settings: settings.clone() },
        None => EffectiveConfig {
            source: "a new producer",
            settings: effective_settings::of_new_producer(&connector.kafka)?,
        },
    })
}
