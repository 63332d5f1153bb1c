//! Reviews all of a connector's contracts against the registry and their readers, and can register them.
//!
//! The functions here call the registry, so they block.

use outfall_contract::Contract;
use outfall_core::fault::{Code, Fault};
use serde::Serialize;

use crate::config::Connector;
use crate::registry::{self, Registry, Review};

/// The result of checking one contract.
#[derive(Debug, Serialize)]
pub struct Report {
    pub topic: String,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub subject: Option<String>,
    #[serde(flatten)]
    pub review: Review,
    /// How many recent rows the contract was tested on. It is `None` if the database was not read.
    pub rows: Option<u64>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.review.problems.is_empty()
    }
}

/// Returns one report for each contract, in order. If `register` is true and every contract passes, it then
/// registers them.
pub fn review(connector: &Connector, register: bool) -> Result<Vec<Report>, Fault> {
    let registry = connector.registry.as_ref().map(Registry::new).transpose()?;
    if let Some(registry) = &registry {
        registry.check()?;
    }
    let reports = report_on_each(connector, registry.as_ref(), Registry::review)?;
    if register && reports.iter().all(Report::passed) {
        return report_on_each(connector, registry.as_ref(), Registry::review_and_register);
    }
    Ok(reports)
}

/// Runs a registry operation for each contract and its subject. A contract fault becomes a problem in that
/// contract's report. Any other fault, such as an unreachable registry, is returned at once.
fn report_on_each(
    connector: &Connector,
    registry: Option<&Registry>,
    operation: fn(&Registry, &Contract, &str) -> Result<Review, Fault>,
) -> Result<Vec<Report>, Fault> {
    let mut reports = Vec::new();
    for contract in connector.contracts.0.iter() {
        let result = match (registry, &contract.subject) {
            (Some(registry), Some(subject)) => operation(registry, contract, subject),
            _ => Ok(Review::without_registry(contract, None)),
        };
        let review = match result {
            Ok(review) => review,
            Err(fault) if fault.code == Code::Contract => {
                Review { problems: vec![fault], ..Review::default() }
            }
            Err(fault) => return Err(fault),
        };
        reports.push(Report {
            topic: contract.topic.clone(),
            event_type: contract.event_type.clone(),
            subject: contract.subject.clone(),
            review,
            rows: None,
        });
    }
    Ok(reports)
}

/// Checks the contracts for `outfall check`. Returns the faults that would stop a run, and the warnings.
pub fn check_before_run(connector: &Connector) -> Result<(Vec<Fault>, Vec<String>), Fault> {
    let run_can_register = connector.registry.as_ref().is_none_or(|settings| settings.may_register);
    let mut problems = Vec::new();
    let mut warnings = Vec::new();
    for (contract, report) in connector.contracts.0.iter().zip(review(connector, false)?) {
        if let Some(subject) = &contract.subject
            && report.review.id.is_none()
            && !run_can_register
        {
            problems.push(registry::unregistered_fault(contract, subject));
        }
        problems.extend(report.review.problems);
        warnings.extend(report.review.warnings);
    }
    Ok((problems, warnings))
}
