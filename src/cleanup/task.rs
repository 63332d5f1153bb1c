//! Deletes an outbox's rows a set time after they were published.
//!
//! Each round takes a horizon, pings the stream, and waits until the slot has passed the ping. It
//! then looks once more that nothing could have kept rows from the stream, and only then notes the
//! horizon in Postgres, where it outlives the process. A failure here never stops the publishing.

use std::time::Duration;

use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::migrated_rows;
use super::sql::{self, OutboxCleanup};
use crate::config::Connector;
use crate::dead_letters;
use crate::pipeline::signal::Signal;
use crate::pipeline::watch::Watch;
use crate::pipeline::{Catalog, step};
use crate::postgres::catalog::slot;
use crate::postgres::{Session, schema};

const SHORTEST_ROUND: Duration = Duration::from_secs(1);
const LONGEST_ROUND: Duration = Duration::from_secs(600);
const SLOT_POLL: Duration = Duration::from_millis(200);

/// Every transaction below `horizon` had ended when the WAL stood at `lsn`.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub horizon: u64,
    pub lsn: Lsn,
}

/// Never ends.
pub async fn keep_clean(watch: &Watch) {
    let Some(keep) = watch.connector.outboxes.iter().filter_map(|outbox| outbox.cleanup_after).min() else {
        return std::future::pending().await;
    };
    let mut last_cause = None;
    loop {
        let fault = round(watch).await.err();
        watch.status.with(|status| status.is_cleanup_failing = fault.is_some());
        if let Some(fault) = fault.as_ref().filter(|fault| Some(&fault.cause) != last_cause.as_ref()) {
            tracing::warn!("clean-up is held up: {}", fault.clone().for_file(&watch.connector.file));
        }
        last_cause = fault.map(|fault| fault.cause);
        tokio::time::sleep((keep / 100).clamp(SHORTEST_ROUND, LONGEST_ROUND)).await;
    }
}

async fn round(watch: &Watch) -> Result<(), Fault> {
    let goal = {
        let session = watch.dialer.connect().await?;
        Goal {
            horizon: sql::horizon(&session).await?,
            lsn: Signal::Ping.send(&session, &watch.connector.postgres.slot).await?,
        }
    };
    while watch
        .status
        .with(|status| status.durable.as_ref().is_none_or(|durable| durable.as_ref().lsn <= goal.lsn))
    {
        tokio::time::sleep(SLOT_POLL).await;
    }
    clean(watch, goal).await
}

/// The checkpoint must have passed the goal, which also means that no backfill is left.
pub async fn clean(watch: &Watch, goal: Goal) -> Result<(), Fault> {
    let (connector, checkpoint) = (&*watch.connector, &watch.checkpoint);
    if connector.outboxes.iter().all(|outbox| outbox.cleanup_after.is_none()) {
        return Ok(());
    }
    let session = watch.dialer.connect().await?;
    let survey = watch.look(&session).await?;
    // A checkpoint of another history can lie above any position. The slot moves only once that is ruled out.
    let deadline = tokio::time::Instant::now() + Duration::from_secs(10);
    while slot::read(&session, &connector.postgres)
        .await?
        .is_none_or(|state| state.slot.confirmed_lsn < goal.lsn)
    {
        if tokio::time::Instant::now() >= deadline {
            return Ok(());
        }
        tokio::time::sleep(SLOT_POLL).await;
    }
    step("before-clean-up");
    schema::CLEANUP.ensure(&session).await?;
    for index in 0..connector.outboxes.len() {
        let deleted = clean_outbox(connector, &session, &survey, checkpoint, index, goal.horizon).await?;
        watch.status.with(|status| status.rows_cleaned += deleted);
    }
    Ok(())
}

async fn clean_outbox(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    checkpoint: &Checkpoint,
    index: usize,
    published_below: u64,
) -> Result<u64, Fault> {
    let (outbox, table, slot) = (&connector.outboxes[index], &survey.tables[index], &connector.postgres.slot);
    let tracked = survey.tracked()[index].find_in(&checkpoint.tables).map(|at| &checkpoint.tables[at]);
    let (Some(keep), Some(tracked), Some(id)) = (outbox.cleanup_after, tracked, table.column(&outbox.id))
    else {
        return Ok(0);
    };
    table.require_deleting(session)?;
    let chore = OutboxCleanup {
        session,
        slot,
        generation: checkpoint.generation,
        table,
        id_column: &id.name,
        publication_oid: checkpoint.publication.oid,
    };
    match tracked.unpublished_below {
        Some(floor) if published_below <= floor => return Ok(0),
        Some(floor) => chore.spare(floor).await?,
        None => {}
    }
    migrated_rows::review(&chore, tracked.unpublished_below).await?;
    chore.note(published_below).await?;
    let Some(horizon) = chore.due(keep).await? else { return Ok(0) };
    // A dead letter's row stays until `keep` has passed since its retry was committed.
    let condition = checkpoint.letter_writes.map_or("true".to_owned(), |_| {
        let is_recent = format!(
            "l.cells IS NOT NULL OR now() - l.settled_at < make_interval(secs => {})",
            keep.as_secs()
        );
        format!("NOT {}", dead_letters::store::has_letter(slot, table, &outbox.id, &is_recent))
    });
    let mut deleted = 0;
    for first_page in chore.pages().await? {
        deleted += chore.delete(first_page, horizon, tracked.unpublished_below, &condition).await?;
    }
    chore.forget(horizon).await?;
    Ok(deleted)
}
