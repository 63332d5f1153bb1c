//! `outfall drop`: retires a connector. `command` has the arguments and the output.
//!
//! The slot is dropped first and the checkpoint last. So an interrupted drop leaves a connector that refuses to
//! start, and never one that starts again from the beginning.

pub mod command;

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, quoted};

use super::Proposal;
use super::inspection::{Inspection, Purpose};
use super::repair_session::{History, RepairSession};
use crate::backfill::work_table;
use crate::config::Connector;
use crate::dead_letters::store;
use crate::kafka::Failure;
use crate::postgres::catalog::publication::{self, PublicationSpec};
use crate::postgres::catalog::slot;
use crate::postgres::{Server, Session, Settings, schema};
use crate::{cleanup, pipeline};

/// What a connector has left in Postgres and Kafka.
#[derive(Default)]
struct Leftovers {
    /// How much WAL the slot has not confirmed. `None` if there is no slot.
    unread_wal_bytes: Option<u64>,
    /// The publications that Outfall created.
    own_publications: Vec<String>,
    proposal: Proposal,
}

/// The proposal has no steps if there is nothing to drop.
pub async fn propose(connector: &Connector) -> Result<Proposal, Fault> {
    Ok(Leftovers::find(connector).await?.proposal)
}

pub async fn act(connector: &Arc<Connector>) -> Result<(), Fault> {
    retire(connector).await.map_err(|failure| connector.fault_for(failure))
}

async fn retire(connector: &Arc<Connector>) -> Result<(), Failure> {
    let settings = &connector.postgres;
    let leftovers = Leftovers::find(connector).await?;
    let mut repair = RepairSession::open(connector, Purpose::Retire).await?;
    let session = &repair.session;
    slot::drop(session, settings).await?;
    pipeline::crash_point("after-slot-drop");
    for name in &leftovers.own_publications {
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
    let details = serde_json::json!({ "lsn": lsn, "unread_wal_bytes": leftovers.unread_wal_bytes });
    repair.erase(History::Forget, "drop", details).await
}

impl Leftovers {
    /// Fails if the slot is in use.
    async fn find(connector: &Connector) -> Result<Leftovers, Fault> {
        let settings = &connector.postgres;
        let inspection = Inspection::open(connector).await?;
        let session = &inspection.session;
        let slot = inspection.slot().await?;
        let slot_name = quoted(&settings.slot);
        if let Some(pid) = slot.and_then(|state| state.holder) {
            let cause = format!(
                "the slot {slot_name} is in use by the Postgres process with PID {pid}, and a running connector would create it again"
            );
            let fix = "First remove the connector file from every worker, including standby workers.";
            return Err(Fault::new(Code::PostgresSetup, cause, fix));
        }
        let checkpoint = inspection.checkpoint().await.map_err(|fault| with_manual_drop(fault, settings))?;
        let source = Server::read(session).await?.slot_identity(settings, inspection.identity().await?);
        let has_own_checkpoint =
            checkpoint.as_ref().is_some_and(|found| found.source.is_same_database(&source));

        let mut leftovers = Leftovers::default();
        let Proposal { steps, warnings } = &mut leftovers.proposal;
        if checkpoint.is_some() && !has_own_checkpoint {
            warnings.push("The checkpoint belongs to another database, and stays.".into());
        }
        if let Some(state) = slot {
            leftovers.unread_wal_bytes = Some(state.unconfirmed_bytes);
            let retained = format_bytes(state.retained_bytes);
            steps.push(format!("Drop the replication slot {slot_name}, which holds {retained} of WAL."));
            warnings.push(if has_own_checkpoint {
                let unread = format_bytes(state.unconfirmed_bytes);
                format!(
                    "Any events in the {unread} of WAL that the slot has not read will never be published."
                )
            } else {
                "This connector has no checkpoint for the slot, so it may be another program's.".into()
            });
        }
        for name in BTreeSet::from([&settings.publication, &settings.table_publication]) {
            let spec = PublicationSpec { name, tables: Vec::new(), operations: Vec::new() };
            let Some(state) = publication::read(session, settings, &spec).await? else { continue };
            if state.is_ours {
                steps.push(format!("Drop the publication {}.", quoted(name)));
                leftovers.own_publications.push(name.clone());
            } else {
                warnings.push(format!(
                    "The publication {} stays, since Outfall did not create it.",
                    quoted(name)
                ));
            }
        }
        let dead_letters = count_dead_letters(session, &settings.slot).await?;
        if dead_letters > 0 {
            steps.push(format!("Delete {} that never reached Kafka.", counted(dead_letters, "dead letter")));
        }
        if has_own_checkpoint {
            let step = "Delete the checkpoint, and leave a record of this in its place. Outboxes and event topics stay.";
            steps.push(step.into());
            warnings.push("A worker that still has this file would start it as a new connector.".into());
        }
        Ok(leftovers)
    }
}

/// Adds a way to release the slot's WAL while the checkpoint cannot be read. After a name clash the slot may be
/// another connector's, so that fault stays as it is.
fn with_manual_drop(mut fault: Fault, settings: &Settings) -> Fault {
    if fault.code != Code::NameClash {
        fault.fix += &format!(
            " If the slot must go at once, run SELECT pg_drop_replication_slot('{}'); and this command later.",
            settings.slot
        );
    }
    fault
}

async fn count_dead_letters(session: &Session, slot: &str) -> Result<u64, Fault> {
    if !schema::DEAD_LETTERS.are_usable(session).await?
        || !schema::DEAD_LETTERS.inspect_for(session, true).await?
    {
        return Ok(0);
    }
    let (waiting, ..) = store::admin::count_waiting(session, slot, &store::admin::Choice::All).await?;
    Ok(waiting)
}
