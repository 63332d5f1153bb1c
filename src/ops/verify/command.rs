//! `outfall verify`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::text::with_commas;
use serde_json::json;

use super as verify;
use super::tally;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit, print, print_json};
use crate::config::WorkerSettings;

pub async fn verify(arguments: &Verify, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = load_one(&arguments.path, settings).await?;
    let report = verify::verify(&connector, arguments.condition.as_deref(), arguments.max_ids).await?;
    let mut text =
        format!("{}: {}\n", report.connector, if report.passed { "passed" } else { "did not pass" });
    for (verdict, count) in report
        .counts
        .iter()
        .rev()
        .filter(|(verdict, count)| **count > 0 || **verdict == tally::Verdict::Verified)
    {
        let (name, ids) = (
            json!(verdict).as_str().unwrap_or_default().replace('_', " "),
            report.ids.get(verdict).map_or(&[][..], Vec::as_slice),
        );
        text += &format!(
            "{name}: {}\n{}",
            with_commas(*count),
            ids.iter().map(|id| format!("  {id}\n")).collect::<String>()
        );
        if !verdict.passes() && *count > ids.len() as u64 {
            text += &format!(
                "  and {} more; raise --max-ids to see them\n",
                with_commas(count - ids.len() as u64)
            );
        }
    }
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    if arguments.json { print_json(&report) } else { print(&text) }?;
    Ok(if report.passed { Exit::Done } else { Exit::Failed })
}

#[derive(Args)]
pub struct Verify {
    /// A connector file
    pub path: PathBuf,
    /// Only the rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL")]
    pub condition: Option<String>,
    /// The most ids to list of each kind. All are counted
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_ids: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
