//! Looks at Postgres now and then while a run publishes, for what the stream does not tell: a table
//! that has left the publication, a repair that wants the slot, a shutdown behind a full socket.
//! It also keeps the slot's figures fresh, and empties the backfill's working table.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Connector, Runner, SharedStatus, Survey};
use crate::delivery;
use crate::event::{Checkpoint, Class, Code, Fault};
use crate::postgres::{Dialer, Session, backfill, slot};

const INTERVAL: Duration = Duration::from_secs(10);
/// While the publisher is stuck, nothing else would notice a shutdown.
const STALLED_INTERVAL: Duration = Duration::from_secs(1);
const STALLED_AFTER: Duration = Duration::from_secs(3);

pub struct Watch {
    connector: Arc<Connector>,
    status: SharedStatus,
    dialer: Dialer,
    checkpoint: Checkpoint,
}

impl Watch {
    pub fn new(runner: &Runner, dialer: Dialer, checkpoint: &Checkpoint) -> Watch {
        Watch {
            connector: runner.connector.clone(),
            status: runner.status.clone(),
            dialer,
            checkpoint: checkpoint.clone(),
        }
    }

    /// Goes on until it finds a reason to end the run.
    pub async fn run(&self) -> Fault {
        tokio::select! { fault = self.guard() => fault, () = self.tidy() => unreachable!("tidying never ends") }
    }

    async fn guard(&self) -> Fault {
        let mut looked_at = Instant::now();
        loop {
            tokio::time::sleep(STALLED_INTERVAL).await;
            if looked_at.elapsed() < INTERVAL
                && self.status.with(|status| status.active_at.elapsed()) < STALLED_AFTER
            {
                continue;
            }
            looked_at = Instant::now();
            let outcome = match self.dialer.connect().await {
                Ok(session) => self.look(&session).await,
                Err(fault) if Session::is_shutdown(&fault) => return fault,
                // A changed password or a full server does not harm a stream that is already open.
                Err(fault) => Err(Fault { class: Class::Retry, ..fault }),
            };
            match outcome {
                Err(fault) if fault.class == Class::NeedsPerson || fault.code == Code::Fenced => {
                    return fault;
                }
                Err(fault) => tracing::debug!("{fault}"),
                Ok(()) => {}
            }
        }
    }

    async fn look(&self, session: &Session) -> Result<(), Fault> {
        let settings = &self.connector.postgres;
        let slot = slot::read(session, settings).await?;
        self.status.with(|status| status.slot = slot);
        if slot::is_under_repair(session, settings).await? {
            return Err(Fault::new(
                Code::Fenced,
                "`outfall recover` or `outfall drop` has asked for the slot",
                "This instance waits until it is done.",
            ));
        }
        let survey = Survey::sound(session, &self.connector).await?;
        delivery::check_tables(
            &self.checkpoint,
            survey.publication.as_ref().map(|state| &state.publication),
            &survey.tracked(),
        )
    }

    async fn tidy(&self) {
        loop {
            tokio::time::sleep(STALLED_INTERVAL).await;
            if self.status.with(|status| status.backfill_remaining) == 0 {
                match self.clear_backfill().await {
                    Err(fault) if fault.class == Class::Retry => tokio::time::sleep(INTERVAL).await,
                    _ => std::future::pending().await,
                }
            }
        }
    }

    async fn clear_backfill(&self) -> Result<(), Fault> {
        match self.status.with(|status| status.backfill_done) {
            0 => Ok(()),
            done => backfill::clear(&self.dialer.connect().await?, &self.connector.postgres.slot, done).await,
        }
    }

    /// A run that is about to report "caught up" may have been too short for any look.
    pub async fn conclude(&self) -> Result<(), Fault> {
        self.look(&self.dialer.connect().await?).await?;
        let _ = self.clear_backfill().await;
        Ok(())
    }
}
