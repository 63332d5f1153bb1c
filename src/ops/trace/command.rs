//! `outfall trace`: arguments and output.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use serde_json::json;

use super::report::Request;
use super::report::{PublishedRecord, Report, Wanted};
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit, format_fault, print, print_json};
use crate::config::WorkerSettings;
use crate::ops::tail::Start;
use crate::ops::tail::command::StartArguments;
use crate::sandboxes::remote::RouteServerClient;

const DEFAULT_LOOK_BACK: u64 = 1_000_000;
const ROUTE_MAP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(group(ArgGroup::new("wanted").required(true)))]
pub struct Trace {
    /// A connector file
    pub path: PathBuf,
    /// The event's id
    #[arg(long, group = "wanted")]
    id: Option<String>,
    /// Find the newest events of this key. For a table, give the key's values, separated by commas
    #[arg(long, value_name = "K", group = "wanted")]
    key: Option<String>,
    #[command(flatten)]
    start: StartArguments,
    /// The route map, which knows whether a sandbox owns the event
    #[arg(long, value_name = "URL")]
    pub routes_url: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn trace(arguments: Trace, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Trace { path, id, key, start, json, .. } = arguments;
    let connector = read_and_resolve(&path, settings).await?;
    let route_map_client =
        |url: &String| RouteServerClient::new(url, settings.api_token()?, ROUTE_MAP_TIMEOUT);
    let request = Request {
        wanted: id.map_or_else(|| Wanted::Key(key.unwrap_or_default()), Wanted::Id),
        start: start.or(Start::LookBack(DEFAULT_LOOK_BACK)),
        route_map: settings.routes_url.as_ref().map(route_map_client).transpose()?,
    };
    let report = super::trace(&connector, &request).await;
    if json {
        print_json(&report)?;
    } else {
        print(&describe(&report))?;
    }
    Ok(if report.place.is_some() { Exit::Done } else { Exit::Failed })
}

fn describe(report: &Report) -> String {
    let mut text = format!("{}\n", report.answer);
    for sighting in &report.sightings {
        let place = json!(sighting.place).as_str().unwrap_or_default().replace('-', " ");
        let names = [("id", &sighting.id), ("key", &sighting.key)];
        let names = String::from_iter(
            names.iter().filter_map(|(label, name)| Some(format!("  {label}={}", name.as_ref()?))),
        );
        text += &format!("\n{place}{names}\n  {}\n", sighting.text);
        text.extend(sighting.record.as_ref().map(describe_readers));
    }
    text += "\n";
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    if !report.has_read_whole_topics && report.problems.is_empty() {
        text += "note: To look further, give an earlier --since, or --from-beginning.\n";
    }
    text.extend(report.problems.iter().map(|fault| format_fault("problem", fault)));
    text
}

fn describe_readers(record: &PublishedRecord) -> String {
    let groups = record.groups.iter().map(|reader| {
        format!(
            "  The group {} has {}.\n",
            reader.group,
            if reader.has_passed { "passed it" } else { "not passed it yet" }
        )
    });
    let sandboxes = record
        .sandboxes
        .iter()
        .map(|owner| format!("  In the service {}, the sandbox {} owns it.\n", owner.service, owner.sandbox));
    groups.chain(sandboxes).collect()
}
