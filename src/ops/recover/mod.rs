//! `outfall recover`: the ways out of a stop.
//!
//! Where the slot is replaced, the new checkpoint is saved first and marked as recovering. A start accepts
//! it only beside the very slot that was made for it, so an interrupted recovery is either whole or asks to
//! be run again.

pub mod command;
mod diagnosis;
pub mod digests;
mod missing;
mod proposal;
mod unfinished;
mod waiting_rows;

use std::sync::Arc;

use diagnosis::{Diagnosis, SlotStep, diagnose};
use outfall_core::checkpoint::{Backfill, Checkpoint, LatePublication, Signing, Stage, TrackedTable};
use outfall_core::delivery;
use outfall_core::event::{Lsn, Position};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::repair_session::{Purpose, RepairSession};
use super::user_condition;
use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::cleanup;
use crate::config::Connector;
use crate::dead_letters::{self, set_aside};
use crate::kafka::Failure;
use crate::pipeline::signal::Signal;
use crate::pipeline::start::history;
use crate::pipeline::{Catalog, step};
use crate::postgres::catalog::table::Table;
use crate::postgres::catalog::{publication, slot};
use crate::postgres::{ServerIdentity, Session, schema};

#[derive(Clone, Debug)]
pub enum Method {
    /// With an SQL condition that narrows the rows.
    FromTable(Option<String>),
    AcceptGap,
    AdoptSlot,
    DeadLetter(Position),
}

impl Method {
    fn command(&self) -> &'static str {
        match self {
            Method::FromTable(_) => "recover --from-table",
            Method::AcceptGap => "recover --accept-gap",
            Method::AdoptSlot => "recover --adopt-slot",
            Method::DeadLetter(_) => "recover --dead-letter",
        }
    }

    pub fn refusal(&self, cause: &str, fix: &str) -> Fault {
        Fault::new(Code::PostgresSetup, format!("`{}` does not apply: {cause}", self.command()), fix)
    }

    /// The SQL condition on the outboxes' rows. `None`: no table is read.
    fn chosen_rows(&self) -> Option<String> {
        let Method::FromTable(condition) = self else { return None };
        Some(user_condition(condition.as_deref()))
    }

    /// Whether it publishes rows before the stream. A slot that is replaced has its rows rescued in any case.
    fn publishes_rows(&self, diagnosis: &Diagnosis) -> bool {
        matches!(self, Method::FromTable(_))
            || (diagnosis.slot_step == SlotStep::Replace && diagnosis.waiting_after.is_some())
    }
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub generation: u16,
    pub lsn: Lsn,
    /// The connector publishes these before its stream.
    pub rows_to_publish: u64,
}

pub async fn act(connector: &Arc<Connector>, way: &Method) -> Result<Outcome, Fault> {
    repair(connector, way).await.map_err(|failure| connector.fault_for(failure))
}

async fn repair(connector: &Arc<Connector>, way: &Method) -> Result<Outcome, Failure> {
    let settings = &connector.postgres;
    let mut repair = RepairSession::open(connector, Purpose::Recover).await?;
    let (checkpoint, cause) = match way {
        Method::DeadLetter(position) => (set_aside::act(&repair, *position).await?, None),
        _ => {
            let diagnosis = diagnose(connector, &repair.session, &repair.survey, way, &repair.facts).await?;
            (close_gap(&mut repair, way, &diagnosis).await?, diagnosis.fault.map(|fault| fault.cause))
        }
    };
    let outcome = Outcome {
        generation: checkpoint.generation,
        lsn: checkpoint.lsn,
        rows_to_publish: checkpoint.backfill.remaining(),
    };
    let replaces_slot = checkpoint.stage == Stage::Recovering;
    let previous_lsn = repair.stored().map(|stored| stored.lsn);
    let details = serde_json::json!({ "cause": cause, "previous_lsn": previous_lsn, "outcome": outcome });
    repair.save(checkpoint, way.command(), details).await?;
    step("after-recovery-checkpoint");
    if replaces_slot {
        slot::drop(&repair.session, settings).await?;
        step("after-slot-drop");
        repair.link.persist_slot(settings).await?;
    }
    // A signal may have been in the WAL that was passed over.
    if schema::DEAD_LETTERS.are_usable(&repair.session).await? {
        Signal::Sweep.send(&repair.session, &settings.slot).await?;
    }
    if !matches!(way, Method::DeadLetter(_)) {
        check_next_start(connector, &repair.session, &repair.identity).await?;
    }
    Ok(outcome)
}

/// The command must not say that it is done while the connector still stops.
async fn check_next_start(
    connector: &Connector,
    session: &Session,
    identity: &ServerIdentity,
) -> Result<(), Fault> {
    let (survey, slot) =
        (Catalog::take(session, connector).await?, slot::read(session, &connector.postgres).await?);
    let (_, verdict) = survey.forecast(session, connector, identity, slot.as_ref()).await?;
    verdict.map(drop).map_err(|fault| Fault {
        cause: format!("the repair is saved, but the connector still stops because {}", fault.cause),
        ..fault
    })
}

/// Returns the checkpoint to save.
async fn close_gap(
    repair: &mut RepairSession,
    way: &Method,
    diagnosis: &Diagnosis,
) -> Result<Checkpoint, Fault> {
    let mut checkpoint = next_generation(repair, way, diagnosis).await?;
    if diagnosis.slot_step == SlotStep::Replace || way.publishes_rows(diagnosis) {
        take_snapshot(repair, way, diagnosis, &mut checkpoint).await?;
    }
    // Clean-up must spare whatever may have been passed over.
    let floor = match way {
        Method::FromTable(None) => None,
        _ => Some(cleanup::sql::next_transaction(&repair.session).await?),
    };
    for source in &diagnosis.sources {
        if let Some(at) = repair.facts.tables[*source].find_in(&checkpoint.tables) {
            checkpoint.tables[at].unpublished_below = floor;
        }
    }
    Ok(checkpoint)
}

/// The checkpoint that starts the next history. For a new slot, it has no position yet.
async fn next_generation(
    repair: &mut RepairSession,
    way: &Method,
    diagnosis: &Diagnosis,
) -> Result<Checkpoint, Fault> {
    let RepairSession { connector, session, survey, facts, .. } = repair;
    let stored = facts.checkpoint.as_ref();
    let mut checkpoint =
        survey.checkpoint_in_old_slot(session, &connector.postgres, Lsn::ZERO, facts.source.clone()).await?;
    let read_again_from = match diagnosis.slot_step {
        SlotStep::Keep => Some(Lsn::ZERO),
        SlotStep::GoOnFrom(lsn) => Some(lsn),
        SlotStep::Replace => None,
    };
    match (diagnosis.slot_step, &diagnosis.waiting_after) {
        (SlotStep::Replace, _) => {
            checkpoint.table_publication =
                survey.table_publication_oid().map(|oid| LatePublication { oid, from: Lsn::ZERO });
            stored.inspect(|stored| carry_over(stored, &mut checkpoint));
        }
        (_, Some(start)) if diagnosis.are_unpublished => checkpoint = retrack(start.clone(), survey),
        _ => checkpoint.lsn = read_again_from.unwrap_or_default(),
    }
    history::continue_from(connector, session, stored, read_again_from, &mut checkpoint).await?;
    if let Some(stored) = stored {
        let skips = diagnosis.skips_backfill || matches!(way, Method::FromTable(_));
        checkpoint.backfill = if skips { skipped(&stored.backfill) } else { stored.backfill.clone() };
        for topic in delivery::replaced_topics(stored, &facts.topic_ids) {
            checkpoint.topic_ids.insert(topic.clone(), facts.topic_ids[topic].clone());
        }
    } else {
        checkpoint.tables.extend(departed_sources(session, survey).await?);
    }
    Ok(checkpoint)
}

/// Without a checkpoint, only Outfall's own publication shows which tables have been sources.
async fn departed_sources(session: &Session, survey: &Catalog) -> Result<Vec<TrackedTable>, Fault> {
    let Some(state) = survey.publication.as_ref().filter(|state| state.is_ours) else {
        return Ok(Vec::new());
    };
    let listed = Vec::from_iter(survey.all_tables().map(|table| table.oid));
    let others = publication::other_tables(session, state.publication.oid, &listed).await?;
    let depart =
        |(oid, name)| TrackedTable { left: true, ..TrackedTable::new(name, oid, publication::NOT_LISTED) };
    Ok(others.into_iter().map(depart).collect())
}

/// Copies into a new checkpoint what stays true of the sources whatever happens to the slot.
pub fn carry_over(stored: &Checkpoint, checkpoint: &mut Checkpoint) {
    if stored.source.is_same_database(&checkpoint.source) {
        checkpoint.snapshots = stored.snapshots.clone();
    }
    for table in &mut checkpoint.tables {
        if let Some(known) = stored.tables.iter().find(|known| known.name == table.name) {
            table.may_leave = known.may_leave && !known.left;
            table.signing = known.signing.clone().map(|signing| Signing { from: Lsn::ZERO, ..signing });
        }
    }
    // Without their entries, an older file would add the sources that have left as if they were new.
    let is_unlisted = |known: &&TrackedTable| checkpoint.tables.iter().all(|table| table.name != known.name);
    let has_left = |known: &&TrackedTable| known.left || known.may_leave;
    let departed = Vec::from_iter(stored.tables.iter().filter(has_left).filter(is_unlisted));
    checkpoint.tables.extend(departed.into_iter().map(|known| TrackedTable { left: true, ..known.clone() }));
}

/// Takes the publications and the file's sources as they are now.
fn retrack(mut checkpoint: Checkpoint, survey: &Catalog) -> Checkpoint {
    checkpoint.table_publication =
        checkpoint.table_publication.filter(|_| survey.tables_from(&checkpoint).is_some());
    checkpoint.publication_versions = survey.publication_versions();
    for table in survey.tracked() {
        if let Some(known) = table.find_in(&checkpoint.tables).map(|at| &mut checkpoint.tables[at]) {
            known.may_leave &= !known.left;
            (known.membership, known.left, known.has_lost_rows) = (table.membership, false, false);
        }
    }
    checkpoint
}

/// A temporary slot gives a clean cut between the rows that are copied and those that the stream will bring.
/// Where the slot is replaced, it becomes the new one.
async fn take_snapshot(
    repair: &mut RepairSession,
    way: &Method,
    diagnosis: &Diagnosis,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let RepairSession { connector, session, survey, link, facts, .. } = repair;
    let settings = &connector.postgres;
    survey.server.require_free_slots(if facts.slot.is_some() && diagnosis.waiting_after.is_none() {
        1
    } else {
        2
    })?;
    if way.publishes_rows(diagnosis) && connector.outbox_sections().next().is_some() {
        schema::BACKFILL.ensure(session).await?;
    }
    let snapshot = link.create_temporary_slot(settings, session).await?.ok_or_else(|| {
        let cause = format!("the temporary slot {} is in use", quoted(settings.temporary_slot()));
        Fault::new(Code::PostgresUnavailable, cause, "Run this command again.")
    })?;
    if diagnosis.slot_step == SlotStep::Replace {
        (checkpoint.lsn, checkpoint.stage) = (snapshot.lsn, Stage::Recovering);
    }
    if !way.publishes_rows(diagnosis) {
        return Ok(());
    }
    let view = SnapshotSession::open(session.connect_again().await?, Some(&snapshot)).await?;
    let has_letters = checkpoint.letter_writes.is_some() && diagnosis.slot_step == SlotStep::Replace;
    if let (Some(stored), Some(chosen)) =
        (facts.checkpoint.as_ref().filter(|_| has_letters), way.chosen_rows())
    {
        for (outbox, table) in connector.outboxes.iter().zip(&survey.tables) {
            dead_letters::store::hand_back(
                &view.session,
                &settings.slot,
                stored.last_covered_position(),
                table,
                &outbox.id,
                &chosen,
            )
            .await?;
        }
    }
    let stored = facts.checkpoint.as_ref();
    let missing =
        missing::find(connector, (session, survey), (&view, snapshot.lsn), (way, diagnosis), stored).await?;
    for rows in &missing.sources {
        let (source, identity) = (rows.source, &facts.tables[rows.source]);
        let from_table = rows.from_table.as_ref().map(|(selection, id)| (selection, *id));
        let backfill = &mut checkpoint.backfill;
        missing
            .waiting
            .rescue(&settings.slot, (source, identity), &rows.rescue, from_table, backfill)
            .await?;
        if let Some(at) =
            identity.find_in(&checkpoint.tables).filter(|_| diagnosis.leave_stream.contains(&source))
        {
            checkpoint.tables[at].from = snapshot.lsn;
        }
    }
    for table in tables_to_read(connector, survey, way, diagnosis).0 {
        copy::take_again(&view, table, checkpoint).await?;
    }
    drop(missing);
    view.commit().await
}

/// The ordinary tables of the repair that get a new snapshot, and the others. Without a key, a row that is
/// published again would pass for a new one. A condition is about an outbox's rows.
fn tables_to_read<'a>(
    connector: &Connector,
    survey: &'a Catalog,
    way: &Method,
    diagnosis: &Diagnosis,
) -> (Vec<&'a Table>, Vec<&'a Table>) {
    let (mut again, mut others) = (Vec::new(), Vec::new());
    for (source, table) in
        (survey.tables.len()..).zip(&survey.captured).filter(|(source, _)| diagnosis.sources.contains(source))
    {
        let is_read =
            matches!(way, Method::FromTable(None)) && copy::is_read_in_chunks(connector, source, table);
        if is_read { again.push(table) } else { others.push(table) }
    }
    (again, others)
}

fn skipped(backfill: &Backfill) -> Backfill {
    Backfill { done: backfill.last_number(), parts: Vec::new() }
}
