//! Deletes rows that are no longer needed while a run publishes: those of a finished backfill, those of dead
//! letters that were published, and old outbox rows (see [`crate::cleanup`]). A failure here never ends the run.

use std::time::Duration;

use outfall_core::fault::{Class, Fault};

use super::watch::Watch;
use crate::backfill::work_table;
use crate::cleanup::task::{self as cleanup, Goal};
use crate::dead_letters;

/// How often the status is read to see whether the backfill has finished.
const BACKFILL_POLL: Duration = Duration::from_secs(1);
/// The time between two passes over the dead letters, and before a failed deletion is tried again.
const INTERVAL: Duration = Duration::from_secs(10);

/// Does each job whenever it is due. It never returns.
pub async fn run(watch: &Watch) {
    tokio::join!(clear_backfill_when_done(watch), keep_clearing_dead_letters(watch), cleanup::run(watch));
}

/// Does each job once, at the end of a run that has reached the `goal` of `--until-caught-up`.
pub async fn run_once(watch: &Watch, goal: Goal) {
    let outcomes =
        [clear_backfill(watch).await, clear_dead_letters(watch).await, cleanup::clean(watch, goal).await];
    for fault in outcomes.into_iter().filter_map(Result::err) {
        tracing::warn!("{}", watch.connector.complete_fix(fault));
    }
}

async fn clear_backfill_when_done(watch: &Watch) {
    loop {
        tokio::time::sleep(BACKFILL_POLL).await;
        if watch.status.with(|status| status.backfill_remaining) == 0 {
            match clear_backfill(watch).await {
                Err(fault) if fault.class == Class::Retry => tokio::time::sleep(INTERVAL).await,
                _ => return,
            }
        }
    }
}

/// Deletes the published rows from the backfill's work table.
async fn clear_backfill(watch: &Watch) -> Result<(), Fault> {
    let done = watch.status.with(|status| status.backfill_done);
    if done == 0 {
        return Ok(());
    }
    work_table::clear(&watch.sessions.connect().await?, &watch.connector.postgres.slot, done).await
}

async fn keep_clearing_dead_letters(watch: &Watch) {
    loop {
        if let Err(fault) = clear_dead_letters(watch).await {
            tracing::debug!("{fault}");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Deletes the stored data of the dead letters and replays whose events the saved checkpoint covers.
async fn clear_dead_letters(watch: &Watch) -> Result<(), Fault> {
    let Some(durable) =
        watch.status.with(|status| status.durable.clone().filter(|_| status.uses_dead_letters))
    else {
        return Ok(());
    };
    let session = watch.sessions.connect().await?;
    let published_through = durable.as_ref().last_settled_position();
    dead_letters::store::clean_up_published(&session, &watch.connector.postgres.slot, published_through).await
}
