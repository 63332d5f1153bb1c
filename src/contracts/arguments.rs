//! The arguments of `outfall contracts`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use outfall_contract::Level;

#[derive(Subcommand)]
pub enum ContractsCommand {
    /// Check the schemas against the registry, their readers and recent rows, without changing anything
    Check {
        /// A connector file
        path: PathBuf,
        /// How many of each outbox's newest rows to test. With 0, no database is needed
        #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
        rows: u64,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Register the schemas and set their compatibility levels, if all pass the check. Only derived schemas need the database
    Register {
        /// A connector file
        path: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what a schema change breaks, and who must deploy first. No server is needed
    Diff {
        /// Schema files, the oldest first and the new one last
        #[arg(value_name = "OLD... NEW", required = true, num_args = 2..)]
        files: Vec<PathBuf>,
        /// NONE, BACKWARD, FORWARD or FULL, or one of the last three with _TRANSITIVE
        #[arg(long, default_value = "FULL", value_parser = parse_level)]
        level: Level,
        /// The Protobuf message to compare [default: the first message in the oldest file]
        #[arg(long, value_name = "NAME")]
        message: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check sample payloads against their contract, as the connector would. No server is needed
    Validate(Validate),
    /// Take the next step in renaming a field, or say what blocks that step
    Rename(Rename),
    /// List the services that read each contract, and the fields that they read
    Readers {
        /// A connector file
        path: PathBuf,
        /// List only the services that read this field, a field within it, or a field that contains it
        #[arg(long, value_name = "F")]
        field: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print an AsyncAPI 3 document of the topics, as JSON
    Asyncapi {
        /// A connector file
        path: PathBuf,
    },
}

#[derive(Args)]
pub struct Validate {
    /// A connector file
    pub path: PathBuf,
    /// Files that each hold one or more JSON payloads [default: standard input]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub selection: ContractSelection,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Rename {
    /// A connector file
    pub path: PathBuf,
    /// The field's path, such as importe or /lines/*/importe
    pub old: String,
    /// The field's new name
    pub new: String,
    #[command(flatten)]
    pub selection: ContractSelection,
    /// How many of each outbox's newest rows must be free of the old name. With 0, no database is needed
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    pub rows: u64,
    /// Write no file
    #[arg(long)]
    pub dry_run: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ContractSelection {
    /// The events' topic, if several contracts could be meant
    #[arg(long)]
    pub topic: Option<String>,
    /// The events' type, if several contracts could be meant
    #[arg(long = "type", value_name = "TYPE")]
    pub event_type: Option<String>,
}

fn parse_level(text: &str) -> Result<Level, String> {
    Level::parse(text).ok_or_else(|| format!("write one of {}", Level::NAMES.join(", ")))
}
