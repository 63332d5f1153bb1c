//! `outfall sources`: gives or takes back the consent to stop publishing a source.
//!
//! The consent is stored in the checkpoint and changes nothing else. So workers that still have the old
//! file go on publishing the source, until one with the new file takes over.

pub mod command;

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::event::Identifier;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde_json::json;

use super::Proposal;
use super::repair_session::{Purpose, RepairSession};
use crate::config::Connector;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::pipeline;
use crate::postgres::Session;

pub struct Request {
    /// As `schema.table`, or `messages.<prefix>`.
    pub tables: Vec<String>,
    pub may_leave: bool,
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<Proposal, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let checkpoint =
        pipeline::peek(connector, &session, None, ReadMode::Settled).await?.ok_or_else(never_ran)?;
    let mut proposal = Proposal::default();
    for typed in &request.tables {
        let TrackedTable { name, oid, left, may_leave, .. } = &checkpoint.tables[find(&checkpoint, typed)?];
        if *left {
            proposal.warnings.push(format!("The connector has already stopped publishing {name}."));
        } else if *may_leave == request.may_leave {
            let state = if *may_leave { "may already be" } else { "may not be" };
            proposal.warnings.push(format!("{name} {state} left out of the file."));
        } else if !request.may_leave {
            proposal.steps.push(format!("Refuse a file that lacks {name}."));
        } else if checkpoint.backfill.parts.iter().any(|part| part.table_oid == *oid) {
            let cause = format!("the backfill of {name} has not ended");
            return Err(Fault::new(Code::File, cause, "Run the connector with that source until it has."));
        } else {
            proposal.steps.push(format!("Allow a file without {name}."));
            proposal.warnings.push(format!(
                "Once a worker with such a file has the slot, no event of {name} is published, not even one that waits now. \
                 From then on, a worker whose file still has it leaves the slot to the others."
            ));
        }
    }
    Ok(proposal)
}

pub async fn act(connector: &Arc<Connector>, request: &Request) -> Result<(), Fault> {
    let edit = async {
        let mut repair = RepairSession::open(connector, Purpose::ChooseSources).await?;
        let mut checkpoint = repair.stored().cloned().ok_or_else(never_ran)?;
        for typed in &request.tables {
            let at = find(&checkpoint, typed)?;
            checkpoint.tables[at].may_leave = request.may_leave;
        }
        let command = if request.may_leave { "sources remove" } else { "sources keep" };
        repair.save(checkpoint, command, json!({ "tables": request.tables })).await
    };
    edit.await.map_err(|failure| connector.fault_for(failure))
}

/// Takes a name as a connector file would.
fn find(checkpoint: &Checkpoint, typed: &str) -> Result<usize, Fault> {
    let names = Vec::from_iter(checkpoint.tables.iter().map(|table| &table.name));
    let parts = match Identifier::parse_path(typed.trim()).as_deref() {
        Some([table]) => Some((Identifier::new("public"), table.clone())),
        Some([schema, table]) => Some((schema.clone(), table.clone())),
        _ => None,
    };
    let by_parts = || {
        let (schema, table) = parts?;
        let schema = &names[schema.find(names.iter().map(|name| &*name.schema))?].schema;
        table.find(names.iter().map(|name| if name.schema == *schema { &*name.name } else { "" }))
    };
    names.iter().position(|name| name.to_string() == typed).or_else(by_parts).ok_or_else(|| {
        let known = Vec::from_iter(names.iter().take(30).map(ToString::to_string)).join(", ");
        Fault::new(
            Code::NotFound,
            format!("the connector has no source {}", quoted(typed)),
            format!("Name one of: {known}."),
        )
    })
}

fn never_ran() -> Fault {
    Fault::new(
        Code::NotFound,
        "the connector has no checkpoint, so it has no sources yet",
        "Edit its file, and start it.",
    )
}
