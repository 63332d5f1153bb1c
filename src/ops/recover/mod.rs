//! `outfall recover`: the ways out of a stop.
//!
//! Each follows the start protocol, with the repair lock in place of the slot: fence, load, edit,
//! save. Where the slot is replaced, the new checkpoint is saved first and marked as recovering. A
//! start accepts it only beside the very slot that was made for it, so an interrupted recovery is
//! either whole or asks to be run again.

mod missing;
mod proposal;

use std::sync::Arc;

use serde::Serialize;

pub use proposal::propose;

use super::audit_record;
use crate::delivery::{self, Facts, Plan};
use crate::event::text::quoted;
use crate::event::{Backfill, Checkpoint, Code, Fault, Lsn, Stage};
use crate::kafka::Failure;
use crate::postgres::backfill::View;
use crate::postgres::{Replication, Session, publication, schema, slot};
use crate::run::{Connector, Store, Survey, step};

#[derive(Clone, Debug)]
pub enum Way {
    /// With an SQL condition that narrows the rows.
    FromTable(Option<String>),
    AcceptGap,
    AdoptSlot,
}

impl Way {
    fn command(&self) -> &'static str {
        match self {
            Way::FromTable(_) => "recover --from-table",
            Way::AcceptGap => "recover --accept-gap",
            Way::AdoptSlot => "recover --adopt-slot",
        }
    }
}

/// What a way comes down to. The old slot is kept wherever it still holds rows that a new one would not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    NewSlot,
    MoveToSlot(Lsn),
    /// Take the publication's tables as they are now.
    Retrack,
    SkipBackfill,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub generation: u16,
    pub lsn: Lsn,
    /// The connector publishes these before its stream.
    pub rows_to_publish: u64,
}

fn choose(
    way: &Way,
    facts: &Facts,
    verdict: &Result<Plan, Fault>,
    is_running: bool,
) -> Result<Remedy, Fault> {
    let refuse = |cause: &str, fix: &str| {
        Err(Fault::new(Code::PostgresSetup, format!("`{}` does not apply: {cause}", way.command()), fix))
    };
    let code = verdict.as_ref().err().map(|fault| fault.code);
    let usable_slot =
        facts.slot.as_ref().filter(|slot| slot.invalidated.is_none() && facts.publication.is_some());
    let same_publication =
        facts.checkpoint.as_ref().map(|checkpoint| &checkpoint.publication) == facts.publication.as_ref();
    match (way, usable_slot, code) {
        (Way::FromTable(_), ..) => Ok(Remedy::NewSlot),
        (Way::AdoptSlot, Some(slot), Some(Code::NoCheckpoint | Code::OtherDatabase)) => {
            Ok(Remedy::MoveToSlot(slot.confirmed_lsn))
        }
        (Way::AdoptSlot, Some(_), _) => refuse(
            "the connector has a checkpoint for its slot",
            "`outfall status` says what is wrong, if anything is.",
        ),
        (Way::AdoptSlot, None, _) => {
            refuse("it needs a valid slot and its publication", "Use --from-table or --accept-gap.")
        }
        (Way::AcceptGap, Some(slot), Some(Code::NoCheckpoint)) => Ok(Remedy::MoveToSlot(slot.confirmed_lsn)),
        (Way::AcceptGap, Some(slot), Some(Code::SlotAhead)) if same_publication => {
            Ok(Remedy::MoveToSlot(slot.confirmed_lsn))
        }
        (Way::AcceptGap, Some(_), Some(Code::PublicationLost)) if same_publication => Ok(Remedy::Retrack),
        (Way::AcceptGap, ..) => match verdict {
            Ok(Plan::Fresh { .. }) => refuse("the connector has never run", "Start it with `outfall run`."),
            Ok(_) if is_running => {
                refuse("the connector is running, and has no gap", "Nothing needs to be done.")
            }
            Ok(Plan::Backfill(_)) => Ok(Remedy::SkipBackfill),
            _ => Ok(Remedy::NewSlot),
        },
    }
}

pub async fn act(connector: &Arc<Connector>, way: &Way) -> Result<Outcome, Fault> {
    repair(connector, way).await.map_err(|failure| connector.explain(failure))
}

async fn repair(connector: &Arc<Connector>, way: &Way) -> Result<Outcome, Failure> {
    let settings = &connector.postgres;
    let session = Session::connect(&settings.conninfo).await?;
    let mut survey = Survey::sound(&session, connector).await?;
    let mut store = Store::connect(connector, &session, connector.kafka.batch_bytes()).await?;
    let (mut link, identity) = Replication::connect(&session).await?;
    let is_running = slot::read(&session, settings).await?.is_some_and(|state| state.holder.is_some());
    slot::lock_for_repair(&session, settings).await?;
    let slot = slot::read(&session, settings).await?;
    store.create(&session).await?;
    let stored = store.take_over(&session, None).await?.map(|stored| stored.as_ref().clone());
    let facts = survey.facts(&session, connector, &identity, slot.as_ref(), stored.clone()).await?;
    let verdict = delivery::resume(&facts);
    let remedy = choose(way, &facts, &verdict, is_running)?;
    let state = publication::ensure(&session, settings, &survey.tables).await?;
    let publication = survey.publication.insert(state).publication.clone();
    let mut checkpoint = Checkpoint {
        stage: Stage::Final,
        ..Checkpoint::first(Lsn::ZERO, facts.source.clone(), publication, survey.tracked())
    };
    match &stored {
        Some(stored) => {
            (checkpoint.generation, checkpoint.partitions, checkpoint.backfill) =
                (stored.generation, stored.partitions.clone(), stored.backfill.clone())
        }
        None => checkpoint.generation = missing::last_generation(connector).await,
    }
    match (remedy, stored.clone()) {
        (Remedy::MoveToSlot(lsn), _) => checkpoint.lsn = lsn,
        (Remedy::Retrack, Some(stored)) => checkpoint = retrack(stored, &survey),
        (Remedy::SkipBackfill, Some(stored)) => {
            checkpoint = Checkpoint { backfill: skipped(&stored.backfill), ..stored }
        }
        _ => {
            survey.server.require_free_slots(if slot.is_some() { 1 } else { 2 })?;
            renew(connector, &session, &survey, &mut link, way, &mut checkpoint).await?;
        }
    }
    checkpoint.generation = checkpoint.generation.checked_add(1).ok_or_else(|| {
        Fault::new(
            Code::UnreadableCheckpoint,
            "the connector has been recovered 65,535 times",
            "Drop it, and start it under another name.",
        )
    })?;
    let outcome = Outcome {
        generation: checkpoint.generation,
        lsn: checkpoint.lsn,
        rows_to_publish: checkpoint.backfill.remaining(),
    };
    let (cause, before) = (verdict.err().map(|fault| fault.cause), stored.map(|stored| stored.lsn));
    store.audit(&audit_record(
        connector,
        way.command(),
        serde_json::json!({ "cause": cause, "previous_lsn": before, "outcome": outcome }),
    ));
    store.save(checkpoint).await?;
    step("after-recovery-checkpoint");
    if remedy == Remedy::NewSlot {
        slot::drop(&session, settings).await?;
        step("after-slot-drop");
        link.keep_slot(settings).await?;
    }
    Ok(outcome)
}

/// Makes the temporary slot that will replace the old one, and moves `checkpoint` to it.
async fn renew(
    connector: &Connector,
    session: &Session,
    survey: &Survey,
    link: &mut Replication,
    way: &Way,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    if matches!(way, Way::FromTable(_)) {
        schema::BACKFILL.ensure(session).await?;
    }
    let snapshot = link.create_temporary_slot(&connector.postgres, session).await?.ok_or_else(|| {
        let cause = format!("the temporary slot {} is in use", quoted(connector.postgres.temporary_slot()));
        Fault::new(Code::PostgresUnavailable, cause, "Run this command again.")
    })?;
    (checkpoint.lsn, checkpoint.stage) = (snapshot.lsn, Stage::Recovering);
    if let Way::FromTable(condition) = way {
        let view = View::open(session.sibling().await?, Some(&snapshot)).await?;
        checkpoint.backfill = skipped(&checkpoint.backfill);
        for selection in missing::find(connector, survey, &view, condition.as_deref()).await?.selections {
            view.copy(&connector.postgres.slot, &selection, &mut checkpoint.backfill).await?;
        }
        view.commit().await?;
    }
    Ok(())
}

fn skipped(backfill: &Backfill) -> Backfill {
    Backfill { done: backfill.last_number(), parts: Vec::new() }
}

fn retrack(mut checkpoint: Checkpoint, survey: &Survey) -> Checkpoint {
    for table in survey.tracked() {
        if let Some(known) = table.find_in(&checkpoint.tables).map(|at| &mut checkpoint.tables[at]) {
            // The stretch that is read again may hold its rows, which were passed over the first time.
            if known.left {
                known.from = Lsn(checkpoint.lsn.0 + u64::from(checkpoint.cursor.is_some()));
            }
            (known.membership, known.left) = (table.membership, false);
        }
    }
    checkpoint
}
