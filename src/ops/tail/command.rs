//! `outfall tail`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::fault::Fault;
use outfall_core::text::printable;

use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, print};
use crate::config::WorkerSettings;
use crate::kafka::Record;
use crate::ops::record_json;

pub async fn tail(arguments: Tail, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Tail { path, key, routing_key, from_beginning, until_end, json } = arguments;
    let connector = read_and_resolve(&path, settings).await?;
    // This becomes `Ok(false)` when the reader of stdout has gone, as after `| head`.
    let mut written = Ok(true);
    let show = |record: &Record, schema_id| {
        let text = if json {
            format!("{}\n", record_json::record(record, schema_id, usize::MAX))
        } else {
            describe_record(record, schema_id)
        };
        written = print(&text);
        matches!(written, Ok(true))
    };
    let log_fault = |fault: Option<Fault>| {
        if let Some(fault) = fault {
            tracing::warn!("{fault}");
        }
    };
    let look_back = if from_beginning { i64::MAX } else { 0 };
    let request = super::Request { key, routing_key, look_back, until_end };
    super::tail(&connector, &request, show, log_fault).await?;
    written.map(|_| Exit::Done)
}

fn describe_record(record: &Record, schema_id: Option<u32>) -> String {
    let show = |bytes: &Option<Vec<u8>>| bytes.as_deref().map_or("(null)".into(), printable);
    let headers: String = record
        .headers
        .iter()
        .map(|(name, value)| format!("  {}: {}\n", printable(name), show(value)))
        .collect();
    let Record { topic, partition, offset, key, value, .. } = record;
    let time = record_json::timestamp(record).unwrap_or_default();
    let schema = schema_id.map_or(String::new(), |id| format!("  schema={id}"));
    format!(
        "{} [{partition}] @{offset}  {time}  key={}{schema}\n{headers}  {}\n",
        printable(topic.as_bytes()),
        show(key),
        show(value)
    )
}

#[derive(Args)]
pub struct Tail {
    /// A connector file
    pub path: PathBuf,
    /// Show only records with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// Show only records with this routing key
    #[arg(long, value_name = "K")]
    pub routing_key: Option<String>,
    /// Start at the oldest record
    #[arg(long)]
    pub from_beginning: bool,
    /// Exit at the current end of the topics instead of waiting for more
    #[arg(long, requires = "from_beginning")]
    pub until_end: bool,
    /// Print one JSON object per record
    #[arg(long)]
    pub json: bool,
}
