//! Waits as a standby worker while another process has the slot. It writes nothing to Kafka.
//!
//! The standby sleeps on the holder's [lock](holder_lock). A holder without that lock, such as Debezium, an older Outfall or a
//! repair, is polled less and less often.

use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use outfall_core::text::quoted;

use crate::pipeline::context::RunContext;
use crate::pipeline::signal::Signal;
use crate::pipeline::status::State;
use crate::postgres::Session;
use crate::postgres::catalog::holder_lock;
use crate::postgres::catalog::slot::{self, SlotState};

/// Postgres frees a holder's lock a moment before its slot, so the first pause is short.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// With `--until-caught-up`, the holder's position is read this often.
const GOAL_PAUSE: Duration = Duration::from_millis(100);
/// A smart shutdown of Postgres waits for every open connection. A holder with the lock notices the shutdown, and wakes the
/// standby. Beside any other holder, the standby replaces its connection this often.
const SESSION_LIFETIME: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq)]
pub enum WaitEnd {
    SlotFree,
    /// The worker that holds the slot has confirmed the goal of `--until-caught-up`.
    GoalReached,
}

/// Whether another process holds the slot, is creating it, or is repairing the connector.
pub async fn is_slot_taken(
    context: &RunContext,
    session: &Session,
    slot: Option<&SlotState>,
) -> Result<bool, Fault> {
    let settings = &context.connector.postgres;
    let holder = match slot {
        Some(state) => state.holder,
        None => slot::creator_pid(session, settings).await?,
    };
    Ok(holder.is_some() || slot::is_under_repair(session, settings).await?)
}

/// Waits until the slot is free, or until its holder has confirmed `goal`.
pub async fn wait(context: &RunContext, mut session: Session, goal: Option<Lsn>) -> Result<WaitEnd, Fault> {
    let settings = &context.connector.postgres;
    let mut reconnect_at = Instant::now() + SESSION_LIFETIME;
    // An idle holder confirms only now and then, and hardly ever if its checkpoints are in Postgres. The ping
    // makes it confirm at once.
    if goal.is_some() {
        let _ = Signal::Ping.send(&session, &settings.slot).await;
    }
    let mut pause = MIN_PAUSE;
    loop {
        let slot = slot::read(&session, settings).await?;
        if !is_slot_taken(context, &session, slot.as_ref()).await? {
            return Ok(WaitEnd::SlotFree);
        }
        if let Some(goal) = goal
            && let Some(state) = &slot
            && state.holder.is_some()
            && state.slot.confirmed_lsn >= goal
        {
            return Ok(WaitEnd::GoalReached);
        }
        context.status.with(|status| {
            if status.state != State::Standby {
                tracing::info!("standing by: another process has the slot {}", quoted(&settings.slot));
            }
            status.enter(State::Standby);
            status.slot = slot;
        });

        let waiting_since = Instant::now();
        if goal.is_none() {
            holder_lock::wait(&session, settings).await;
        }
        if waiting_since.elapsed() >= holder_lock::MIN_WAIT {
            pause = MIN_PAUSE;
            continue;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(if goal.is_some() { GOAL_PAUSE } else { MAX_PAUSE });
        if Instant::now() >= reconnect_at {
            session = Session::connect(&settings.conninfo).await?;
            reconnect_at = Instant::now() + SESSION_LIFETIME;
        }
    }
}
