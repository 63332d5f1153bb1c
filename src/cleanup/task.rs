//! Runs the rounds of clean-up while a connector publishes.
//!
//! Each round reads a horizon, sends a ping through the WAL, and waits until the checkpoint and the slot have
//! passed the ping. It records that horizon, and then deletes the rows below the horizons that are old enough.
//! A failure here never stops the publishing.

use std::time::Duration;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use tokio::time::Instant;

use super::delete::delete_published_rows;
use super::sql::{self, OutboxCleanup};
use super::{horizons, migrated_rows, spared};
use crate::config::Connector;
use crate::dead_letters;
use crate::ops::outbox_sql;
use crate::pipeline::signal::Signal;
use crate::pipeline::watch::Watch;
use crate::pipeline::{Catalog, crash_point};
use crate::postgres::catalog::slot;
use crate::postgres::{Session, schema};

/// The pause between two rounds is a hundredth of the shortest retention time, within these limits.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a round waits for the slot to follow the checkpoint. After that, it deletes nothing.
const SLOT_TIMEOUT: Duration = Duration::from_secs(10);

/// A point for the stream to reach. Every transaction below `horizon` had ended when the WAL was at `lsn`.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub horizon: u64,
    pub lsn: Lsn,
}

/// Does one round after another. It returns only if no outbox has clean-up turned on.
pub async fn run(watch: &Watch) {
    let retentions = watch.connector.outboxes.iter().filter_map(|outbox| outbox.cleanup_after);
    let Some(shortest_retention) = retentions.min() else { return };
    let pause = (shortest_retention / 100).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    let mut last_cause = None;
    loop {
        let fault = round(watch).await.err();
        watch.status.with(|status| status.is_cleanup_failing = fault.is_some());
        if let Some(fault) = &fault
            && last_cause.as_ref() != Some(&fault.cause)
        {
            tracing::warn!("clean-up is held up: {}", watch.connector.complete_fix(fault.clone()));
        }
        last_cause = fault.map(|fault| fault.cause);
        tokio::time::sleep(pause).await;
    }
}

async fn round(watch: &Watch) -> Result<(), Fault> {
    let goal = send_ping(watch).await?;
    let has_passed_goal = || {
        watch.status.with(|status| status.durable.as_ref().is_some_and(|saved| saved.as_ref().lsn > goal.lsn))
    };
    while !has_passed_goal() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    clean(watch, goal).await
}

/// Reads the horizon, and then sends a ping, so that the connector saves a checkpoint past it even while idle.
async fn send_ping(watch: &Watch) -> Result<Goal, Fault> {
    let session = watch.sessions.connect().await?;
    let horizon = sql::horizon(&session).await?;
    let lsn = Signal::Ping.send(&session, &watch.connector.postgres.slot).await?;
    Ok(Goal { horizon, lsn })
}

/// Records the goal's horizon for each outbox, and deletes the rows that are due. The checkpoint must have passed
/// the goal, which also means that no backfill is left.
pub async fn clean(watch: &Watch, goal: Goal) -> Result<(), Fault> {
    let connector = &*watch.connector;
    if connector.outboxes.iter().all(|outbox| outbox.cleanup_after.is_none()) {
        return Ok(());
    }
    let session = watch.sessions.connect().await?;
    let catalog = watch.check(&session).await?;
    // After a restore of the database, the checkpoint can lie above positions that were never published. The slot
    // advances only once the stream has ruled that out, so the slot must reach the goal too.
    // A blocked table holds the slot back. Progress beyond this run's first checkpoint then proves the same.
    let has_passed_beside_block = watch.status.with(|status| {
        let saved = status.own_checkpoint();
        saved.is_some_and(|saved| !saved.blocked_tables.is_empty() && saved.lsn > watch.checkpoint.lsn)
    });
    let deadline = Instant::now() + SLOT_TIMEOUT;
    while !has_passed_beside_block
        && slot::read(&session, &connector.postgres)
            .await?
            .is_none_or(|state| state.slot.confirmed_lsn < goal.lsn)
    {
        if Instant::now() >= deadline {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    crash_point("before-clean-up");
    schema::CLEANUP.ensure(&session).await?;
    for index in 0..connector.outboxes.len() {
        let deleted =
            clean_outbox(connector, &session, &catalog, &watch.checkpoint, index, goal.horizon).await?;
        watch.status.with(|status| status.rows_cleaned += deleted);
    }
    Ok(())
}

/// Cleans up the outbox at `index`, and returns how many rows it deleted. The stream has passed every transaction
/// below `new_horizon`.
async fn clean_outbox(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: &Checkpoint,
    index: usize,
    new_horizon: u64,
) -> Result<u64, Fault> {
    let section = &connector.outboxes[index];
    let table = &catalog.outbox_tables[index];
    let slot = &connector.postgres.slot;
    let Some(retention) = section.cleanup_after else { return Ok(0) };
    let Some(tracked_index) = catalog.tracked_sources()[index].find_in(&checkpoint.tables) else {
        return Ok(0);
    };
    let Some(id_column) = table.column(&section.id) else { return Ok(0) };
    table.require_deleting(session)?;
    let outbox = OutboxCleanup {
        session,
        slot,
        generation: checkpoint.generation,
        table,
        id_column: &id_column.name,
        publication_oid: checkpoint.publication.oid,
    };

    let floor = checkpoint.tables[tracked_index].unpublished_below;
    if let Some(floor) = floor {
        // A transaction below the floor may still be open, and then its rows cannot be listed yet.
        if new_horizon <= floor {
            return Ok(0);
        }
        spared::list_rows(&outbox, floor).await?;
    }
    migrated_rows::list_rows(&outbox, floor).await?;
    horizons::record(&outbox, new_horizon).await?;

    let Some(due_horizon) = horizons::highest_due(&outbox, retention).await? else { return Ok(0) };
    let condition = if checkpoint.dead_letter_writes.is_some() {
        // A dead letter's row stays until the retention time has passed since its retry was committed.
        let is_waiting_or_recent = format!(
            "l.cells IS NOT NULL OR now() - l.settled_at < make_interval(secs => {})",
            retention.as_secs()
        );
        format!(
            "NOT {}",
            dead_letters::store::has_dead_letter_sql(slot, table, &section.id, &is_waiting_or_recent)
        )
    } else {
        "true".to_owned()
    };
    // A row that `where` leaves out was never published.
    let condition = outbox_sql::admitted_rows(table, section, condition);
    let deleted = delete_published_rows(&outbox, due_horizon, floor, &condition).await?;
    horizons::forget_through(&outbox, due_horizon).await?;
    Ok(deleted)
}
