//! `outfall tail`: arguments and output.

use std::path::PathBuf;

use clap::Args;
use outfall_core::text::printable;

use super::{Request, Start, Update};
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, print};
use crate::config::{WorkerSettings, parse_duration};
use crate::kafka::Record;
use crate::ops::record_json;

pub async fn tail(arguments: Tail, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Tail { path, key, id, topic, routing_key, start, until_end, json } = arguments;
    let connector = read_and_resolve(&path, settings).await?;
    // This becomes `Ok(false)` when the reader of stdout has gone, as after `| head`.
    let mut written = Ok(true);
    let show = |update: Update<'_>| {
        match update {
            Update::Record(record, schema_id) if json => {
                written = print(&format!("{}\n", record_json::record(record, schema_id, usize::MAX)));
            }
            Update::Record(record, schema_id) => written = print(&describe_record(record, schema_id)),
            Update::Health(Some(fault)) => tracing::warn!("{fault}"),
            Update::Undecoded(fault) => tracing::warn!("showing values as bytes for now: {fault}"),
            Update::Health(None) | Update::CaughtUp(_) => {}
        }
        matches!(written, Ok(true))
    };
    let request =
        Request { key, id, topic, routing_key, start: start.or(Start::End), likely_key: None, until_end };
    super::tail(&connector, &request, show).await?;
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
    /// Show only records with this key. For a table, give the key's values, separated by commas
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// Show only records with this event id
    #[arg(long)]
    pub id: Option<String>,
    /// Read only this topic
    #[arg(long, value_name = "T")]
    pub topic: Option<String>,
    /// Show only records with this routing key
    #[arg(long, value_name = "K")]
    pub routing_key: Option<String>,
    #[command(flatten)]
    pub start: StartArguments,
    /// Exit at the current end of the topics instead of waiting for more
    #[arg(long, requires = "start")]
    pub until_end: bool,
    /// Print one JSON object per record
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[group(id = "start", multiple = false)]
pub struct StartArguments {
    /// Start at the oldest record
    #[arg(long)]
    from_beginning: bool,
    /// Start this long ago, as in 15m, or at a time such as 2027-01-02T09:30:00Z
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<i64>,
}

impl StartArguments {
    /// Returns `default` if neither flag is given.
    pub fn or(&self, default: Start) -> Start {
        if self.from_beginning { Start::Beginning } else { self.since.map_or(default, Start::Since) }
    }
}

/// Returns Unix milliseconds.
fn parse_since(text: &str) -> Result<i64, &'static str> {
    let ago = parse_duration(text).and_then(|duration| jiff::Timestamp::now().checked_sub(duration).ok());
    let time = ago.or_else(|| text.trim().parse().ok());
    time.map(jiff::Timestamp::as_millisecond).ok_or("write it like 15m, 2d or 2027-01-02T09:30:00Z")
}
