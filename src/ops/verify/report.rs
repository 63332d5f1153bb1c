//! Verifies each chosen outbox and ordinary table, and gathers the results.

use std::collections::BTreeMap;
use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, Publication};
use outfall_core::delivery::StartPlan;
use outfall_core::fault::{Code, Fault};
use serde::Serialize;

use super::scope::Scope;
use super::tables::{self, TableReport};
use super::verdict::Verdict;
use super::verification;
use crate::config::Connector;
use crate::ops::inspection::{Database, Forecast, Inspection};
use crate::ops::table_choice::TableChoice;

pub struct Request<'a> {
    /// The connector file, as the user named it.
    pub file: &'a str,
    pub table: Option<&'a str>,
    /// Only the rows that meet this SQL condition are verified.
    pub condition: Option<&'a str>,
    pub max_ids: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub connector: String,
    /// Something was verified, and all of that passed.
    pub passed: bool,
    /// The counts for the outboxes. It is empty if none was verified.
    pub counts: BTreeMap<Verdict, u64>,
    /// For each verdict that does not pass, up to `--max-ids` of its ids.
    pub ids: BTreeMap<Verdict, Vec<String>>,
    pub notes: Vec<String>,
    pub tables: Vec<TableReport>,
}

pub async fn verify(connector: &Arc<Connector>, request: &Request<'_>) -> Result<Report, Fault> {
    let Request { file, table, condition, max_ids } = *request;
    if !connector.has_tables() {
        connector.require_outbox("verify")?;
    }
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.validated_catalog().await?;
    let mut report = Report { connector: connector.name.clone(), ..Report::default() };
    let mut choice = TableChoice::new(&catalog, table)?;
    if condition.is_some() && !choice.outboxes.is_empty() && !choice.ordinary_tables.is_empty() {
        choice.ordinary_tables.clear();
        report
            .notes
            .push("With --where, only the outboxes are verified. Name a [[table]] with --table.".into());
    }
    choice.check_condition(&inspection.session, &catalog, condition).await?;
    if table.is_none() && !connector.messages.is_empty() {
        report.notes.push("WAL messages leave no row, so no [[messages]] section is verified.".into());
    }

    let Forecast { facts, plan } = inspection.forecast_for_report(&catalog).await?;
    if matches!(plan, Ok(StartPlan::Fresh { .. })) {
        let cause = "the connector has never run, so there is nothing to verify";
        return Err(Fault::new(Code::PostgresSetup, cause, "Start it first."));
    }
    if let Err(fault) = &plan {
        report.notes.push(format!("The connector is stopped, because {}.", fault.cause));
    }
    let checkpoint_fits_slot = plan.is_ok();
    let is_slot_readable = facts.slot.as_ref().is_some_and(|slot| slot.invalidated.is_none())
        && !plan.as_ref().is_err_and(|fault| fault.code == Code::PublicationLost);
    let checkpoint = &facts.checkpoint.unwrap_or_else(|| {
        let no_publication = Publication { name: String::new(), oid: 0 };
        Checkpoint::first(facts.wal_end, facts.source, no_publication, Vec::new())
    });
    let database = Database { connector, session: &inspection.session, catalog: &catalog };
    let scope =
        Scope { database, checkpoint, is_slot_readable, checkpoint_fits_slot, file, condition, max_ids };

    if !choice.outboxes.is_empty() {
        let findings = verification::verify(&scope, &choice.outboxes).await?;
        report.notes.extend(
            verification::explain(connector, checkpoint, &findings.counts).into_iter().map(str::to_owned),
        );
        report.counts = findings.counts;
        report.ids = findings.ids;
    }
    report.tables = tables::verify(&scope, &choice.ordinary_tables).await?;
    report.passed = report.has_passed();
    Ok(report)
}

impl Report {
    fn has_passed(&self) -> bool {
        let compared = Vec::from_iter(self.tables.iter().filter(|table| table.not_verified.is_none()));
        let has_verified_any = !self.counts.is_empty() || !compared.is_empty();
        has_verified_any
            && self.counts.iter().all(|(verdict, count)| verdict.passes() || *count == 0)
            && compared.iter().all(|table| table.passed)
    }
}
