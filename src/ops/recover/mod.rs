//! `outfall recover`: the ways out of a stop.
//!
//! Each follows the start protocol, with the repair lock in place of the slot: fence, load, edit,
//! save. Where the slot is replaced, the new checkpoint is saved first and marked as recovering. A
//! start accepts it only beside the very slot that was made for it, so an interrupted recovery is
//! either whole or asks to be run again.

mod diagnosis;
mod missing;
mod proposal;

use std::sync::Arc;

use serde::Serialize;

use diagnosis::{Remedy, choose};
pub use proposal::propose;

use super::{audit_record, user_condition};
use crate::delivery::{self, Facts};
use crate::event::text::quoted;
use crate::event::{Backfill, Checkpoint, Code, Fault, Lsn, Opening, Position, Stage};
use crate::kafka::Failure;
use crate::postgres::backfill::View;
use crate::postgres::letters::{self, desk};
use crate::postgres::signal::Signal;
use crate::postgres::table::Table;
use crate::postgres::{Replication, Session, cleanup, schema, slot};
use crate::run::{self, Connector, Store, Survey, step};

#[derive(Clone, Debug)]
pub enum Way {
    /// With an SQL condition that narrows the rows.
    FromTable(Option<String>),
    AcceptGap,
    AdoptSlot,
    DeadLetter(Position),
}

impl Way {
    fn command(&self) -> &'static str {
        match self {
            Way::FromTable(_) => "recover --from-table",
            Way::AcceptGap => "recover --accept-gap",
            Way::AdoptSlot => "recover --adopt-slot",
            Way::DeadLetter(_) => "recover --dead-letter",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub generation: u16,
    pub lsn: Lsn,
    /// The connector publishes these before its stream.
    pub rows_to_publish: u64,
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
    slot::lock_for_repair(&session, settings).await?;
    let slot = slot::read(&session, settings).await?;
    store.create(&session).await?;
    let stored = store.take_over(&session, None).await?.map(|stored| stored.as_ref().clone());
    let facts = survey.facts(&session, connector, &identity, slot.as_ref(), stored.clone()).await?;
    let verdict = delivery::resume(&facts);
    let remedy = choose(connector, &session, way, &facts, &verdict).await?;
    let checkpoint = match (way, stored.clone()) {
        (Way::DeadLetter(position), Some(stored)) => {
            set_aside(connector, &session, stored, *position).await?
        }
        _ => {
            let mut checkpoint = next_generation(connector, &session, &mut survey, &facts, remedy).await?;
            if remedy == Remedy::NewSlot {
                survey.server.require_free_slots(if slot.is_some() { 1 } else { 2 })?;
                renew(connector, &session, &survey, &mut link, way, stored.as_ref(), &mut checkpoint).await?;
            }
            // Clean-up must spare whatever may have been passed over.
            let floor = if matches!(way, Way::FromTable(None)) {
                None
            } else {
                Some(cleanup::next_transaction(&session).await?)
            };
            checkpoint.tables.iter_mut().for_each(|table| table.unpublished_below = floor);
            checkpoint
        }
    };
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
    // A signal may have been in the WAL that was passed over.
    if schema::DEAD_LETTERS.are_usable(&session).await? {
        Signal::Sweep.send(&session, &settings.slot).await?;
    }
    Ok(outcome)
}

async fn set_aside(
    connector: &Connector,
    session: &Session,
    stored: Checkpoint,
    position: Position,
) -> Result<Checkpoint, Fault> {
    schema::DEAD_LETTERS.ensure(session).await?;
    schema::DEAD_LETTERS.inspect_for(session, true).await?;
    let change = desk::Change::begin(session, &connector.postgres.slot).await?;
    change.refuse(position, "an operator set it aside").await?;
    change
        .commit(&audit_record(
            connector,
            "recover --dead-letter",
            serde_json::json!({ "position": position.to_string() }),
        ))
        .await?;
    Ok(Checkpoint {
        revision: stored.revision + 1,
        letter_writes: stored.letter_writes.or(Some(0)),
        ..stored
    })
}

/// The checkpoint that starts the next history. With a new slot, it has no position yet.
async fn next_generation(
    connector: &Connector,
    session: &Session,
    survey: &mut Survey,
    facts: &Facts,
    remedy: Remedy,
) -> Result<Checkpoint, Fault> {
    let (settings, stored) = (&connector.postgres, facts.checkpoint.clone());
    let mut checkpoint =
        survey.checkpoint_in_old_slot(session, settings, Lsn::ZERO, facts.source.clone()).await?;
    if remedy == Remedy::NewSlot {
        checkpoint.table_publication =
            survey.table_publication_oid().map(|oid| Opening { oid, from: Lsn::ZERO });
    }
    if let Some(stored) = stored.as_ref().filter(|stored| stored.source.is_same_database(&facts.source)) {
        checkpoint.snapshots = stored.snapshots.clone();
        if remedy != Remedy::NewSlot && survey.tables_from(stored).is_some() {
            checkpoint.table_publication = stored.table_publication;
        }
    }
    (checkpoint.generation, checkpoint.partitions, checkpoint.backfill) = match stored.clone() {
        Some(stored) => (stored.generation, stored.partitions, stored.backfill),
        None => missing::read_tails(connector)
            .await
            .map(|(generation, partitions)| (generation, partitions, Backfill::default()))
            .unwrap_or((1, Default::default(), Backfill::default())),
    };
    match (remedy, stored.clone()) {
        (Remedy::MoveToSlot(lsn), _) => checkpoint.lsn = lsn,
        (Remedy::Retrack, Some(stored)) => checkpoint = retrack(stored, survey),
        (Remedy::SkipBackfill, Some(stored)) => {
            checkpoint = Checkpoint { backfill: skipped(&stored.backfill), ..stored }
        }
        _ => {}
    }
    checkpoint.letter_writes = None;
    if schema::DEAD_LETTERS.are_usable(session).await? {
        let read_again_from = match remedy {
            Remedy::MoveToSlot(lsn) => Some(lsn),
            Remedy::Retrack => Some(Lsn::ZERO),
            _ => None,
        };
        letters::close_generation(session, &settings.slot, stored.as_ref(), read_again_from).await?;
        checkpoint.letter_writes =
            Some(letters::writes(session, &settings.slot).await?).filter(|writes| *writes > 0);
    }
    checkpoint.generation = checkpoint.generation.checked_add(1).ok_or_else(|| {
        Fault::new(
            Code::UnreadableCheckpoint,
            "the connector has been recovered 65,535 times",
            "Drop it, and start it under another name.",
        )
    })?;
    Ok(checkpoint)
}

/// Makes the temporary slot that will replace the old one, and moves `checkpoint` to it.
async fn renew(
    connector: &Connector,
    session: &Session,
    survey: &Survey,
    link: &mut Replication,
    way: &Way,
    stored: Option<&Checkpoint>,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    if matches!(way, Way::FromTable(_)) && !connector.outboxes.is_empty() {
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
        if let (Some(stored), Some(_)) = (stored, checkpoint.letter_writes) {
            let (slot, chosen) = (&connector.postgres.slot, user_condition(condition.as_deref()));
            for (outbox, table) in connector.outboxes.iter().zip(&survey.tables) {
                letters::hand_back(&view.session, slot, stored.boundary(), table, &outbox.id, &chosen)
                    .await?;
            }
        }
        for selection in missing::find(connector, survey, &view, condition.as_deref()).await?.selections {
            view.copy(&connector.postgres.slot, &selection, &mut checkpoint.backfill).await?;
        }
        for table in tables_to_read(connector, survey, condition.as_deref()).0 {
            run::take_again(&view, table, checkpoint).await?;
        }
        view.commit().await?;
    }
    Ok(())
}

/// The ordinary tables that `--from-table` reads again, and the others. Without a key, a row that is
/// published again would pass for a new one. A condition is about an outbox's rows.
fn tables_to_read<'a>(
    connector: &Connector,
    survey: &'a Survey,
    condition: Option<&str>,
) -> (Vec<&'a Table>, Vec<&'a Table>) {
    let mut source = survey.tables.len()..;
    survey.captured.iter().partition(|table| {
        source.next().is_some_and(|source| run::is_read_in_chunks(connector, source, table))
            && condition.is_none()
    })
}

fn skipped(backfill: &Backfill) -> Backfill {
    Backfill { done: backfill.last_number(), parts: Vec::new() }
}

fn retrack(mut checkpoint: Checkpoint, survey: &Survey) -> Checkpoint {
    checkpoint.table_publication =
        checkpoint.table_publication.filter(|_| survey.tables_from(&checkpoint).is_some());
    let next_commit = checkpoint.next_commit();
    for table in survey.tracked() {
        if let Some(known) = table.find_in(&checkpoint.tables).map(|at| &mut checkpoint.tables[at]) {
            // The stretch that is read again may hold its rows, which were passed over the first time.
            if known.left {
                known.from = next_commit;
            }
            (known.membership, known.left) = (table.membership, false);
        }
    }
    checkpoint
}
