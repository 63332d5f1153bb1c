//! Arguments that several commands share. The comments on their fields are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    crate::config::parse_duration(text).ok_or("write it like 90s or 10m")
}

#[derive(Args)]
pub struct Reporting {
    /// Connector files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Changing {
    /// A connector file
    pub path: PathBuf,
    /// Act without asking
    #[arg(long)]
    pub yes: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
