//! `outfall verify`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::text::with_commas;
use serde_json::json;

use super::verdict::Verdict;
use super::verification::{self, Report};
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, print, print_json};
use crate::config::WorkerSettings;

#[derive(Args)]
pub struct Verify {
    /// A connector file
    pub path: PathBuf,
    /// Verify only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL")]
    pub condition: Option<String>,
    /// List at most this many ids for each kind of problem. All are counted
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_ids: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub async fn verify(arguments: &Verify, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = read_and_resolve(&arguments.path, settings).await?;
    let report = verification::verify(&connector, arguments.condition.as_deref(), arguments.max_ids).await?;
    if arguments.json {
        print_json(&report)?;
    } else {
        print(&describe(&report))?;
    }
    Ok(if report.passed { Exit::Done } else { Exit::Failed })
}

fn describe(report: &Report) -> String {
    let result = if report.passed { "passed" } else { "did not pass" };
    let mut text = format!("{}: {result}\n", report.connector);
    for (verdict, &count) in report.counts.iter().rev() {
        if count == 0 && *verdict != Verdict::Verified {
            continue;
        }
        let name = json!(verdict).as_str().unwrap_or_default().replace('_', " ");
        text += &format!("{name}: {}\n", with_commas(count));
        let ids = report.ids.get(verdict).map(Vec::as_slice).unwrap_or_default();
        text.extend(ids.iter().map(|id| format!("  {id}\n")));
        let unlisted = count.saturating_sub(ids.len() as u64);
        if !verdict.passes() && unlisted > 0 {
            text += &format!("  and {} more; raise --max-ids to see them\n", with_commas(unlisted));
        }
    }
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    text
}
