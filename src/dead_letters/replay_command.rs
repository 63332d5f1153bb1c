//! `outfall replay`: arguments and output.

use clap::Args;
use outfall_core::text::counted;

use super::replay;
use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::Changing;
use crate::config::WorkerSettings;

pub async fn replay(arguments: Replay, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Replay { changing, key, condition, to_topic, routing_key } = arguments;
    let (connector, request) = (
        load_one(&changing.path, settings).await?,
        replay::Request { key, condition, topic: to_topic, routing_key },
    );
    let describe = |outcome: &replay::Outcome| {
        let (id, failed) = (&outcome.replay_id, outcome.failures.iter().map(|(_, rows)| rows).sum::<u64>());
        let rows = counted(outcome.rows.saturating_sub(failed), "row");
        let text = match outcome.is_carried_out {
            true => format!("Published {rows} with the replay-id {id}."),
            false => {
                format!("Queued {rows} with the replay-id {id}. They go out once the connector gets to them.")
            }
        };
        let failures = outcome
            .failures
            .iter()
            .map(|(cause, rows)| format!("\n{} could not be published: {cause}.", counted(*rows, "row")));
        (text + &failures.collect::<String>(), if failed > 0 { Exit::Failed } else { Exit::Done })
    };
    carry_out(
        &changing,
        &connector,
        replay::propose(&connector, &request).await?,
        replay::act(&connector, &request),
        describe,
    )
    .await
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("rows").required(true)))]
pub struct Replay {
    #[command(flatten)]
    pub changing: Changing,
    /// The rows with this key
    #[arg(long, value_name = "K", group = "rows")]
    pub key: Option<String>,
    /// The rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL", group = "rows")]
    pub condition: Option<String>,
    /// Publish to this topic instead of the rows' own
    #[arg(long, value_name = "T")]
    pub to_topic: Option<String>,
    /// Publish under this routing key instead of the rows' own
    #[arg(long, value_name = "K", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub routing_key: Option<String>,
}
