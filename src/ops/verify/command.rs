//! `outfall verify`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::text::{printable, with_commas};
use serde::Serialize;
use serde_json::json;

use super::report::{self, Report, Request};
use super::tables::{KeyVerdict, TableReport};
use super::verdict::Verdict;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, print, print_json};
use crate::config::WorkerSettings;

#[derive(Args)]
pub struct Verify {
    /// A connector file
    pub path: PathBuf,
    /// Verify only this outbox or table
    #[arg(long, value_name = "T")]
    pub table: Option<String>,
    /// Verify only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL")]
    pub condition: Option<String>,
    /// List at most this many ids or keys for each kind of problem. All are counted
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_ids: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub async fn verify(arguments: &Verify, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = read_and_resolve(&arguments.path, settings).await?;
    let request = Request {
        file: &arguments.path.to_string_lossy(),
        table: arguments.table.as_deref(),
        condition: arguments.condition.as_deref(),
        max_ids: arguments.max_ids,
    };
    let report = report::verify(&connector, &request).await?;
    if arguments.json {
        print_json(&report)?;
    } else {
        print(&describe(&report))?;
    }
    Ok(if report.passed { Exit::Done } else { Exit::Failed })
}

pub fn describe(report: &Report) -> String {
    let mut text = format!("{}: {}\n", report.connector, result(report.passed));
    for (verdict, &count) in report.counts.iter().rev() {
        if count > 0 || *verdict == Verdict::Verified {
            text += &describe_count(verdict, count, report.ids.get(verdict), !verdict.passes());
        }
    }
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    text.extend(report.tables.iter().map(describe_table));
    text
}

fn describe_table(report: &TableReport) -> String {
    let table = printable(report.table.as_bytes());
    if let Some(reason) = &report.not_verified {
        return format!("\n{table}: not verified, because {reason}.\n");
    }
    let mut text = format!("\n{table}: {}\n", result(report.passed));
    for (verdict, &count) in report.counts.iter().rev() {
        if count > 0 || *verdict == KeyVerdict::Verified {
            let has_keys = !verdict.passes() && *verdict != KeyVerdict::Unpublishable;
            text += &describe_count(verdict, count, report.keys.get(verdict), has_keys);
        }
    }
    if !report.stale_columns.is_empty() {
        let names = Vec::from_iter(report.stale_columns.iter().map(|name| printable(name.as_bytes())));
        text += &format!("note: The columns that differ include {}.\n", names.join(", "));
    }
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    text
}

fn result(has_passed: bool) -> &'static str {
    if has_passed { "passed" } else { "did not pass" }
}

/// `is_listed` says that a higher `--max-ids` would list every id of this verdict.
fn describe_count(verdict: impl Serialize, count: u64, ids: Option<&Vec<String>>, is_listed: bool) -> String {
    let name = json!(verdict).as_str().unwrap_or_default().replace('_', " ");
    let mut text = format!("{name}: {}\n", with_commas(count));
    let ids = ids.map(Vec::as_slice).unwrap_or_default();
    text.extend(ids.iter().map(|id| format!("  {id}\n")));
    let unlisted = count.saturating_sub(ids.len() as u64);
    if is_listed && unlisted > 0 {
        text += &format!("  and {} more; raise --max-ids to see them\n", with_commas(unlisted));
    }
    text
}
