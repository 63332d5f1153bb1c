//! The Postgres half of `check`: the server, the tables, the slot and the checkpoint.

use outfall_core::capture::OldRows;
use outfall_core::delivery::StartPlan;

use super::ordinary_tables;
use super::report::{NeededTopic, Report};
use crate::backfill::work_table::SnapshotSession;
use crate::backfill::{batches, copy};
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::Delivery;
use crate::ops::inspection::{Forecast, Inspection};
use crate::ops::outbox_sql;
use crate::pipeline::{self, Catalog};
use crate::postgres::{Server, Session, schema};

/// How many rows of each outbox are read to learn its topics.
const SAMPLE_ROWS: u64 = 100_000;
/// A run has one SQL connection for its reader, and one for watching the catalog.
const RUN_CONNECTIONS: i64 = 2;
/// A backfill reads its rows over one more connection.
const BACKFILL_CONNECTIONS: i64 = 3;

struct Checker<'a> {
    connector: &'a Connector,
    session: &'a Session,
    catalog: &'a Catalog,
    report: &'a mut Report,
}

/// Returns the topics in which the tables' rows belong, or `None` if a failure ended the check early.
pub async fn check(
    connector: &Connector,
    can_read_checkpoint: bool,
    report: &mut Report,
) -> Option<Vec<NeededTopic>> {
    let settings = &connector.postgres;
    let inspection = report.ok(Inspection::open(connector).await)?;
    let session = &inspection.session;
    let catalog = report.ok(inspection.catalog().await)?;
    let mut checker = Checker { connector, session, catalog: &catalog, report };
    checker.check_server();
    checker.check_work_tables().await;

    let slot = checker.report.ok(inspection.slot().await)?;
    let is_first_start = slot.is_none();
    let mut new_sources =
        if is_first_start { Vec::from_iter(0..catalog.tracked_sources().len()) } else { Vec::new() };
    // The replication connection is tried even if the checkpoint cannot be read.
    if catalog.server.can_stream()
        && checker.report.ok(inspection.identity().await).is_some()
        && can_read_checkpoint
        && let Some(forecast) = checker.report.ok(inspection.forecast_for_report(&catalog).await)
    {
        checker.check_start(forecast, &mut new_sources).await;
    }
    // A worker that holds the slot already has its connections.
    if slot.is_none_or(|state| state.holder.is_none()) {
        let has_backfill = new_sources
            .iter()
            .any(|source| connector.source(*source).old_rows().resolve(is_first_start) == OldRows::Publish);
        let connections = if has_backfill { BACKFILL_CONNECTIONS } else { RUN_CONNECTIONS };
        checker.report.ok(Server::require_free_connections(session, connections).await);
    }
    let moved_rows_warning = checker.report.ok(catalog.moved_rows_warning(session, settings).await);
    checker.report.warnings.extend(moved_rows_warning.flatten());
    if !new_sources.is_empty() {
        checker.report.ok(catalog.server.require_free_slots(if is_first_start { 2 } else { 1 }));
        checker.report.ok(catalog.plan_publications(session, settings).await);
        for index in new_sources {
            checker.check_new_source(index, is_first_start).await;
        }
    }

    let mut topics = ordinary_tables::explain(connector, session, &catalog, report).await;
    for (table, &source) in catalog.outbox_tables.iter().zip(&catalog.source_indexes) {
        let snapshot = SnapshotSession::open(session.connect_again().await.ok()?, None).await.ok()?;
        let outbox = &connector.outboxes[source];
        // A table that cannot be read, or that lacks a column, adds no topics.
        let sampled = outbox_sql::topics(&snapshot, table, outbox, "true", Some(SAMPLE_ROWS)).await;
        topics.extend(sampled.unwrap_or_default().into_iter().map(|topic| NeededTopic { source, topic }));
    }
    Some(topics)
}

impl Checker<'_> {
    fn check_server(&mut self) {
        let Checker { connector, catalog, report, .. } = self;
        report.problems.extend(catalog.problems.iter().cloned());
        report.warnings.extend(catalog.server.unlimited_wal_warning().map(str::to_owned));
        match catalog.server.failover_outlook(&connector.postgres) {
            Ok(outlook) => report.notes.push(outlook.into()),
            Err(outlook) => report.warnings.push(outlook.into()),
        }
    }

    /// Checks Outfall's own tables for checkpoints, dead letters and clean-up, where the connector uses them.
    async fn check_work_tables(&mut self) {
        let Checker { connector, session, catalog, report } = self;
        if connector.checkpoints == CheckpointLocation::Postgres {
            report.ok(schema::CHECKPOINTS.inspect(session).await);
        }
        if connector.keeps_bad_rows() {
            report.ok(schema::DEAD_LETTERS.inspect(session).await);
        }
        for (table, &source) in catalog.outbox_tables.iter().zip(&catalog.source_indexes) {
            if connector.outboxes[source].cleanup_after.is_some() {
                report.ok(schema::CLEANUP.inspect(session).await);
                report.ok(table.require_deleting(session));
            }
        }
    }

    /// Reports what would stop a start, and corrects `new_sources` to the sources that the start would add.
    async fn check_start(&mut self, forecast: Forecast, new_sources: &mut Vec<usize>) {
        let Checker { connector, session, catalog, report } = self;
        report.ok(catalog.check_columns(forecast.facts.checkpoint.as_ref()));
        match report.ok(forecast.plan) {
            Some(StartPlan::Fresh { .. }) => {
                report.ok(pipeline::check_not_renamed(connector, session, catalog).await);
            }
            Some(StartPlan::Extend { added, .. }) => *new_sources = added,
            Some(StartPlan::Adopt) => {
                let note = "The slot is another program's. A start takes it over at its current position.";
                report.notes.push(note.into());
                report.ok(catalog.plan_publications(session, &connector.postgres).await);
            }
            _ => new_sources.clear(),
        }
    }

    /// Checks what a start needs for the existing rows of a new source. `index` counts the catalog's tables.
    async fn check_new_source(&mut self, index: usize, is_first_start: bool) {
        let Checker { connector, session, catalog, report } = self;
        let Some(&source_index) = catalog.source_indexes.get(index) else { return };
        let Some(table) = catalog.all_tables().nth(index) else { return };
        let source = connector.source(source_index);
        let old_rows = source.old_rows().resolve(is_first_start);
        report.ok(copy::check_old_rows(session, old_rows, table).await);
        if old_rows != OldRows::Publish || copy::is_read_in_chunks(connector, source_index, table) {
            return;
        }
        if let Some(outbox) = source.outbox() {
            let (_, warning) = batches::selection(outbox, table, String::new());
            report.warnings.extend(warning);
        }
        if !is_first_start || connector.kafka.delivery == Delivery::ExactlyOnce {
            report.ok(schema::BACKFILL.inspect(session).await);
        }
    }
}
