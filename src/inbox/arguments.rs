//! The arguments of `inbox`.

use std::time::Duration;

use clap::{Args, Subcommand};

use crate::sandboxes::command::arguments::Service;

#[derive(Subcommand)]
pub enum Inbox {
    /// List dead letters, events that are kept aside, and gaps
    List(Picked),
    /// Show parked events whole, with those that wait or were discarded
    Show(Picked),
    /// Have the consumer run dead letters and what is aside again, and then the events that they hold
    Retry(Picked),
    /// Give them up, so that the events that they hold can run
    Discard {
        #[command(flatten)]
        picked: Picked,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
    /// Stop waiting for the numbers of a gap
    Skip {
        #[command(flatten)]
        picked: Picked,
        /// This number of the entity, whether or not the consumer has come to it
        #[arg(long, value_name = "N", requires_all = ["topic", "key"], value_parser = clap::value_parser!(i64).range(0..1_000_000_000_000_000_000))]
        sequence: Option<i64>,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
    /// Forget old ids, of the baseline and its sandboxes
    Prune {
        #[command(flatten)]
        consumer: Consumer,
        /// Longer than the topics' retention, or a repeat could be handled again
        #[arg(long, value_name = "TIME", value_parser = |text: &str| crate::config::parse_duration(text).ok_or("write it like 14d"))]
        keep: Duration,
    },
    /// Delete all that a released sandbox has left
    Forget {
        #[command(flatten)]
        consumer: Consumer,
        /// The sandbox's id
        #[arg(long, value_name = "ID", value_parser = crate::sandboxes::command::arguments::trimmed)]
        sandbox: String,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Consumer {
    /// The consumer's database: a libpq URL or key=value string
    #[arg(long, value_name = "URL", env = "OUTFALL_DATABASE", hide_env_values = true)]
    pub database: String,
    #[command(flatten)]
    pub service: Service,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Picked {
    #[command(flatten)]
    pub consumer: Consumer,
    /// A sandbox's id [default: the baseline]
    #[arg(long, value_name = "ID", value_parser = crate::sandboxes::command::arguments::trimmed)]
    pub sandbox: Option<String>,
    /// Only of this topic
    #[arg(long, value_name = "T", value_parser = crate::sandboxes::command::arguments::trimmed)]
    pub topic: Option<String>,
    /// The events with this key
    #[arg(long, value_name = "K", group = "which")]
    pub key: Option<String>,
    /// The event with this id
    #[arg(long, group = "which")]
    pub id: Option<String>,
    /// All of them
    #[arg(long, group = "which")]
    pub all: bool,
}
