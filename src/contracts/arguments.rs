//! The arguments of `contracts`.

use std::path::PathBuf;

use clap::Subcommand;
use outfall_contract::Level;

#[derive(Subcommand)]
pub enum Contracts {
    /// Hold the schemas against the registry, their readers and recent rows, without changing anything
    Check {
        /// A connector file
        path: PathBuf,
        /// How many of each outbox's newest rows to try. With 0 it needs no database
        #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
        rows: u64,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Register the schemas and set their levels, if all pass the check. It needs no database
    Register {
        /// A connector file
        path: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Say what a change of schema breaks, and who must deploy first. It needs no server
    Diff {
        /// Schema files, the oldest first and the new one last
        #[arg(value_name = "OLD... NEW", required = true, num_args = 2..)]
        files: Vec<PathBuf>,
        /// NONE, BACKWARD, FORWARD or FULL, or one of the last three with _TRANSITIVE
        #[arg(long, default_value = "FULL", value_parser = |text: &str| Level::parse(text).ok_or(format!("write one of {}", Level::NAMES.join(", "))))]
        level: Level,
        /// Protobuf: the message to follow [default: the first of the oldest file]
        #[arg(long, value_name = "NAME")]
        message: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Say who reads what
    Readers {
        /// A connector file
        path: PathBuf,
        /// Only those who read this field, or something within or around it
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
