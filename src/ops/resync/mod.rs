//! `outfall resync`: publishes a table's present rows again, and deletes the keys that only its topic has.
//!
//! The command only stores a request and sends a signal. The connector's run does the work beside its stream, as
//! [`crate::backfill::snapshot`] explains. `command` has the arguments and the output, and `skip_blocked` checks that flag.

pub mod command;
mod skip_blocked;

use std::time::{Duration, Instant};

use outfall_core::capture::{RemovedPartitions, TableConfig};
use outfall_core::checkpoint::{Checkpoint, DeleteRefusal, TableSnapshot, resync_obstacle};
use outfall_core::description::TableDescription;
use outfall_core::event::{Identifier, Lsn, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, printable, quoted};
use serde::Serialize;

use super::Proposal;
use super::inspection::Inspection;
use crate::backfill::conditions;
use crate::backfill::snapshot::requests::{self, Action, Outcome};
use crate::config::{Connector, Source};
use crate::pipeline::Catalog;
use crate::pipeline::signal::Signal;
use crate::postgres::catalog::slot;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, schema};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A worker that starts a new run releases the slot for less than this.
const RESTART_PAUSE: Duration = Duration::from_secs(10);

pub struct Request {
    pub table: String,
    pub action: Action,
    /// Limits the resync to the rows that meet this SQL condition.
    pub condition: Option<String>,
}

/// A request that is stored. `outfall resync --json` prints these fields under their own names.
#[derive(Debug, Serialize)]
pub struct Submitted {
    pub request_id: u64,
    /// `None` if the resync has not ended yet.
    pub result: Option<Outcome>,
    /// A checkpoint above this LSN has taken the request.
    #[serde(skip)]
    lsn: Lsn,
}

/// Checks the request, and describes it. Also returns the table's OID.
pub async fn propose(connector: &Connector, request: &Request) -> Result<(Proposal, u32), Fault> {
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.catalog().await?;
    let found = find_table(connector, &catalog, &request.table);
    let (Some(_), Some(checkpoint)) = (inspection.slot().await?, inspection.checkpoint().await?) else {
        let cause = "the connector has no slot or no checkpoint, so it would never see the request";
        return Err(found.err().unwrap_or(Fault::new(Code::File, cause, "Start it first.")));
    };
    if request.action == Action::SkipBlocked {
        schema::RESYNCS.inspect_for(&inspection.session, true).await?;
        let present = found.ok().map(|(_, table)| table);
        return skip_blocked::propose(
            connector,
            (&inspection.session, &catalog),
            &checkpoint,
            &request.table,
            present,
        )
        .await;
    }
    let (section, table) = found?;
    let name = &table.name;
    if section.has_signals {
        return Err(Fault::new(
            Code::File,
            format!("{name} holds signals, and is not published"),
            "Name another table.",
        ));
    }
    if checkpoint.blocked_tables.contains_key(&table.oid) && request.action != Action::Dismiss {
        let fix = "Let it catch up first, as `outfall status` explains. To give up its waiting changes, add --skip-blocked.";
        return Err(Fault::new(Code::File, format!("{name} is blocked"), fix));
    }
    if checkpoint.snapshots.iter().any(|snapshot| snapshot.oid == table.oid && snapshot.resync.is_none()) {
        let cause = format!("the first snapshot of {name} is unfinished");
        return Err(Fault::new(
            Code::File,
            cause,
            "Let it finish first. `outfall status` shows its progress.",
        ));
    }
    schema::RESYNCS.inspect_for(&inspection.session, true).await?;
    if request.action == Action::Dismiss {
        let step = format!("End any resync of {name}, and stop showing the table as stale.");
        let warning = "The topic stays as it is, even where it differs from the table.".to_owned();
        return Ok((Proposal { steps: vec![step], warnings: vec![warning] }, table.oid));
    }
    let description = checkpoint.descriptions.get(&table.oid).map(|description| &**description);
    if let Some(why) = description.and_then(resync_obstacle) {
        let fix = "Give the table a key. If its topic may stay as it is, add --dismiss.";
        return Err(Fault::new(Code::File, format!("{name} cannot be resynced, because {why}"), fix));
    }
    if request.action == Action::DeleteKeptRows && section.removed_partitions != RemovedPartitions::Delete {
        let cause = format!("the section of {name} does not say that a removed partition's rows are deleted");
        let fix = "Set `removed_partitions = \"delete\"` there.";
        return Err(Fault::new(Code::File, cause, fix));
    }
    conditions::check(&inspection.session, &table.name, request.condition.as_deref(), "--where").await?;
    Ok((describe(request, (section, name), description, &checkpoint), table.oid))
}

fn describe(
    request: &Request,
    (section, name): (&TableConfig, &TableName),
    description: Option<&TableDescription>,
    checkpoint: &Checkpoint,
) -> Proposal {
    let mut proposal = Proposal::default();
    if request.condition.is_some() {
        proposal.steps.push(format!("Publish the rows of {name} that meet the condition again."));
        proposal.warnings.push("With --where, no deletes are sent, and a stale table stays stale.".into());
        return proposal;
    }
    proposal.steps.push(format!("Publish every row of {name} again."));
    let tables = checkpoint.descriptions.values().map(|other| &**other);
    let deletes =
        "Publish a delete for each key that this connector has published, and that the table lacks.";
    match description.and_then(|description| DeleteRefusal::find(section, description, tables)) {
        Some(DeleteRefusal::KeptRows) if request.action == Action::DeleteKeptRows => {
            proposal.steps.push(format!("{deletes} That includes the rows of removed partitions."));
        }
        Some(refusal) => proposal.warnings.push(format!("No deletes are sent, because {refusal}.")),
        None => proposal.steps.push(deletes.into()),
    }
    proposal
}

/// Finds the ordinary table that `wanted` names, with or without its schema.
fn find_table<'a>(
    connector: &'a Connector,
    catalog: &'a Catalog,
    wanted: &str,
) -> Result<(&'a TableConfig, &'a Table), Fault> {
    let mut tables = Vec::from_iter(catalog.ordinary_sources());
    let names = Vec::from_iter(tables.iter().map(|(_, table)| table.name.to_string()));
    let mut keep = |identifier: &Identifier, part: fn(&TableName) -> &String| {
        let parts = Vec::from_iter(tables.iter().map(|(_, table)| part(&table.name).clone()));
        let found = identifier.find(parts.iter().map(String::as_str)).map(|index| &parts[index]);
        tables.retain(|(_, table)| Some(part(&table.name)) == found);
    };
    match Identifier::parse_path(wanted).as_deref() {
        Some([name]) => keep(name, |table| &table.name),
        Some([schema, name]) => {
            keep(schema, |table| &table.schema);
            keep(name, |table| &table.name);
        }
        _ => tables.clear(),
    }
    if let [(source, table)] = tables[..]
        && let Source::Table(section) = connector.source(source)
    {
        return Ok((section, table));
    }
    let fix = match closest_match(wanted, names.iter().map(String::as_str)) {
        Some(name) => format!("Did you mean {}?", printable(name.as_bytes())),
        None => {
            "Name one table of a [[table]] section, with its schema. For an outbox, use `outfall replay`."
                .into()
        }
    };
    Err(Fault::new(
        Code::File,
        format!("{} is not one of the connector's ordinary tables", quoted(wanted)),
        fix,
    ))
}

/// Stores the request for the table with this OID. A connector that is not running takes it at its next start.
pub async fn submit(connector: &Connector, request: &Request, table_oid: u32) -> Result<Submitted, Fault> {
    let slot = &connector.postgres.slot;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    schema::RESYNCS.ensure(&session).await?;
    let audit =
        super::audit_record(connector, "resync", serde_json::json!({ "table": request.table })).to_string();
    let request_id =
        requests::submit(&session, slot, table_oid, request.action, request.condition.as_deref(), &audit)
            .await?;
    Ok(Submitted { request_id, result: None, lsn: Signal::Ping.send(&session, slot).await? })
}

/// Waits for the end of the resync, and fills in its result. The wait ends early if no worker holds the slot, or if
/// the table is blocked.
pub async fn wait(
    connector: &Connector,
    submitted: &mut Submitted,
    mut show_progress: impl FnMut(&TableSnapshot),
) -> Result<(), Fault> {
    let inspection = Inspection::open(connector).await?;
    let id = submitted.request_id;
    let mut last_held_at = None;
    loop {
        let state = slot::read(&inspection.session, &connector.postgres).await?;
        if state.is_some_and(|state| state.holder.is_some()) {
            last_held_at = Some(Instant::now());
        }
        if let Some(checkpoint) =
            inspection.checkpoint().await?.filter(|checkpoint| checkpoint.lsn > submitted.lsn)
        {
            let is_ours = |snapshot: &&TableSnapshot| {
                snapshot.resync.iter().any(|resync| resync.requests.contains(&id))
            };
            let Some(snapshot) = checkpoint.snapshots.iter().find(is_ours) else { break };
            if checkpoint.blocked_tables.contains_key(&snapshot.oid) {
                return Ok(());
            }
            show_progress(snapshot);
        }
        if last_held_at.is_none_or(|at| at.elapsed() >= RESTART_PAUSE) {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    let outcome = requests::take_outcome(&inspection.session, &connector.postgres.slot, id).await?;
    submitted.result = Some(outcome.unwrap_or_else(|| {
        let cause = "the connector has passed the request, and has not stored an outcome";
        let fix = "See its log. Its role needs SELECT and UPDATE on outfall.resyncs.";
        Outcome { fault: Some(Fault::new(Code::PostgresDenied, cause, fix)), ..Outcome::default() }
    }));
    Ok(())
}
