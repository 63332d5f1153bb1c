//! `outfall repartition`: arguments and output.

use std::time::Duration;

use clap::Args;

use super::{Outcome, Request};
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::{ChangeArguments, duration};
use crate::config::WorkerSettings;

pub async fn repartition(arguments: Repartition, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Repartition { changing, topic, timeout, ignore_group, leave_keys } = arguments;
    let connector = read_and_resolve(&changing.path, settings).await?;
    let request = Request { topic, timeout, ignored_groups: ignore_group, may_leave_keys: leave_keys };
    let (proposal, keys) = super::propose(&connector, &request).await?;
    let describe = |outcome: &Outcome| {
        let mut text = format!("Done. Keys are now spread over {} partitions.", outcome.new_partitions);
        if let Some(table) = &outcome.moving_table {
            text +=
                &format!(" `outfall status` shows {table} as stale until the connector has moved its keys.");
        }
        (text, Exit::Done)
    };
    carry_out(&changing, &connector, proposal, super::act(&connector, &request, keys), describe).await
}

#[derive(Args)]
pub struct Repartition {
    #[command(flatten)]
    pub changing: ChangeArguments,
    /// The topic, which must already have its new partitions
    #[arg(long, value_name = "T")]
    pub topic: String,
    /// How long to wait for the topic's consumer groups to catch up
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub timeout: Duration,
    /// Do not wait for this consumer group. May be given more than once
    #[arg(long, value_name = "GROUP")]
    pub ignore_group: Vec<String>,
    /// Go ahead even if keys of an ordinary table cannot be moved out of their old partitions
    #[arg(long)]
    pub leave_keys: bool,
}
