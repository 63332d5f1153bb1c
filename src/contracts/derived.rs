//! Lets `outfall contracts check` and `register` handle the schemas that are derived from tables, beside the contracts.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use crate::cli::output::format_fault;
use crate::config::Connector;
use crate::ops::derived_schemas;
use crate::ops::inspection::Inspection;
use crate::registry::{Registry, Standing};

/// The result for one derived schema. `--json` prints these fields under their own names.
#[derive(Debug, Serialize)]
pub struct Report {
    table: String,
    subject: String,
    /// The schema's version in its subject, if it is registered.
    version: Option<u32>,
    pub problems: Vec<Fault>,
}

impl Report {
    pub fn describe(&self) -> String {
        let registration =
            self.version.map_or("not registered".into(), |version| format!("version {version}"));
        let outcome = if self.problems.is_empty() { "ok" } else { "1 problem" };
        let problems = String::from_iter(self.problems.iter().map(|fault| format_fault("problem", fault)));
        format!("{}: {outcome}\n  subject {}: {registration}\n{problems}", self.table, quoted(&self.subject))
    }
}

/// Returns one report for each schema of the resolved `connector`. If `register` is true and the registry would accept
/// every one, it registers them.
pub async fn review(connector: &Connector, register: bool) -> Result<Vec<Report>, Fault> {
    let (Some(settings), Some(_)) = (&connector.registry, &connector.derived_schemas) else {
        return Ok(Vec::new());
    };
    let registry = Registry::new(settings)?;
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.catalog().await?;
    if let Some(problem) = catalog.problems.iter().find(|problem| problem.code == Code::Table) {
        return Err(problem.clone());
    }
    let checkpoint = inspection.checkpoint().await?;
    let schemas =
        derived_schemas::list(connector, &inspection.session, &catalog, checkpoint.as_ref()).await?;
    let report_on_each = || {
        let mut reports = Vec::new();
        for source in &schemas {
            let table = source.table.to_string();
            let mut report =
                Report { table, subject: source.schema.subject.clone(), version: None, problems: Vec::new() };
            match source.standing(&registry, true)? {
                Standing::Registered { version, .. } => report.version = Some(version),
                Standing::Refused(fault) => report.problems.push(connector.complete_fix(fault)),
                Standing::New { .. } => {}
            }
            reports.push(report);
        }
        Ok::<_, Fault>(reports)
    };
    let reports = report_on_each()?;
    if !register || reports.iter().any(|report| !report.problems.is_empty()) {
        return Ok(reports);
    }
    for source in &schemas {
        source.register(&registry)?;
    }
    report_on_each()
}
