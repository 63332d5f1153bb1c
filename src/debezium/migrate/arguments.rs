//! The arguments of `outfall migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Migrate {
    /// Print the equivalent connector file, and every difference
    Plan(Live),
    /// Make Outfall's records beside Debezium, publish none, and compare the two
    Shadow {
        #[command(flatten)]
        live: Live,
        /// Stop after this long
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = crate::cli::shared_arguments::duration)]
        duration: Duration,
        /// Stop after this many events
        #[arg(long, value_name = "N")]
        events: Option<u64>,
        /// How long Debezium may take for the last of them
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = crate::cli::shared_arguments::duration)]
        patience: Duration,
    },
    /// Stop Debezium, take its slot over at the exact event, and write the file to run
    Cutover {
        #[command(flatten)]
        live: Live,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
    /// Hand the slot back to Debezium, and resume it
    Rollback {
        #[command(flatten)]
        live: Live,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Live {
    /// Kafka Connect's REST API, with user:password@ if it needs them
    #[arg(long, value_name = "URL", env = "OUTFALL_CONNECT", hide_env_values = true)]
    pub connect: String,
    /// The Debezium connector
    #[arg(long, value_name = "NAME")]
    pub connector: String,
    /// Outfall's connector file. One that exists is used, and never overwritten [default but for plan: NAME.toml]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
