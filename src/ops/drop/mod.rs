//! `outfall drop`: retires a connector. The slot goes first, so an interrupted drop leaves a
//! connector that refuses to start, and never one that starts over unasked.

pub mod command;

use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, quoted};

use super::Proposal;
use super::repair_session::{Purpose, RepairSession};
use crate::backfill::work_table;
use crate::config::Connector;
use crate::dead_letters::store;
use crate::kafka::Failure;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::postgres::catalog::{publication, slot};
use crate::postgres::{Replication, Server, Session, schema};
use crate::{cleanup, pipeline};

struct Remains {
    slot: Option<slot::SlotState>,
    own_publications: Vec<String>,
    proposal: Proposal,
}

/// Empty if there is nothing to drop.
pub async fn propose(connector: &Connector) -> Result<Proposal, Fault> {
    Ok(find(connector, &Session::connect(&connector.postgres.conninfo).await?).await?.proposal)
}

pub async fn act(connector: &Arc<Connector>) -> Result<(), Fault> {
    retire(connector).await.map_err(|failure| connector.fault_for(failure))
}

async fn retire(connector: &Arc<Connector>) -> Result<(), Failure> {
    let settings = &connector.postgres;
    let remains = find(connector, &Session::connect(&settings.conninfo).await?).await?;
    let mut repair = RepairSession::open(connector, Purpose::Retire).await?;
    let session = &repair.session;
    slot::drop(session, settings).await?;
    pipeline::step("after-slot-drop");
    for name in &remains.own_publications {
        publication::drop(session, name).await?;
    }
    work_table::clear(session, &settings.slot, i64::MAX as u64).await?;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        store::admin::erase(session, &settings.slot).await?;
    }
    if schema::CLEANUP.are_usable(session).await? {
        cleanup::sql::erase(session, &settings.slot).await?;
    }
    let lsn = repair.stored().map(|stored| stored.lsn);
    let unread = remains.slot.map(|state| state.unconfirmed_bytes);
    repair.erase(false, "drop", serde_json::json!({ "lsn": lsn, "unread_wal_bytes": unread })).await
}

async fn find(connector: &Connector, session: &Session) -> Result<Remains, Fault> {
    let (settings, mut proposal) = (&connector.postgres, Proposal::default());
    let (slot, name) = (slot::read(session, settings).await?, quoted(&settings.slot));
    if let Some(pid) = slot.as_ref().and_then(|state| state.holder) {
        let cause = format!(
            "the slot {name} is in use by the Postgres process with PID {pid}, and a running connector would make it again"
        );
        return Err(Fault::new(
            Code::PostgresSetup,
            cause,
            "Take the file away from every worker first, standbys too.",
        ));
    }
    let mut checkpoint = pipeline::peek(connector, session, None, ReadMode::Settled).await.map_err(|mut fault| {
        fault.fix += &format!(" If the slot must go at once, run SELECT pg_drop_replication_slot('{}'); and this command later.", settings.slot);
        fault
    })?;
    let (server, (_, identity)) = (Server::read(session).await?, Replication::connect(session).await?);
    if checkpoint
        .take_if(|found| !found.source.is_same_database(&server.slot_identity(settings, &identity)))
        .is_some()
    {
        proposal.warnings.push("The checkpoint belongs to another database, and stays.".into());
    }
    if let Some(state) = &slot {
        proposal.steps.push(format!(
            "Drop the replication slot {name}, which holds {} of WAL.",
            format_bytes(state.retained_bytes)
        ));
        proposal.warnings.push(match checkpoint {
            Some(_) => format!(
                "Any events in the {} of WAL that the slot has not read will never be published.",
                format_bytes(state.unconfirmed_bytes)
            ),
            None => "This connector has no checkpoint for the slot, so it may be another program's.".into(),
        });
    }
    let mut own_publications = Vec::new();
    for name in std::collections::BTreeSet::from([&settings.publication, &settings.table_publication]) {
        let wish = publication::PublicationSpec { name, tables: Vec::new(), operations: Vec::new() };
        match publication::read(session, settings, &wish).await? {
            Some(state) if state.is_ours => {
                proposal.steps.push(format!("Drop the publication {}.", quoted(name)));
                own_publications.push(name.clone());
            }
            Some(_) => proposal
                .warnings
                .push(format!("The publication {} stays, since Outfall did not make it.", quoted(name))),
            None => {}
        }
    }
    if schema::DEAD_LETTERS.are_usable(session).await?
        && schema::DEAD_LETTERS.inspect_for(session, true).await?
        && let (waiting @ 1.., ..) =
            store::admin::count(session, &settings.slot, &store::admin::Choice::All).await?
    {
        proposal.steps.push(format!("Delete {} that never reached Kafka.", counted(waiting, "dead letter")));
    }
    if checkpoint.is_some() {
        proposal.steps.push(
            "Delete the checkpoint, and leave a record of this in its place. Outboxes and event topics stay."
                .into(),
        );
        proposal.warnings.push("A worker that still has this file would start it as a new connector.".into());
    }
    Ok(Remains { slot, own_publications, proposal })
}
