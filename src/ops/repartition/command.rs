//! `outfall repartition`: arguments and output.

use std::time::Duration;

use clap::Args;

use super as repartition;
use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::{Changing, duration};
use crate::config::WorkerSettings;

pub async fn repartition(arguments: Repartition, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Repartition { changing, topic, timeout, ignore_group } = arguments;
    let (connector, request) = (
        load_one(&changing.path, settings).await?,
        repartition::Request { topic, timeout, ignored_groups: ignore_group },
    );
    let describe = |outcome: &repartition::Outcome| {
        (format!("Done. Keys are now spread over {} partitions.", outcome.new_partitions), Exit::Done)
    };
    carry_out(
        &changing,
        &connector,
        repartition::propose(&connector, &request).await?,
        repartition::act(&connector, &request),
        describe,
    )
    .await
}

#[derive(Args)]
pub struct Repartition {
    #[command(flatten)]
    pub changing: Changing,
    /// The topic, which must already have its new partitions
    #[arg(long, value_name = "T")]
    pub topic: String,
    /// How long to wait for the consumer groups
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub timeout: Duration,
    /// Do not wait for this consumer group. May be given more than once
    #[arg(long, value_name = "GROUP")]
    pub ignore_group: Vec<String>,
}
