//! `outfall sources`: gives or withdraws consent to stop publishing a source. `command` has the arguments and
//! the output.
//!
//! The consent is stored in the checkpoint and changes nothing else. So workers that still have the old
//! connector file continue to publish the source, until a worker with the new file takes over.

pub mod command;

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::event::{Identifier, TableName};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde_json::json;

use super::inspection::{Inspection, Purpose};
use super::repair_session::RepairSession;
use super::{MAX_LISTED_NAMES, Proposal};
use crate::config::Connector;
use crate::config::defaults::DEFAULT_SCHEMA;

pub struct Request {
    /// The sources, each as `schema.table`, or `messages.<prefix>`.
    pub tables: Vec<String>,
    /// Whether the connector file may leave these sources out.
    pub may_leave: bool,
}

pub async fn propose(connector: &Connector, request: &Request) -> Result<Proposal, Fault> {
    let checkpoint = Inspection::open(connector).await?.checkpoint().await?.ok_or_else(never_ran)?;
    let mut proposal = Proposal::default();
    for given_name in &request.tables {
        let TrackedTable { name, oid, left, may_leave, .. } =
            &checkpoint.tables[find(&checkpoint, given_name)?];
        if *left {
            proposal.warnings.push(format!("The connector has already stopped publishing {name}."));
        } else if *may_leave == request.may_leave {
            let state = if *may_leave { "may already be" } else { "may not be" };
            proposal.warnings.push(format!("{name} {state} left out of the file."));
        } else if !request.may_leave {
            proposal.steps.push(format!("Require {name} in the connector file again."));
        } else if checkpoint.backfill.parts.iter().any(|part| part.table_oid == *oid) {
            let cause = format!("the backfill of {name} has not ended");
            return Err(Fault::new(
                Code::File,
                cause,
                "Run the connector with that source until the backfill ends.",
            ));
        } else {
            proposal.steps.push(format!("Allow a file without {name}."));
            proposal.warnings.push(format!(
                "Once a worker with such a file has the slot, no event of {name} is published, not even one that waits now. \
                 From then on, a worker whose file still has it stands by, and lets another worker publish."
            ));
        }
    }
    Ok(proposal)
}

pub async fn act(connector: &Arc<Connector>, request: &Request) -> Result<(), Fault> {
    let edit = async {
        let mut repair = RepairSession::open(connector, Purpose::ChooseSources).await?;
        let mut checkpoint = repair.stored().cloned().ok_or_else(never_ran)?;
        for given_name in &request.tables {
            let index = find(&checkpoint, given_name)?;
            checkpoint.tables[index].may_leave = request.may_leave;
        }
        let command = if request.may_leave { "sources remove" } else { "sources keep" };
        repair.save(checkpoint, command, json!({ "tables": request.tables })).await
    };
    edit.await.map_err(|failure| connector.fault_for(failure))
}

/// Returns the index in the checkpoint of the source that the user has named.
fn find(checkpoint: &Checkpoint, given_name: &str) -> Result<usize, Fault> {
    let names = Vec::from_iter(checkpoint.tables.iter().map(|table| &table.name));
    let exact = names.iter().position(|name| name.to_string() == given_name);
    exact.or_else(|| find_by_identifiers(&names, given_name)).ok_or_else(|| {
        let known = Vec::from_iter(names.iter().take(MAX_LISTED_NAMES).map(ToString::to_string)).join(", ");
        let cause = format!("the connector has no source {}", quoted(given_name));
        Fault::new(Code::NotFound, cause, format!("Name one of: {known}."))
    })
}

/// Reads `given_name` as a connector file would, so that quotes work and the schema is optional.
fn find_by_identifiers(names: &[&TableName], given_name: &str) -> Option<usize> {
    let (schema, table) = match Identifier::parse_path(given_name.trim()).as_deref()? {
        [table] => (Identifier::new(DEFAULT_SCHEMA), table.clone()),
        [schema, table] => (schema.clone(), table.clone()),
        _ => return None,
    };
    let schema = &names[schema.find(names.iter().map(|name| &*name.schema))?].schema;
    // A table of another schema becomes an empty name, so that the others keep their indexes.
    table.find(names.iter().map(|name| if name.schema == *schema { &*name.name } else { "" }))
}

fn never_ran() -> Fault {
    Fault::new(
        Code::NotFound,
        "the connector has no checkpoint, so it has no sources yet",
        "Edit its file, and start it.",
    )
}
