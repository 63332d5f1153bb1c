//! `outfall recover`: arguments and output.

use clap::Args;
use outfall_core::event::Position;
use outfall_core::text::counted;

use super as recover;
use super::{Method, proposal};
use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::Changing;
use crate::config::WorkerSettings;

pub async fn recover(arguments: Recover, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let way = match arguments {
        Recover { accept_gap: true, .. } => Method::AcceptGap,
        Recover { adopt_slot: true, .. } => Method::AdoptSlot,
        Recover { dead_letter: Some(position), .. } => Method::DeadLetter(position),
        _ => Method::FromTable(arguments.condition.clone()),
    };
    let connector = load_one(&arguments.changing.path, settings).await?;
    let describe = |outcome: &recover::Outcome| {
        let rows = if outcome.rows_to_publish > 0 {
            format!(", after publishing {}", counted(outcome.rows_to_publish, "row"))
        } else {
            String::new()
        };
        (
            format!(
                "Done. The connector goes on from {}{rows}. Start it, or wait up to 30 s for a running worker to try again.",
                outcome.lsn
            ),
            Exit::Done,
        )
    };
    carry_out(
        &arguments.changing,
        &connector,
        proposal::propose(&connector, &way).await?,
        recover::act(&connector, &way),
        describe,
    )
    .await
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("way").required(true)))]
pub struct Recover {
    #[command(flatten)]
    pub changing: Changing,
    /// Make a new slot, and publish the rows that the topics lack
    #[arg(long, group = "way")]
    pub from_table: bool,
    /// Go on without the rows that are out of reach
    #[arg(long, group = "way")]
    pub accept_gap: bool,
    /// Go on from a slot that has no checkpoint
    #[arg(long, group = "way")]
    pub adopt_slot: bool,
    /// Keep the event at this position as a dead letter, and go on
    #[arg(long, group = "way", value_name = "POSITION")]
    pub dead_letter: Option<Position>,
    /// With --from-table: only the rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL", conflicts_with_all = ["accept_gap", "adopt_slot", "dead_letter"])]
    pub condition: Option<String>,
}
