//! Runs the subcommands of `outfall contracts`, and prints their results.

use std::path::Path;

use outfall_contract::Contract;
use outfall_contract::readers::{self, Reader};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, quoted};
use serde_json::{Value, json};

use super::arguments::ContractsCommand;
use super::operations::{self, Report};
use super::{asyncapi, derived, diff, recent_rows, rename, validate};
use crate::cli::files::{read_and_resolve, read_one, read_without_secrets};
use crate::cli::output::{CommandError, Exit, format_fault, print, print_json, print_stderr};
use crate::config::{Connector, MISSING_SECRET, WorkerSettings};

pub async fn run(command: ContractsCommand, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    match command {
        ContractsCommand::Check { path, rows, json } => check(&path, rows, json, settings).await,
        ContractsCommand::Register { path, json } => register(&path, json, settings).await,
        ContractsCommand::Diff { files, level, message, json } => {
            diff::run(&files, level, message.as_deref(), json)
        }
        ContractsCommand::Validate(arguments) => {
            let connector = read_without_secrets(&arguments.path, settings)?;
            require_contracts(&connector)?;
            validate::run(&connector.contracts, &arguments)
        }
        ContractsCommand::Rename(arguments) => {
            let connector = load_for_registry(&arguments.path, settings)?;
            require_contracts(&connector)?;
            rename::command::run(&connector, &arguments, settings).await
        }
        ContractsCommand::Readers { path, field, json } => {
            list_readers(&read_without_secrets(&path, settings)?, field.as_deref(), json)
        }
        ContractsCommand::Asyncapi { path } => {
            print_json(&asyncapi::document(&read_without_secrets(&path, settings)?))?;
            Ok(Exit::Done)
        }
    }
}

async fn check(
    path: &Path,
    rows: u64,
    as_json: bool,
    settings: &WorkerSettings,
) -> Result<Exit, CommandError> {
    let connector = if rows > 0 {
        read_and_resolve(path, settings).await?
    } else {
        load_for_registry(path, settings)?.into()
    };
    if rows == 0 || connector.derived_schemas.is_none() {
        require_contracts(&connector)?;
    }
    let mut reports = operations::review(&connector, false)?;
    let mut derived_reports = Vec::new();
    if rows > 0 {
        let add_hint = |fault: Fault| Fault {
            fix: format!("{} With --rows 0 no database is needed.", fault.fix),
            ..fault
        };
        recent_rows::check(&connector, rows, &mut reports).await.map_err(add_hint)?;
        derived_reports = derived::review(&connector, false).await?;
    }
    print_reports(&connector, reports, &derived_reports, as_json)
}

async fn register(path: &Path, as_json: bool, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = load_for_registry(path, settings)?;
    if connector.registry.is_none() {
        let cause = format!("{} names no registry", connector.file);
        return Err(Fault::new(Code::File, cause, "Add [registry] with its `url`.").into());
    }
    if connector.derived_schemas.is_none() {
        require_contracts(&connector)?;
    }
    let reports = operations::review(&connector, true)?;
    let mut derived_reports = Vec::new();
    if connector.derived_schemas.is_some() {
        let resolved = read_and_resolve(path, settings).await?;
        derived_reports = derived::review(&resolved, reports.iter().all(Report::passed)).await?;
    }
    print_reports(&connector, reports, &derived_reports, as_json)
}

/// Loads a connector file for a command that only talks to the registry.
///
/// A deployment pipeline usually has the registry's credentials and not the database's, so variables may be
/// unset. But if the registry's settings or a subject need an unset variable, the file is loaded strictly, which
/// reports that variable.
fn load_for_registry(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    let connector = read_without_secrets(path, settings)?;
    let mut subjects = connector.contracts.0.iter().filter_map(|contract| contract.subject.as_ref());
    let needs_unset_variable = subjects.any(|subject| subject.contains(MISSING_SECRET))
        || connector.registry.as_ref().is_some_and(|registry| registry.mentions(MISSING_SECRET));
    if needs_unset_variable { read_one(path, settings) } else { Ok(connector) }
}

fn require_contracts(connector: &Connector) -> Result<(), Fault> {
    if connector.contracts.0.is_empty() {
        let cause = format!("{} has no contract", connector.file);
        return Err(Fault::new(Code::File, cause, "Add a [[contract]] with its `topic` and `schema`."));
    }
    Ok(())
}

/// Prints one report for each contract. The command fails if any of them has a problem.
fn print_reports(
    connector: &Connector,
    mut reports: Vec<Report>,
    derived_reports: &[derived::Report],
    as_json: bool,
) -> Result<Exit, CommandError> {
    for fault in reports.iter_mut().flat_map(|report| &mut report.review.problems) {
        *fault = connector.complete_fix(fault.clone());
    }
    if as_json {
        let all = reports
            .iter()
            .map(|report| json!(report))
            .chain(derived_reports.iter().map(|report| json!(report)));
        print_json(&Vec::from_iter(all))?;
    } else {
        let contracts = connector.contracts.0.iter();
        let text: String =
            contracts.zip(&reports).map(|(contract, report)| format_report(contract, report)).collect();
        print(&(text + &String::from_iter(derived_reports.iter().map(derived::Report::describe))))?;
    }
    let has_passed =
        reports.iter().all(Report::passed) && derived_reports.iter().all(|report| report.problems.is_empty());
    Ok(if has_passed { Exit::Done } else { Exit::Failed })
}

fn format_report(contract: &Contract, report: &Report) -> String {
    let review = &report.review;
    let outcome =
        if report.passed() { "ok".into() } else { counted(review.problems.len() as u64, "problem") };
    let mut text = format!("{contract}: {outcome}\n");
    if let Some(subject) = &report.subject {
        let level = review.level.unwrap_or("level unknown");
        let registration = match (review.version, review.id) {
            (Some(version), Some(id)) => format!("version {version}, id {id}"),
            _ => "not registered".into(),
        };
        text += &format!("  subject {}, {level}: {registration}\n", quoted(subject));
    }
    if let Some(rows) = report.rows {
        text += &format!("  tried on {}\n", counted(rows, "recent row"));
    }
    if report.passed()
        && let Some(advice) = review.deployment
    {
        text += &format!("  {advice}\n");
        text += "  The connector must have this schema's file before a producer relies on the change.\n";
    }
    for fault in &review.problems {
        text += &format_fault("problem", fault);
    }
    for warning in &review.warnings {
        text += &format!("warning: {warning}\n");
    }
    text
}

fn list_readers(connector: &Connector, field: Option<&str>, as_json: bool) -> Result<Exit, CommandError> {
    let contracts = &connector.contracts.0;
    let wanted = readers::pointer(field.unwrap_or_default());
    let mut found = Vec::new();
    for contract in contracts.iter() {
        for reader in &contract.readers {
            if field.is_none() || reader.reads_within(&wanted) {
                found.push((contract, reader));
            }
        }
    }
    // A misspelled field has no readers either, which would wrongly suggest that the field is safe to remove.
    if found.is_empty() && !contracts.iter().any(|contract| readers::has_field(&contract.schema, &wanted)) {
        let cause = format!("no contract of {} has the field {}", connector.file, quoted(&wanted));
        return Err(Fault::new(Code::NotFound, cause, "Give its whole path, as in /sum/amount.").into());
    }
    if as_json {
        let entries: Vec<_> = found.iter().map(|(contract, reader)| reader_json(contract, reader)).collect();
        print_json(&entries)?;
        return Ok(Exit::Done);
    }
    for (contract, reader) in &found {
        let describe = |path: &String| {
            let note = if reader.optional.contains(path) { " (optional)" } else { "" };
            format!("{}{note}", if path.is_empty() { "/" } else { path })
        };
        let paths = Vec::from_iter(reader.reads.iter().map(describe));
        print(&format!("{contract}: {reader} reads {}\n", printable(paths.join(", ").as_bytes())))?;
    }
    print_stderr(&format!("{}\n", counted(found.len() as u64, "reader")));
    Ok(Exit::Done)
}

fn reader_json(contract: &Contract, reader: &Reader) -> Value {
    let mut entry = json!(reader);
    entry["topic"] = json!(contract.topic);
    entry["type"] = json!(contract.event_type);
    entry
}
