//! The arguments of `outfall migrate`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Migrate {
    /// Print the equivalent connector file, and every difference
    Plan(Plan),
    /// Compare the records that Outfall would publish with Debezium's, and publish nothing
    Shadow {
        #[command(flatten)]
        live: Live,
        #[command(flatten)]
        waivers: Waivers,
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
        #[command(flatten)]
        waivers: Waivers,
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
pub struct Plan {
    /// A Debezium config in JSON, YAML or Java Properties. Without it, the config comes from Kafka Connect
    pub file: Option<PathBuf>,
    /// Kafka Connect's REST API, with user:password@ if it needs them
    #[arg(
        long,
        value_name = "URL",
        env = "OUTFALL_CONNECT",
        hide_env_values = true,
        required_unless_present = "file"
    )]
    pub connect: Option<String>,
    /// The name of the Debezium connector
    #[arg(long, value_name = "NAME", required_unless_present = "file")]
    pub connector: Option<String>,
    /// Also save the connector file here, with its secrets. The file is never overwritten
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub waivers: Waivers,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Waivers {
    /// Accept that Outfall runs without this refused option. Repeat it for each
    #[arg(long = "waive", value_name = "OPTION", value_delimiter = ',')]
    pub options: Vec<String>,
}

// The arguments of the subcommands that need a live connector.
#[derive(Args)]
pub struct Live {
    /// Kafka Connect's REST API, with user:password@ if it needs them
    #[arg(long, value_name = "URL", env = "OUTFALL_CONNECT", hide_env_values = true)]
    pub connect: String,
    /// The name of the Debezium connector
    #[arg(long, value_name = "NAME")]
    pub connector: String,
    /// Outfall's connector file, which is never overwritten [default: NAME.toml]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
