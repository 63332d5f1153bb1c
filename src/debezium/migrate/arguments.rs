//! The arguments of `outfall migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Migrate {
    /// Print the equivalent connector file, and every difference
    Plan(Live),
    /// Compare the records that Outfall would publish with Debezium's, and publish nothing
    Shadow {
        #[command(flatten)]
        live: Live,
        /// Stop after this long
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = crate::cli::shared_arguments::duration)]
        duration: Duration,
        /// Stop after this many events
        #[arg(long, value_name = "N")]
        events: Option<u64>,
        /// After stopping, how long to wait for Debezium to publish the last events
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = crate::cli::shared_arguments::duration)]
        patience: Duration,
    },
    /// Stop Debezium, take over its slot at the exact event, and write the connector file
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

// The arguments that every subcommand has.
#[derive(Args)]
pub struct Live {
    /// Kafka Connect's REST API, with user:password@ if it needs them
    #[arg(long, value_name = "URL", env = "OUTFALL_CONNECT", hide_env_values = true)]
    pub connect: String,
    /// The name of the Debezium connector
    #[arg(long, value_name = "NAME")]
    pub connector: String,
    /// Outfall's connector file, which is never overwritten [default: NAME.toml, or none for plan]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
