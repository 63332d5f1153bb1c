//! `outfall check`: arguments and output.

use futures_util::{StreamExt, stream};
use outfall_core::text::counted;

use super::report::Report;
use crate::cli::files::MAX_CONCURRENT_CONNECTORS;
use crate::cli::output::{CommandError, Exit, exit_for, format_fault, print, print_json};
use crate::cli::shared_arguments::ReportArguments;
use crate::config::{self, WorkerSettings};

pub async fn check(arguments: &ReportArguments, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let files = config::load(&arguments.paths, &settings.defaults().map_err(CommandError)?);
    let reports: Vec<_> =
        stream::iter(files).map(super::check).buffered(MAX_CONCURRENT_CONNECTORS).collect().await;
    if arguments.json {
        print_json(&reports)?;
    } else {
        print(&Vec::from_iter(reports.iter().map(describe)).join("\n"))?;
    }
    Ok(reports.iter().map(|report| exit_for(&report.problems)).max().unwrap_or(Exit::Done))
}

fn describe(report: &Report) -> String {
    let result = match report.problems.len() {
        0 => "ok".into(),
        count => counted(count as u64, "problem"),
    };
    let mut text = format!("{}: {result}\n", report.file);
    text.extend(report.problems.iter().map(|fault| format_fault("problem", fault)));
    text.extend(report.warnings.iter().map(|warning| format!("warning: {warning}\n")));
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    text
}
