//! `outfall check`: arguments and output.

use futures_util::{StreamExt, stream};
use outfall_core::text::counted;

use super as check;
use crate::cli::files::PARALLEL;
use crate::cli::output::{CommandError, Exit, exit_for, print, print_json, problem};
use crate::cli::shared_arguments::Reporting;
use crate::config::{self, WorkerSettings};

pub async fn check(arguments: &Reporting, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let reports: Vec<_> =
        stream::iter(config::load(&arguments.paths, &settings.defaults().map_err(CommandError)?))
            .map(check::check)
            .buffered(PARALLEL)
            .collect()
            .await;
    let describe = |report: &check::Report| {
        let verdict = if report.problems.is_empty() {
            "ok".into()
        } else {
            counted(report.problems.len() as u64, "problem")
        };
        let problems = report.problems.iter().map(|fault| problem("problem", fault));
        let warnings = report.warnings.iter().map(|warning| format!("warning: {warning}\n"));
        let notes = report.notes.iter().map(|note| format!("note: {note}\n"));
        format!("{}: {verdict}\n{}", report.file, problems.chain(warnings).chain(notes).collect::<String>())
    };
    if arguments.json {
        print_json(&reports)
    } else {
        print(&reports.iter().map(describe).collect::<Vec<_>>().join("\n"))
    }?;
    Ok(reports.iter().map(|report| exit_for(&report.problems)).max().unwrap_or(Exit::Done))
}
