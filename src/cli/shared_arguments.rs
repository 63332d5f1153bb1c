//! Arguments that several commands share. The comments on their fields are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

/// Parses a flag's value as a length of time.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    crate::config::parse_duration(text).ok_or("write it like 90s or 10m")
}

/// Removes the spaces around a flag's value, and rejects a value that is then empty.
pub fn trimmed(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("it is empty"),
        trimmed => Ok(trimmed.to_owned()),
    }
}

/// Checks the reason for an audit record.
pub fn reason(text: &str) -> Result<String, &'static str> {
    if text.len() > 1000 { Err("it has more than 1,000 bytes") } else { trimmed(text) }
}

// The arguments of a command that only reports on connectors.
#[derive(Args)]
pub struct ReportArguments {
    /// Connector files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

// The arguments of a command that changes one connector, and asks for confirmation first.
#[derive(Args)]
pub struct ChangeArguments {
    /// A connector file
    pub path: PathBuf,
    /// Do not ask for confirmation
    #[arg(long)]
    pub yes: bool,
    /// Why you make this change, for the audit record
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub reason: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
