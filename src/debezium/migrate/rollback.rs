//! Hands the slot back to Debezium, at the end of a Postgres transaction.
//!
//! The checkpoint is marked as handed back first, which keeps every instance of Outfall away. Then the
//! slot and Debezium's offset are moved to it, and only then is Debezium resumed. Each step can be done twice.

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, Stage};
use outfall_core::delivery::{self, StartFacts};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde::Serialize;
use serde_json::json;

use super::Migration;
use crate::config::Connector;
use crate::dead_letters::store;
use crate::debezium::handover::Reach;
use crate::debezium::offsets::Offset;
use crate::kafka::{Delivery, Failure};
use crate::ops::Proposal;
use crate::ops::repair_session::{Purpose, RepairSession};
use crate::pipeline::{Catalog, step};
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Session, schema};

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub lsn: Lsn,
}

/// It has no steps if the rollback has been made.
pub async fn propose(migration: &Migration, connector: &Connector) -> Result<Proposal, Fault> {
    migration.require_same_slot(connector)?;
    let session = Session::connect(&connector.postgres.conninfo).await?;
    let (survey, (_, identity)) =
        (Catalog::validated(&session, connector).await?, Replication::connect(&session).await?);
    let slot = slot::read(&session, &connector.postgres).await?;
    let (facts, _) = survey.forecast(&session, connector, &identity, slot.as_ref()).await?;
    let (checkpoint, name) =
        (require_sound(connector, &session, &facts).await?, quoted(&migration.connect.name));
    match (migration.connect.is_stopped().await?, checkpoint.stage) {
        (true, _) => {}
        (false, Stage::HandedBack) => {
            return Ok(Proposal {
                steps: Vec::new(),
                warnings: vec!["Debezium has the slot already.".into()],
            });
        }
        (false, _) => {
            return Err(Fault::new(
                Code::Connect,
                format!("the connector {name} is not stopped"),
                format!("Stop it with PUT {}.", migration.connect.resource_path("stop")),
            ));
        }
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

/// Debezium could not carry on what only Outfall knows of.
async fn require_sound(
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
    } else if schema::DEAD_LETTERS.are_usable(session).await?
        && let (waiting @ 1.., ..) =
            store::admin::count(session, &connector.postgres.slot, &store::admin::Choice::All).await?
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
    step("after-handing-back");
    let theirs = migration.connect.offset(&migration.config).await?;
    if theirs.is_none_or(|offset| offset.floor() < checkpoint.lsn) {
        migration.connect.set_offset(&migration.config, &Offset::of(&checkpoint)).await?;
    }
    step("after-debezium-offset");
    migration.connect.set_stopped(false).await?;
    Ok(Outcome { lsn: checkpoint.lsn })
}

async fn hand_back(connector: &Arc<Connector>) -> Result<Checkpoint, Failure> {
    let mut repair = RepairSession::open(connector, Purpose::Edit).await?;
    let mut checkpoint = require_sound(connector, &repair.session, &repair.facts).await?;
    if checkpoint.stage != Stage::HandedBack {
        let settled = repair
            .settle(
                checkpoint,
                None,
                Reach::Commit { searches: connector.kafka.delivery == Delivery::AtLeastOnce },
            )
            .await?;
        if settled.bad_rows > 0 {
            return Err(Fault::new(
                Code::BadEvent,
                "Outfall's last transaction has a row that it cannot publish",
                "Run the connector until it is past that row.",
            )
            .into());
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
