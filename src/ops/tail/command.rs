//! `outfall tail`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::fault::Fault;
use outfall_core::text::printable;

use super as tail;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit, print};
use crate::config::WorkerSettings;
use crate::kafka::Record;
use crate::ops::views;

pub async fn tail(arguments: Tail, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Tail { path, key, routing_key, from_beginning, until_end, json } = arguments;
    let (connector, mut written) = (load_one(&path, settings).await?, Ok(true));
    let show = |record: &Record, schema_id| {
        written = print(&if json {
            format!("{}\n", views::record(record, schema_id, usize::MAX))
        } else {
            describe_record(record, schema_id)
        });
        matches!(written, Ok(true))
    };
    let look_back = if from_beginning { i64::MAX } else { 0 };
    let heed = |fault: Option<Fault>| fault.into_iter().for_each(|fault| tracing::warn!("{fault}"));
    tail::tail(&connector, &tail::Request { key, routing_key, look_back, until_end }, show, heed).await?;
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
    let time = views::time_of(record).unwrap_or_default();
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
    /// Only records with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// Only records with this routing key
    #[arg(long, value_name = "K")]
    pub routing_key: Option<String>,
    /// Start at the oldest record
    #[arg(long)]
    pub from_beginning: bool,
    /// Exit at the present end instead of waiting for more
    #[arg(long, requires = "from_beginning")]
    pub until_end: bool,
    /// Print one JSON object per record
    #[arg(long)]
    pub json: bool,
}
