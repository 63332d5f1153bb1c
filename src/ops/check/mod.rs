//! `outfall check`: everything that would stop a connector, found in one go and without changing anything.

pub mod command;
mod tables;
mod topics;

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::capture::OldRows;
use outfall_core::delivery::StartPlan;
use outfall_core::fault::Fault;
use serde::Serialize;
use topics::Cluster;

use super::recover::digests;
use crate::backfill::work_table::SnapshotSession;
use crate::backfill::{batches, copy};
use crate::config::{CheckpointLocation, Connector, Loaded};
use crate::kafka::Delivery;
use crate::pipeline::{self, Catalog};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Server, Session, schema};

/// The rows of each outbox that are looked at to learn its topics.
const SAMPLE_ROWS: u64 = 100_000;
/// The reader has one, and the watch another.
const RUN_CONNECTIONS: i64 = 2;
/// A backfill reads its rows over one more.
const BACKFILL_CONNECTIONS: i64 = 3;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub file: String,
    pub connector: Option<String>,
    pub problems: Vec<Fault>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl Report {
    /// The value, or else the fault is noted.
    fn note<T>(&mut self, outcome: Result<T, Fault>) -> Option<T> {
        outcome.map_err(|fault| self.problems.push(fault)).ok()
    }
}

pub async fn check(loaded: Loaded) -> Report {
    let mut report = Report { file: loaded.file, problems: loaded.problems, ..Report::default() };
    if let Some(connector) = loaded.connector.map(Arc::new) {
        let connector = &*report.note(pipeline::resolve(&connector).await).unwrap_or(connector);
        report.connector = Some(connector.name.clone());
        report.warnings.extend(connector.warnings().chain(connector.skipped_table_warnings()));
        let theirs = connector.clone();
        let forecast =
            tokio::task::spawn_blocking(move || crate::contracts::operations::check_before_run(&theirs))
                .await;
        if let Some((problems, warnings)) =
            report.note(forecast.unwrap_or_else(|_| Err(Fault::internal("the check of the contracts"))))
        {
            report.problems.extend(problems);
            report.warnings.extend(warnings);
        }
        let cluster = Cluster::open(connector, &mut report).await;
        let shows_checkpoint = cluster.as_ref().is_some_and(|cluster| cluster.shows_checkpoint);
        let wanted = check_postgres(connector, shows_checkpoint, &mut report).await;
        if let Some(cluster) = cluster {
            let outcome = cluster.check_event_topics(wanted.unwrap_or_default(), &mut report).await;
            report.note(outcome);
        }
    }
    let mut seen = BTreeSet::new();
    report.problems.retain(|problem| seen.insert(problem.cause.clone()));
    report.problems = report.problems.into_iter().map(|problem| problem.for_file(&report.file)).collect();
    report
}

/// Returns the topics that the tables' rows belong in, each with its source.
async fn check_postgres(
    connector: &Connector,
    shows_checkpoint: bool,
    report: &mut Report,
) -> Option<Vec<(usize, String)>> {
    let settings = &connector.postgres;
    let session = report.note(Session::connect(&settings.conninfo).await)?;
    let survey = report.note(Catalog::take(&session, connector).await)?;
    report.problems.extend(survey.problems.iter().cloned());
    report.warnings.extend(survey.server.unlimited_wal_warning().map(str::to_owned));
    match survey.server.failover_outlook(settings) {
        Ok(outlook) => report.notes.push(outlook.into()),
        Err(outlook) => report.warnings.push(outlook.into()),
    }
    if connector.checkpoints == CheckpointLocation::Postgres {
        report.note(schema::CHECKPOINTS.inspect(&session).await);
    }
    check_chores(connector, &session, &survey, report).await;
    let slot = report.note(slot::read(&session, settings).await)?;
    let mut new_tables: Vec<_> =
        if slot.is_none() { (0..survey.tracked().len()).collect() } else { Vec::new() };
    if survey.server.can_stream()
        && let Some((_, identity)) = report.note(Replication::connect(&session).await)
        && (shows_checkpoint || connector.checkpoints == CheckpointLocation::Postgres)
        && let Some((facts, verdict)) =
            report.note(survey.forecast(&session, connector, &identity, slot.as_ref()).await)
    {
        report.note(survey.check_columns(facts.checkpoint.as_ref()));
        match report.note(verdict) {
            Some(StartPlan::Fresh { .. }) => {
                report.note(pipeline::check_not_renamed(connector, &session, &survey).await);
            }
            Some(StartPlan::Extend { added, .. }) => new_tables = added,
            Some(StartPlan::Adopt) => {
                report
                    .notes
                    .push("The slot is another program's. A start takes it over where it stands.".into());
                report.note(survey.plan_publications(&session, settings).await);
            }
            _ => new_tables.clear(),
        }
    }
    if slot.as_ref().is_none_or(|state| state.holder.is_none()) {
        let has_backfill = new_tables
            .iter()
            .any(|at| connector.source(*at).old_rows().resolve(slot.is_none()) == OldRows::Publish);
        let wanted = if has_backfill { BACKFILL_CONNECTIONS } else { RUN_CONNECTIONS };
        report.note(Server::require_free_connections(&session, wanted).await);
    }
    let moved_rows = report.note(survey.moved_rows_warning(&session, settings).await);
    report.warnings.extend(moved_rows.flatten());
    if !new_tables.is_empty() {
        report.note(survey.server.require_free_slots(if slot.is_none() { 2 } else { 1 }));
        report.note(survey.plan_publications(&session, settings).await);
        for at in new_tables {
            check_new_source(connector, &session, &survey, at, slot.is_none(), report).await;
        }
    }
    let mut wanted = tables::explain(connector, &session, &survey, report).await;
    for (table, index) in survey.tables.iter().zip(&survey.sources) {
        // A table that cannot be read, or that lacks a column, tells nothing here.
        let view = SnapshotSession::open(session.connect_again().await.ok()?, None).await.ok()?;
        let topics =
            digests::topics(&view, table, &connector.outboxes[*index], "true", Some(SAMPLE_ROWS)).await;
        wanted.extend(topics.unwrap_or_default().into_iter().map(|topic| (*index, topic)));
    }
    Some(wanted)
}

async fn check_chores(connector: &Connector, session: &Session, survey: &Catalog, report: &mut Report) {
    if connector.keeps_bad_rows() {
        report.note(schema::DEAD_LETTERS.inspect(session).await);
    }
    for (table, _) in survey
        .tables
        .iter()
        .zip(&survey.sources)
        .filter(|(_, at)| connector.outboxes[**at].cleanup_after.is_some())
    {
        report.note(schema::CLEANUP.inspect(session).await);
        report.note(table.require_deleting(session));
    }
}

async fn check_new_source(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    at: usize,
    is_first: bool,
    report: &mut Report,
) {
    let (Some(&source), Some(table)) = (survey.sources.get(at), survey.all_tables().nth(at)) else { return };
    let feed = connector.source(source);
    let old_rows = feed.old_rows().resolve(is_first);
    report.note(copy::check_old_rows(session, old_rows, table).await);
    if old_rows == OldRows::Publish && !copy::is_read_in_chunks(connector, source, table) {
        report
            .warnings
            .extend(feed.outbox().and_then(|outbox| batches::selection(outbox, table, String::new()).1));
        if !is_first || connector.kafka.delivery == Delivery::ExactlyOnce {
            report.note(schema::BACKFILL.inspect(session).await);
        }
    }
}
