//! The arguments and the output of `outfall replay`. The doc comments of the arguments are the help text.

use clap::Args;
use outfall_core::text::counted;

use super::replay;
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::ChangeArguments;
use crate::config::WorkerSettings;

#[derive(Args)]
#[command(group(clap::ArgGroup::new("rows").required(true)))]
pub struct Replay {
    #[command(flatten)]
    pub changing: ChangeArguments,
    /// Replay the rows of this outbox only
    #[arg(long, value_name = "T")]
    pub table: Option<String>,
    /// Replay the rows with this key
    #[arg(long, value_name = "K", group = "rows")]
    pub key: Option<String>,
    /// Replay the rows that match this SQL condition
    #[arg(long = "where", value_name = "SQL", group = "rows")]
    pub condition: Option<String>,
    /// Publish to this topic, instead of each row's usual topic
    #[arg(long, value_name = "T")]
    pub to_topic: Option<String>,
    /// Give every record this routing key, instead of the one in its row
    #[arg(long, value_name = "K", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub routing_key: Option<String>,
}

pub async fn replay(arguments: Replay, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Replay { changing, table, key, condition, to_topic, routing_key } = arguments;
    let connector = read_and_resolve(&changing.path, settings).await?;
    let request = replay::Request { table, key, condition, topic: to_topic, routing_key };
    let proposal = replay::propose(&connector, &request).await?;
    carry_out(&changing, &connector, proposal, replay::act(&connector, &request), describe).await
}

/// Returns the text to print, and the exit status. The command fails if any row could not be published.
fn describe(outcome: &replay::Outcome) -> (String, Exit) {
    let id = &outcome.replay_id;
    let failed_rows: u64 = outcome.failures.iter().map(|(_, rows)| rows).sum();
    let rows = counted(outcome.rows.saturating_sub(failed_rows), "row");
    let mut text = if outcome.is_carried_out {
        format!("Published {rows} with the replay-id {id}.")
    } else {
        format!(
            "Queued {rows} with the replay-id {id}. The connector publishes them when it reaches the request."
        )
    };
    for (cause, rows) in &outcome.failures {
        text += &format!("\n{} could not be published: {cause}.", counted(*rows, "row"));
    }
    let exit = if failed_rows > 0 { Exit::Failed } else { Exit::Done };
    (text, exit)
}
