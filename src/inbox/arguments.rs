//! The arguments of `outfall inbox`. The doc comments on clap's types are the help text.

use std::time::Duration;

use clap::{Args, Subcommand};

use crate::cli::shared_arguments::trimmed;

#[derive(Subcommand)]
pub enum InboxCommand {
    /// List the parked events: dead letters, events that were set aside, and events behind a gap
    List(Selection),
    /// Print parked events in full, including the waiting and the discarded ones
    Show(Selection),
    /// Make the consumer retry events that are dead or set aside, and then the events that wait behind them
    Retry(Selection),
    /// Give up on events that are dead or set aside, so that the events behind them can run
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
    /// Stop waiting for the missing sequence numbers of a gap
    Skip {
        #[command(flatten)]
        selection: Selection,
        /// Skip this number, even if the consumer has not reached it yet. Needs --topic and --key
        #[arg(long, value_name = "N", requires_all = ["topic", "key"])]
        #[arg(value_parser = clap::value_parser!(i64).range(0..1_000_000_000_000_000_000))]
        sequence: Option<i64>,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
    /// Delete old ids from the inbox of the baseline and of its sandboxes
    Prune {
        #[command(flatten)]
        consumer: ConsumerArguments,
        /// How long to keep ids. Keep them longer than the topics keep records, or an event can be processed twice
        #[arg(long, value_name = "TIME", value_parser = retention)]
        keep: Duration,
    },
    /// Delete the ids, sequence numbers and parked events of a released sandbox
    Forget {
        #[command(flatten)]
        consumer: ConsumerArguments,
        /// The sandbox's id, or its name for the latest sandbox with that name
        #[arg(long, value_name = "NAME", value_parser = trimmed)]
        sandbox: String,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct ConsumerArguments {
    /// The consumer's database, as a libpq URL or key=value string
    #[arg(long, value_name = "URL", env = "OUTFALL_DATABASE", hide_env_values = true)]
    pub database: String,
    /// The group.id in the consumer's config, under which the kits store its rows
    #[arg(long, value_name = "S", value_parser = trimmed)]
    pub service: String,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    pub consumer: ConsumerArguments,
    /// Select the events of the sandbox with this id, or of the latest one with this name [default: those of the baseline]
    #[arg(long, value_name = "NAME", value_parser = trimmed)]
    pub sandbox: Option<String>,
    /// Select only events on this topic
    #[arg(long, value_name = "T", value_parser = trimmed)]
    pub topic: Option<String>,
    /// Select the events with this Kafka key
    #[arg(long, value_name = "K", group = "which")]
    pub key: Option<String>,
    /// Select the event with this id
    #[arg(long, group = "which")]
    pub id: Option<String>,
    /// Select all events
    #[arg(long, group = "which")]
    pub all: bool,
}

fn retention(text: &str) -> Result<Duration, &'static str> {
    crate::config::parse_duration(text).ok_or("write it like 14d")
}
