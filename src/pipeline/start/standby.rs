//! Waits as a standby worker while another process has the slot. It polls Postgres, and writes nothing to Kafka.

use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use outfall_core::text::quoted;

use crate::pipeline::context::RunContext;
use crate::pipeline::signal::Signal;
use crate::pipeline::status::State;
use crate::postgres::Session;
use crate::postgres::catalog::slot::{self, SlotState};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The connection is replaced this often, because a smart shutdown of Postgres waits for every open connection.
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
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if Instant::now() >= reconnect_at {
            session = Session::connect(&settings.conninfo).await?;
            reconnect_at = Instant::now() + SESSION_LIFETIME;
        }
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
    }
}
