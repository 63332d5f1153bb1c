//! Looks at Postgres now and then while a run publishes, for what the stream does not tell: a table
//! that has left the publication, a repair that wants the slot, a shutdown behind a full socket.
//! It also keeps the slot's figures fresh, and does the chores: emptying working tables, and clean-up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{self, source_checks};
use outfall_core::fault::{Class, Code, Fault};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::catalog::Catalog;
use super::catalog::patterns::{self};
use super::context::RunContext;
use super::status::SharedStatus;
use crate::backfill::work_table;
use crate::cleanup::task;
use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::TopicIds;
use crate::postgres::catalog::slot;
use crate::postgres::{Session, SessionFactory};
use crate::wal_messages::signature::Keys;

const INTERVAL: Duration = Duration::from_secs(10);
/// While the publisher is stuck, nothing else would notice a shutdown.
const STALLED_INTERVAL: Duration = Duration::from_secs(1);
const STALLED_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Watch {
    pub connector: Arc<Connector>,
    pub status: SharedStatus,
    pub dialer: SessionFactory,
    pub checkpoint: Checkpoint,
    topic_ids: TopicIds,
    message_keys: Option<Keys>,
}

impl Watch {
    pub fn new(
        context: &RunContext,
        dialer: SessionFactory,
        checkpoint: &Checkpoint,
        topic_ids: TopicIds,
        message_keys: Option<Keys>,
    ) -> Watch {
        Watch {
            connector: context.connector.clone(),
            status: context.status.clone(),
            dialer,
            checkpoint: checkpoint.clone(),
            topic_ids,
            message_keys,
        }
    }

    /// Goes on until it finds a reason to end the run.
    pub async fn run(&self) -> Fault {
        let chores = async { tokio::join!(self.tidy(), self.tidy_letters(), task::keep_clean(self)) };
        // On the thread of its connections, a look wakes no other.
        let guard = AbortOnDropHandle::new(tokio::spawn(self.clone().guard().in_current_span()));
        tokio::select! {
            fault = guard => fault.unwrap_or_else(|_| Fault::internal("the task that watches Postgres")),
            _ = chores => unreachable!("chores never end"),
        }
    }

    async fn guard(self) -> Fault {
        let mut looked_at = Instant::now();
        loop {
            let stalled_at = self.status.with(|status| status.active_at) + STALLED_AFTER;
            let due = stalled_at.clamp(looked_at + STALLED_INTERVAL, looked_at + INTERVAL);
            if Instant::now() < due {
                tokio::time::sleep_until(due.into()).await;
                continue;
            }
            looked_at = Instant::now();
            let outcome = match self.dialer.connect().await {
                Ok(session) => self.look_for_restart(&session).await,
                Err(fault) if Session::is_shutdown(&fault) => return fault,
                // A changed password or a full server does not harm a stream that is already open.
                Err(fault) => Err(Fault { class: Class::Retry, ..fault }),
            };
            match outcome {
                Err(fault) if fault.class == Class::NeedsPerson || fault.code == Code::Fenced => {
                    return fault;
                }
                outcome => self.report_look(outcome.err()),
            }
        }
    }

    fn report_look(&self, failure: Option<Fault>) {
        let cause = failure.map(|fault| fault.cause);
        let earlier = self.status.with(|status| std::mem::replace(&mut status.watch_failure, cause.clone()));
        match (earlier, cause) {
            (None, Some(cause)) => tracing::warn!(
                "cannot check the publication and the tables: {cause}. Publishing goes on, and a change is found at the next check that works."
            ),
            (Some(_), None) => tracing::info!("checking the publication and the tables again"),
            _ => {}
        }
    }

    /// Does [`Watch::look`], and also ends the run if the publication needs a change or the message key is new.
    /// Only a start applies those.
    async fn look_for_restart(&self, session: &Session) -> Result<(), Fault> {
        let survey = self.look(session).await?;
        let cause = if survey.plan_widening(session, &self.connector.postgres).await?.is_some() {
            "the publication no longer suits the outboxes"
        } else if survey.message_keys != self.message_keys {
            "outfall.message_key has a new key"
        } else {
            return Ok(());
        };
        Err(Fault::new(Code::Fenced, cause, "The connector starts again, and follows the change."))
    }

    pub async fn look(&self, session: &Session) -> Result<Catalog, Fault> {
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
        if self.connector.has_patterns() {
            let names = |it: &Connector| {
                (
                    Vec::from_iter(it.sources().map(|feed| feed.target().to_string())),
                    it.skipped_tables.clone(),
                )
            };
            if names(&patterns::resolve_in(&self.connector, session).await?) != names(&self.connector) {
                return Err(Fault::new(
                    Code::Fenced,
                    "other tables match the connector's patterns now",
                    "It starts again with them.",
                ));
            }
        }
        let survey = Catalog::for_stream(session, &self.connector).await?;
        source_checks::check_tables(
            &self.checkpoint,
            survey.publication.as_ref().map(|state| &state.publication),
            &survey.tracked(),
        )?;
        source_checks::check_publication_versions(&self.checkpoint, &survey.publication_versions())?;
        let (durable, is_caught_up) =
            self.status.with(|status| (status.durable.clone(), status.is_caught_up));
        let latest = durable.as_ref().map_or(&self.checkpoint, AsRef::as_ref);
        if is_caught_up {
            survey.check_columns(Some(latest))?;
        }
        // Without a topic's id there is nothing to compare. The next start asks for it again.
        delivery::check_topics(latest, &self.topic_ids.read(latest.topic_ids.keys()).await?)?;
        Ok(survey)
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

    async fn tidy_letters(&self) {
        loop {
            if let Err(fault) = self.clear_letters().await {
                tracing::debug!("{fault}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn clear_letters(&self) -> Result<(), Fault> {
        match self.status.with(|status| status.durable.clone().filter(|_| status.uses_letters)) {
            Some(durable) => {
                dead_letters::store::tidy(
                    &self.dialer.connect().await?,
                    &self.connector.postgres.slot,
                    durable.as_ref().last_covered_position(),
                )
                .await
            }
            None => Ok(()),
        }
    }

    async fn clear_backfill(&self) -> Result<(), Fault> {
        match self.status.with(|status| status.backfill_done) {
            0 => Ok(()),
            done => {
                work_table::clear(&self.dialer.connect().await?, &self.connector.postgres.slot, done).await
            }
        }
    }

    /// A run that is about to report "caught up" may have been too short for any look.
    pub async fn conclude(&self, goal: task::Goal) -> Result<(), Fault> {
        self.status.with(|status| status.is_caught_up = true);
        self.look(&self.dialer.connect().await?).await?;
        for outcome in
            [self.clear_backfill().await, self.clear_letters().await, task::clean(self, goal).await]
        {
            outcome.unwrap_or_else(|fault| tracing::warn!("{}", fault.for_file(&self.connector.file)));
        }
        Ok(())
    }
}
