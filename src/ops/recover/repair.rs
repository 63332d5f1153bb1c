//! Carries out a recovery.
//!
//! If the slot must be replaced, the new checkpoint is saved first and marked as recovering. A start accepts
//! such a checkpoint only together with the slot that was created for it. So a recovery that is interrupted is
//! either complete, or stops the connector with a request to run it again.

use std::sync::Arc;

use outfall_core::checkpoint::{Checkpoint, Stage};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use serde::Serialize;

use super::diagnosis::{Diagnosis, SlotStep, diagnose};
use super::method::Method;
use super::missing::{self, Search};
use super::next_checkpoint::next_generation;
use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::cleanup;
use crate::config::Connector;
use crate::dead_letters::{self, set_aside};
use crate::kafka::Failure;
use crate::ops::inspection::{Database, Inspection, Purpose};
use crate::ops::repair_session::RepairSession;
use crate::pipeline::crash_point;
use crate::pipeline::signal::Signal;
use crate::postgres::catalog::slot;
use crate::postgres::schema;

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub generation: u16,
    pub lsn: Lsn,
    /// How many rows the connector publishes before it continues with the stream.
    pub rows_to_publish: u64,
}

pub async fn act(connector: &Arc<Connector>, method: &Method) -> Result<Outcome, Fault> {
    recover(connector, method).await.map_err(|failure| connector.fault_for(failure))
}

async fn recover(connector: &Arc<Connector>, method: &Method) -> Result<Outcome, Failure> {
    let settings = &connector.postgres;
    let mut repair = RepairSession::open(connector, Purpose::Recover).await?;
    let mut cause = None;
    let checkpoint = if let Method::DeadLetter(position) = method {
        set_aside::act(&repair, *position).await?
    } else {
        let diagnosis = diagnose(repair.database(), method, &repair.facts).await?;
        cause = diagnosis.fault.as_ref().map(|fault| fault.cause.clone());
        close_gap(&mut repair, method, &diagnosis).await?
    };
    let outcome = Outcome {
        generation: checkpoint.generation,
        lsn: checkpoint.lsn,
        rows_to_publish: checkpoint.backfill.remaining(),
    };
    let replaces_slot = checkpoint.stage == Stage::Recovering;
    let previous_lsn = repair.stored().map(|stored| stored.lsn);
    let details = serde_json::json!({ "cause": cause, "previous_lsn": previous_lsn, "outcome": outcome });
    repair.save(checkpoint, method.command(), details).await?;
    crash_point("after-recovery-checkpoint");
    if replaces_slot {
        slot::drop(&repair.session, settings).await?;
        crash_point("after-slot-drop");
        repair.replication.persist_slot(settings).await?;
    }
    // The skipped WAL may have held the signal for a retry or a replay, so a new one is sent.
    if schema::DEAD_LETTERS.are_usable(&repair.session).await? {
        Signal::Sweep.send(&repair.session, &settings.slot).await?;
    }
    if !matches!(method, Method::DeadLetter(_)) {
        check_next_start(Inspection::with_session(connector, repair.session, repair.identity)).await?;
    }
    Ok(outcome)
}

/// Fails if the connector would still stop, so that the command does not report success.
async fn check_next_start(inspection: Inspection<'_>) -> Result<(), Fault> {
    let catalog = inspection.catalog().await?;
    let Err(fault) = inspection.forecast_for_report(&catalog).await?.plan else { return Ok(()) };
    let cause = format!("the repair is saved, but the connector still stops because {}", fault.cause);
    Err(Fault { cause, ..fault })
}

/// Prepares the rows to publish and any new slot, and returns the checkpoint to save.
async fn close_gap(
    repair: &mut RepairSession,
    method: &Method,
    diagnosis: &Diagnosis,
) -> Result<Checkpoint, Fault> {
    let mut checkpoint = next_generation(repair, method, diagnosis).await?;
    if diagnosis.slot_step == SlotStep::Replace || diagnosis.publishes_rows(method) {
        take_snapshot(repair, method, diagnosis, &mut checkpoint).await?;
    }
    // Clean-up must keep every row that may have been skipped. Only a full `--from-table` skips none.
    let unpublished_below = match method {
        Method::FromTable(None) => None,
        _ => Some(cleanup::sql::next_transaction(&repair.session).await?),
    };
    for source in &diagnosis.sources {
        if let Some(index) = repair.facts.tables[*source].find_in(&checkpoint.tables) {
            checkpoint.tables[index].unpublished_below = unpublished_below;
        }
    }
    Ok(checkpoint)
}

/// Creates a temporary slot, and copies the missing rows in its snapshot. The slot gives an exact cut between
/// the rows that are copied and those that the stream will bring. If the connector's slot is replaced, the
/// temporary slot becomes the new one.
async fn take_snapshot(
    repair: &mut RepairSession,
    method: &Method,
    diagnosis: &Diagnosis,
    checkpoint: &mut Checkpoint,
) -> Result<(), Fault> {
    let RepairSession { connector, session, catalog, replication, facts, .. } = repair;
    let settings = &connector.postgres;
    // A second slot is needed to copy the old slot, or to give the new one its name if there is no old one.
    let needs_second_slot = facts.slot.is_none() || diagnosis.waiting_after.is_some();
    catalog.server.require_free_slots(if needs_second_slot { 2 } else { 1 })?;
    if diagnosis.publishes_rows(method) && connector.outbox_sections().next().is_some() {
        schema::BACKFILL.ensure(session).await?;
    }
    let Some(exported) = replication.create_temporary_slot(settings, session).await? else {
        let cause = format!("the temporary slot {} is in use", quoted(settings.temporary_slot()));
        return Err(Fault::new(Code::PostgresUnavailable, cause, "Run this command again."));
    };
    if diagnosis.slot_step == SlotStep::Replace {
        checkpoint.lsn = exported.lsn;
        checkpoint.stage = Stage::Recovering;
    }
    if !diagnosis.publishes_rows(method) {
        return Ok(());
    }
    let snapshot = SnapshotSession::open(session.connect_again().await?, Some(&exported)).await?;
    let search = Search {
        database: Database { connector, session, catalog },
        snapshot: &snapshot,
        end: exported.lsn,
        method,
        diagnosis,
        stored: facts.checkpoint.as_ref(),
    };
    if checkpoint.dead_letter_writes.is_some() && diagnosis.slot_step == SlotStep::Replace {
        release_dead_letters(search).await?;
    }
    let missing = missing::find(search).await?;
    for rows in &missing.sources {
        let tracked = &facts.tables[rows.source];
        missing.waiting.rescue(&settings.slot, tracked, rows, &mut checkpoint.backfill).await?;
        if diagnosis.skipped_in_stream.contains(&rows.source)
            && let Some(index) = tracked.find_in(&checkpoint.tables)
        {
            checkpoint.tables[index].from = exported.lsn;
        }
    }
    for table in diagnosis.ordinary_tables(search.database, method).with_snapshot {
        copy::start_chunked_snapshots(&snapshot, &[table], checkpoint).await?;
    }
    drop(missing);
    snapshot.commit().await
}

/// Lets the backfill bring the rows of the dead letters that lie beyond the stored checkpoint, so that each
/// takes its place among the other unpublished rows.
async fn release_dead_letters(search: Search<'_>) -> Result<(), Fault> {
    let Database { connector, catalog, .. } = search.database;
    let (Some(stored), Some(condition)) = (search.stored, search.method.row_condition()) else {
        return Ok(());
    };
    let session = &search.snapshot.session;
    let slot = &connector.postgres.slot;
    let boundary = stored.last_covered_position();
    for (outbox, table) in connector.outboxes.iter().zip(&catalog.outbox_tables) {
        dead_letters::store::hand_back_to_backfill(session, slot, boundary, table, &outbox.id, &condition)
            .await?;
    }
    Ok(())
}
