//! The Postgres half of `check`: the server, the tables, the slot and the checkpoint.

use std::collections::BTreeMap;

use outfall_core::capture::{OldRows, OutboxConfig};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::StartPlan;
use outfall_core::text::{counted, quoted};

use super::report::{NeededTopic, Report};
use super::{ordinary_tables, schemas};
use crate::backfill::work_table::SnapshotSession;
use crate::backfill::{batches, copy};
use crate::config::{CheckpointLocation, Connector};
use crate::kafka::Delivery;
use crate::ops::inspection::{Forecast, Inspection};
use crate::ops::{outbox_members, outbox_sql};
use crate::pipeline::start::old_rows::{self, NewTable};
use crate::pipeline::{self, Catalog, describe, start};
use crate::postgres::catalog::table::Table;
use crate::postgres::{Server, Session, schema};

/// How many rows of each outbox are read to learn its topics.
const SAMPLE_ROWS: u64 = 100_000;
/// How many rows of an outbox are read to see whether they have the member that `key` names.
const KEY_SAMPLE_ROWS: u64 = 1000;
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
    let mut checkpoint = None;
    // The replication connection is tried even if the checkpoint cannot be read.
    if catalog.server.can_stream()
        && checker.report.ok(inspection.identity().await).is_some()
        && can_read_checkpoint
        && let Some(forecast) = checker.report.ok(inspection.forecast_for_report(&catalog).await)
    {
        checkpoint = forecast.facts.checkpoint.clone().filter(|_| !is_first_start);
        checker.check_start(forecast, &mut new_sources).await;
    }
    // Without its checkpoint, a connector that has run would be mistaken for a new one.
    if is_first_start || checkpoint.is_some() {
        checker
            .report
            .ok(describe::describe_sources(session, connector, &catalog, checkpoint.as_ref()).await);
        let outcome = schemas::check(connector, session, &catalog, checkpoint.as_ref(), checker.report).await;
        checker.report.ok(outcome);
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
        checker.check_new_sources(&new_sources, checkpoint.as_ref()).await;
    }

    let mut topics = ordinary_tables::explain(connector, &catalog, report);
    for (table, &source) in catalog.outbox_tables.iter().zip(&catalog.source_indexes) {
        let snapshot = SnapshotSession::open(session.connect_again().await.ok()?, None).await.ok()?;
        let outbox = &connector.outboxes[source];
        // A table that cannot be read, or that lacks a column, adds no topics.
        let sampled = outbox_sql::topics(&snapshot, table, outbox, "true", Some(SAMPLE_ROWS)).await;
        topics.extend(sampled.unwrap_or_default().into_iter().map(|topic| NeededTopic { source, topic }));
        report.warnings.extend(missing_key_warning(&snapshot.session, table, outbox).await);
    }
    Some(topics)
}

/// Returns a warning if `key` names a member that no row of a sample has. The name may be misspelt.
async fn missing_key_warning(session: &Session, table: &Table, outbox: &OutboxConfig) -> Option<String> {
    let key = outbox.key.as_ref().filter(|key| !key.is_whole_column())?;
    let mut rows = 0;
    let mut has_key = false;
    let count = |members: &[outbox_members::Member<'_>]| {
        rows += 1;
        has_key |= members.iter().any(|member| member.value.is_some());
        Ok(())
    };
    let condition = outbox_sql::admitted_rows(table, outbox, "true".to_owned());
    let paths = std::slice::from_ref(key);
    outbox_members::visit(session, table, paths, &condition, Some(KEY_SAMPLE_ROWS), count).await.ok()?;
    (rows > 0 && !has_key).then(|| {
        format!(
            "`key` names {}, which is in none of a sample of {} of {}. Such rows get no key, and so have no order. \
             Check the member's name, including its letter case.",
            quoted(key.to_string()),
            counted(rows, "row"),
            table.name
        )
    })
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

    /// Checks Outfall's own tables for checkpoints, dead letters, signals and clean-up, where the connector uses them.
    async fn check_work_tables(&mut self) {
        let Checker { connector, session, catalog, report } = self;
        if connector.checkpoints == CheckpointLocation::Postgres {
            report.ok(schema::CHECKPOINTS.inspect(session).await);
        }
        if connector.keeps_bad_rows() {
            report.ok(schema::DEAD_LETTERS.inspect(session).await);
        }
        // Only a signal with a condition needs this table.
        if connector.has_signal_table()
            && let Err(fault) = schema::SIGNALLED_RESYNCS.inspect(session).await
        {
            report.warnings.push(format!(
                "A signal with a condition would be ignored: {}",
                connector.complete_fix(fault)
            ));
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

    /// Checks what a start needs in order to add sources. `indexes` count the catalog's tables. `checkpoint` is `None` at
    /// a first start.
    async fn check_new_sources(&mut self, indexes: &[usize], checkpoint: Option<&Checkpoint>) {
        let Checker { connector, session, catalog, .. } = *self;
        let is_first_start = checkpoint.is_none();
        let slots = checkpoint
            .map_or(2, |stored| start::needs_temporary_slot(connector, catalog, stored, indexes).into());
        self.report.ok(catalog.server.require_free_slots(slots));
        self.report.ok(catalog.plan_publications(session, &connector.postgres).await);

        let sources = indexes.iter().filter_map(|index| catalog.source_indexes.get(*index).copied());
        let configured = |source| (source, connector.source(source).old_rows().resolve(is_first_start));
        let mut choices = Vec::from_iter(sources.map(configured));
        // A start may know better where the rows are, but it gets that far only if no table is missing.
        if let Some(checkpoint) = checkpoint.filter(|_| catalog.problems.is_empty()) {
            let planned = start::plan_new_sources(connector, session, catalog, checkpoint, indexes).await;
            choices = self.report.ok(planned).iter().flatten().map(|new| (new.index, new.old_rows)).collect();
        }
        let refusals = old_rows::refusals(session, &NewTable::among(catalog, &choices)).await;
        let refusals = self.report.ok(refusals).unwrap_or_default();
        self.report.problems.extend(refusals.into_values());

        let tables = BTreeMap::from_iter(catalog.source_indexes.iter().zip(catalog.all_tables()));
        let mut needs_work_table = false;
        for (source, old_rows) in choices {
            let Some(table) = tables.get(&source) else { continue };
            needs_work_table |=
                old_rows == OldRows::Publish && !copy::is_read_in_chunks(connector, source, table);
            let Some(outbox) = connector.source(source).outbox() else { continue };
            self.report.ok(copy::check_old_rows(session, old_rows, table).await);
            self.report.ok(copy::check_backfill_where(session, connector.source(source), table).await);
            if old_rows == OldRows::Publish {
                let (_, warning) = batches::selection(outbox, table, String::new());
                self.report.warnings.extend(warning);
            }
        }
        if needs_work_table && (!is_first_start || connector.kafka.delivery == Delivery::ExactlyOnce) {
            self.report.ok(schema::BACKFILL.inspect(session).await);
        }
    }
}
