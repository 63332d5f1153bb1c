//! `outfall recover`: arguments and output.

use clap::Args;
use outfall_core::event::Position;
use outfall_core::text::counted;

use super::method::Method;
use super::proposal;
use super::repair::{self, Outcome};
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::ChangeArguments;
use crate::config::WorkerSettings;

#[derive(Args)]
#[command(group(clap::ArgGroup::new("way").required(true)))]
pub struct Recover {
    #[command(flatten)]
    pub changing: ChangeArguments,
    /// Publish the rows that the topics lack. The slot is replaced only if it cannot be used
    #[arg(long, group = "way")]
    pub from_table: bool,
    /// Continue without the events in the gap. They are never published
    #[arg(long, group = "way")]
    pub accept_gap: bool,
    /// Continue from the position of a slot that has no checkpoint
    #[arg(long, group = "way")]
    pub adopt_slot: bool,
    /// Keep the event at this position as a dead letter, and continue
    #[arg(long, group = "way", value_name = "POSITION")]
    pub dead_letter: Option<Position>,
    /// With --from-table: take only the outbox rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL", conflicts_with_all = ["accept_gap", "adopt_slot", "dead_letter"])]
    pub condition: Option<String>,
}

pub async fn recover(arguments: Recover, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let method = match arguments {
        Recover { accept_gap: true, .. } => Method::AcceptGap,
        Recover { adopt_slot: true, .. } => Method::AdoptSlot,
        Recover { dead_letter: Some(position), .. } => Method::DeadLetter(position),
        _ => Method::FromTable(arguments.condition.clone()),
    };
    let connector = read_and_resolve(&arguments.changing.path, settings).await?;
    let proposal = proposal::propose(&connector, &method).await?;
    carry_out(&arguments.changing, &connector, proposal, repair::act(&connector, &method), describe).await
}

fn describe(outcome: &Outcome) -> (String, Exit) {
    let mut text = format!("Done. The connector will continue from {}", outcome.lsn);
    if outcome.rows_to_publish > 0 {
        text += &format!(", and will first publish {}", counted(outcome.rows_to_publish, "row"));
    }
    text += ". Start it, or wait up to 30 s for a running worker to try again.";
    (text, Exit::Done)
}
