//! `outfall status`: shows a connector's state, as its slot and its checkpoint give it. It needs no worker, but
//! if one answers, it adds what that worker knows.
//!
//! `command` has the arguments and the output, and `report` has the types. This file fills them in.

pub mod command;
mod report;

use std::sync::Arc;
use std::time::Duration;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::StartPlan;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use report::{BlockedTable, EffectiveConfig, Report, SlotReport, TopicReport};
pub use report::{SnapshotReport, WorkerConfigs, WorkerReport};

use super::inspection::{Forecast, Inspection};
use crate::backfill::snapshot::StaleTable;
use crate::config::Connector;
use crate::dead_letters::store::{self, replays};
use crate::kafka::{Consumer, Isolation, effective_settings};
use crate::pipeline::{self, State, skew};
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, schema};

const TOPICS_TIMEOUT: Duration = Duration::from_secs(5);

async fn status(connector: &Arc<Connector>, workers: &[WorkerReport]) -> Report {
    let worker = workers.iter().find(|worker| worker.connector == connector.name);
    let mut report = Report {
        connector: connector.name.clone(),
        state: "unknown",
        worker: worker.cloned(),
        ..Report::default()
    };
    report.fault = inspect(connector, &mut report).await.err();
    // Only a worker knows that a connector is paused, or that a bad event has stopped it.
    if report.state == "stopped"
        && let Some(worker) = worker
    {
        if worker.state == State::Paused {
            report.state = "paused";
        } else if worker.state == State::Failed {
            report.state = "failed";
            report.fault = worker.fault.clone();
        }
    }
    report.fault = report.fault.map(|fault| connector.explain(fault));
    report
}

/// Fills in `report` from Postgres and Kafka. After a fault, the report keeps what was read before it.
async fn inspect(connector: &Arc<Connector>, report: &mut Report) -> Result<(), Fault> {
    let connector = &*pipeline::resolve(connector).await?;
    let inspection = Inspection::open(connector).await?;
    let slot = inspection.slot().await?;
    report.slot = slot.map(|state| SlotReport {
        name: connector.postgres.slot.clone(),
        holder_pid: state.holder,
        confirmed_lsn: state.slot.confirmed_lsn,
        lag_bytes: state.unconfirmed_bytes,
        retained_bytes: state.retained_bytes,
        safe_wal_bytes: state.safe_wal_bytes,
        failover: state.failover,
    });
    // A slot has no position while a worker is creating it.
    if slot.is_some_and(|state| state.holder.is_some() && state.slot.confirmed_lsn == Lsn::ZERO) {
        report.state = "new";
        return Ok(());
    }
    let catalog = inspection.catalog().await?;
    if let Some(problem) = catalog.problems.first() {
        report.state = "failed";
        return Err(problem.clone());
    }
    let Forecast { facts, plan } = inspection.forecast_for_report(&catalog).await?;
    if let Some(checkpoint) = &facts.checkpoint {
        add_checkpoint(connector, checkpoint, report);
        let has_joined = |table: &&Table| checkpoint.tables.iter().any(|tracked| tracked.oid == table.oid);
        let waiting = catalog.ordinary_tables.iter().filter(|table| !has_joined(table));
        report.waiting_tables = waiting.map(|table| table.name.to_string()).collect();
        add_dead_letters(&inspection.session, &connector.postgres.slot, report).await?;
        // The topics are optional. The report has as many as there were time and permission for.
        let _ = tokio::time::timeout(TOPICS_TIMEOUT, add_topics(connector, checkpoint, report)).await;
    }
    let plan = plan.and_then(|plan| catalog.check_columns(facts.checkpoint.as_ref()).map(|()| plan));
    report.state = match &plan {
        Err(_) => "failed",
        Ok(StartPlan::Fresh { .. } | StartPlan::Adopt) => "new",
        Ok(_) if slot.is_none_or(|state| state.holder.is_none()) => "stopped",
        Ok(StartPlan::Backfill(_)) => "backfilling",
        Ok(_) if !report.snapshots.is_empty() => "backfilling",
        Ok(_) => "streaming",
    };
    plan.map(drop)
}

fn add_checkpoint(connector: &Connector, checkpoint: &Checkpoint, report: &mut Report) {
    report.checkpoint_lsn = Some(checkpoint.lsn);
    if let Some(last) = checkpoint.last_transaction
        && let Ok(time) = jiff::Timestamp::from_microsecond(last.commit_time_us)
    {
        report.last_event_at = Some(time.to_string());
    }
    report.backfill_done = checkpoint.backfill.done;
    report.backfill_remaining = checkpoint.backfill.remaining();
    report.snapshots = checkpoint.snapshots.iter().map(SnapshotReport::new).collect();
    let failures = report.worker.as_ref().map(|worker| worker.resync_failures.clone()).unwrap_or_default();
    report.stale_tables = StaleTable::list(connector, checkpoint, &failures);
    for (oid, table) in pipeline::blocked_tables::names(checkpoint) {
        let fault = report.worker.as_ref().and_then(|worker| worker.blockages.get(&oid)).cloned();
        report.blocked_tables.push(BlockedTable { table, fault });
    }
}

async fn add_dead_letters(session: &Session, slot: &str, report: &mut Report) -> Result<(), Fault> {
    if schema::DEAD_LETTERS.are_usable(session).await? {
        report.replays = replays::unfinished(session, slot).await?;
        let (waiting, ..) = store::admin::count_waiting(session, slot, &store::admin::Choice::All).await?;
        report.dead_letters = waiting;
    }
    Ok(())
}

async fn add_topics(
    connector: &Connector,
    checkpoint: &Checkpoint,
    report: &mut Report,
) -> Result<(), Fault> {
    let consumer = Consumer::connect(&connector.kafka, Isolation::Uncommitted).await?;
    for (topic, &pinned_count) in &checkpoint.partitions {
        let ranges = consumer.ranges(topic).await?;
        let in_use = ranges.iter().take(pinned_count as usize);
        let sizes = Vec::from_iter(in_use.map(|range| (range.end - range.start) as u64));
        report.topics.push(TopicReport {
            topic: topic.clone(),
            partitions: ranges.len(),
            partitions_in_use: pinned_count,
            skew: skew(&sizes),
        });
    }
    Ok(())
}

/// Returns the settings of the connector's producer. It prefers those that a worker has reported, because the
/// worker's connector file may be older than this one.
fn effective_config(connector: &Connector, workers: &WorkerConfigs) -> Result<EffectiveConfig, Fault> {
    Ok(match workers.get(&connector.name) {
        Some(settings) => EffectiveConfig { source: "the worker's producer", settings: settings.clone() },
        None => EffectiveConfig {
            source: "a new producer",
            settings: effective_settings::of_new_producer(&connector.kafka)?,
        },
    })
}
