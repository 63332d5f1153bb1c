//! Hands the slot back to Debezium, at the end of a Postgres transaction.
//!
//! First the checkpoint is marked as handed back, which keeps every Outfall worker away from the slot. Then the
//! slot and Debezium's offset are moved to the checkpoint, and only then is Debezium resumed. Each step is safe
//! to repeat, so an interrupted rollback can be run again.

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, Stage};
use outfall_core::delivery::{self, StartFacts};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde::Serialize;
use serde_json::json;

use super::migration::Migration;
use crate::config::Connector;
use crate::dead_letters::store;
use crate::debezium::handover::Reach;
use crate::debezium::offsets::Offset;
use crate::kafka::{Delivery, Failure};
use crate::ops::Proposal;
use crate::ops::inspection::{Inspection, Purpose};
use crate::ops::repair_session::RepairSession;
use crate::pipeline::crash_point;
use crate::postgres::catalog::slot;
use crate::postgres::{Session, schema};

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub lsn: Lsn,
}

/// The proposal has no steps if the rollback has already been made.
pub async fn propose(migration: &Migration, connector: &Connector) -> Result<Proposal, Fault> {
    migration.require_same_slot(connector)?;
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.validated_catalog().await?;
    let facts = inspection.forecast(&catalog, Purpose::Edit).await?.facts;
    let checkpoint = checkpoint_to_hand_back(connector, &inspection.session, &facts).await?;
    let name = quoted(&migration.connect.name);
    if !migration.connect.is_stopped().await? {
        if checkpoint.stage == Stage::HandedBack {
            return Ok(Proposal::nothing_to_do("Debezium has the slot already."));
        }
        let fix = format!("Stop it with PUT {}.", migration.connect.resource_path("stop"));
        return Err(Fault::new(Code::Connect, format!("the connector {name} is not stopped"), fix));
    }
    let steps = [
        "Take the slot from Outfall, and publish what is left of its last transaction.".to_owned(),
        format!("Move the slot and the offset of the Debezium connector {name} there, and resume it."),
    ];
    Ok(Proposal {
        steps: steps.into(),
        warnings: vec![
            "A worker that still has the file shows it as failed, and leaves the slot alone.".into(),
        ],
    })
}

/// Returns the checkpoint, unless the connector has something that Debezium could not finish: a gap, a backfill
/// or dead letters.
async fn checkpoint_to_hand_back(
    connector: &Connector,
    session: &Session,
    facts: &StartFacts,
) -> Result<Checkpoint, Fault> {
    let refuse = |cause: &str, fix: &str| Fault::new(Code::Connect, cause, fix);
    let checkpoint = facts.checkpoint.clone().ok_or_else(|| {
        refuse(
            "Outfall has no checkpoint for this connector, so it has nothing to hand back",
            "Resume the connector in Kafka Connect.",
        )
    })?;
    if checkpoint.stage == Stage::HandedBack {
        return Ok(checkpoint);
    }
    delivery::resume(facts)?;
    if checkpoint.old_rows_left() > 0 {
        return Err(refuse("the connector is in the middle of a backfill", "Let it finish first."));
    }
    if let Some((_, table)) = crate::pipeline::blocked_tables::names(&checkpoint).next() {
        let cause = format!("{table} is blocked, and Debezium would never publish its waiting changes");
        return Err(refuse(&cause, "Let it catch up first. `outfall status` says how."));
    }
    if schema::DEAD_LETTERS.are_usable(session).await?
        && let (waiting @ 1.., ..) =
            store::admin::count_waiting(session, &connector.postgres.slot, &store::admin::Choice::All).await?
    {
        return Err(refuse(
            &format!("Debezium would never publish the {} that wait", counted(waiting, "dead letter")),
            "Retry or discard them first.",
        ));
    }
    Ok(checkpoint)
}

pub async fn act(migration: &Migration, connector: &Arc<Connector>) -> Result<Outcome, Fault> {
    let checkpoint = hand_back(connector).await.map_err(|failure| connector.fault_for(failure))?;
    crash_point("after-handing-back");
    let debezium_offset = migration.connect.offset(&migration.draft.config).await?;
    if debezium_offset.is_none_or(|offset| offset.floor() < checkpoint.lsn) {
        migration.connect.set_offset(&migration.draft.config, &Offset::of(&checkpoint)).await?;
    }
    crash_point("after-debezium-offset");
    migration.connect.set_stopped(false).await?;
    Ok(Outcome { lsn: checkpoint.lsn })
}

/// Finishes the open transaction, marks the checkpoint as handed back, and moves the slot to it.
async fn hand_back(connector: &Arc<Connector>) -> Result<Checkpoint, Failure> {
    let mut repair = RepairSession::open(connector, Purpose::Edit).await?;
    let mut checkpoint = checkpoint_to_hand_back(connector, &repair.session, &repair.facts).await?;
    if checkpoint.stage != Stage::HandedBack {
        // Without Kafka transactions, events beyond the checkpoint may have been published.
        let searches = connector.kafka.delivery == Delivery::AtLeastOnce;
        let settled = repair.align_with_topics(checkpoint, None, Reach::Commit { searches }).await?;
        if settled.bad_rows > 0 {
            let cause = "Outfall's last transaction has a row that it cannot publish";
            return Err(
                Fault::new(Code::BadEvent, cause, "Run the connector until it is past that row.").into()
            );
        }
        checkpoint = Checkpoint {
            stage: Stage::HandedBack,
            revision: settled.checkpoint.revision + 1,
            ..settled.checkpoint
        };
        let details = json!({ "lsn": checkpoint.lsn, "published": settled.sent });
        repair.save(checkpoint.clone(), "migrate rollback", details).await?;
    }
    slot::advance(&repair.session, &connector.postgres, checkpoint.lsn).await?;
    Ok(checkpoint)
}
