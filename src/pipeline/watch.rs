//! Checks regularly, while a run publishes, for changes that the stream does not show.
//!
//! For example, a table may have left the publication, a repair may be waiting for the slot, or a topic may have
//! been recreated. Postgres may also be shutting down while the reader waits for a full queue, and so does not
//! read its socket. The watch ends the run in each of these cases. It also refreshes the slot's state in the
//! connector's status.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{self, source_checks};
use outfall_core::fault::{Class, Code, Fault};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::catalog::Catalog;
use super::catalog::resolve::resolve_again;
use super::context::RunContext;
use super::describe;
use super::status::SharedStatus;
use crate::config::Connector;
use crate::kafka::TopicIds;
use crate::postgres::catalog::slot;
use crate::postgres::{Session, SessionFactory};
use crate::wal_messages::guard::new_key_fault;
use crate::wal_messages::signature::Keys;

/// The usual time between two checks.
const INTERVAL: Duration = Duration::from_secs(10);
/// The publisher counts as stalled once it has handled no batch for this long.
const STALLED_AFTER: Duration = Duration::from_secs(3);
/// The time between two checks while the publisher is stalled. Only the watch can notice a shutdown then.
const STALLED_INTERVAL: Duration = Duration::from_secs(1);

/// The longest time between two readings of the catalog. It has a few server settings, which change without a transaction.
const MAX_CATALOG_AGE: Duration = Duration::from_secs(120);

/// The facts that a check of the catalog depends on. While they stay the same, so does its result.
#[derive(PartialEq)]
struct CatalogInputs {
    /// The text of a Postgres snapshot, which changes whenever a transaction that has written anything ends.
    snapshot: String,
    checkpoint_revision: Option<u32>,
    is_caught_up: bool,
}

#[derive(Clone)]
pub struct Watch {
    pub connector: Arc<Connector>,
    pub status: SharedStatus,
    pub sessions: SessionFactory,
    /// The checkpoint that the run started from.
    pub checkpoint: Checkpoint,
    topic_ids: TopicIds,
    /// The keys with which the run verifies WAL messages.
    message_keys: Option<Keys>,
    /// Tells the reader which ordinary tables a migration has changed.
    outdated_tables: mpsc::Sender<Vec<u32>>,
}

impl Watch {
    pub fn new(
        context: &RunContext,
        sessions: SessionFactory,
        checkpoint: &Checkpoint,
        topic_ids: TopicIds,
        message_keys: Option<Keys>,
        outdated_tables: mpsc::Sender<Vec<u32>>,
    ) -> Watch {
        Watch {
            connector: context.connector.clone(),
            status: context.status.clone(),
            sessions,
            checkpoint: checkpoint.clone(),
            topic_ids,
            message_keys,
            outdated_tables,
        }
    }

    /// Checks until it finds a reason to end the run, and returns that reason.
    pub async fn run(&self) -> Fault {
        // A spawned task runs on the same thread as its connections, so its queries wake no other thread.
        let task = AbortOnDropHandle::new(tokio::spawn(self.clone().check_until_fault().in_current_span()));
        task.await.unwrap_or_else(|_| Fault::internal("the task that watches Postgres"))
    }

    /// Checks once before a run reports that it has caught up. The run may have been too short for any of the
    /// regular checks.
    pub async fn check_caught_up(&self) -> Result<(), Fault> {
        self.status.with(|status| status.is_caught_up = true);
        self.check(&self.sessions.connect().await?).await?;
        Ok(())
    }

    async fn check_until_fault(self) -> Fault {
        let mut checked_at = Instant::now();
        let mut last_passed = None;
        loop {
            let stalled_at = self.status.with(|status| status.active_at) + STALLED_AFTER;
            let due = stalled_at.clamp(checked_at + STALLED_INTERVAL, checked_at + INTERVAL);
            if Instant::now() < due {
                tokio::time::sleep_until(due.into()).await;
                continue;
            }
            checked_at = Instant::now();
            let outcome = match self.sessions.connect().await {
                Ok(session) => self.check_what_may_have_changed(&session, &mut last_passed).await,
                Err(fault) if Session::is_shutdown(&fault) => return fault,
                // A changed password or a full server does not harm a stream that is already open.
                Err(fault) => Err(Fault { class: Class::Retry, ..fault }),
            };
            match outcome {
                Err(fault) if fault.class == Class::NeedsPerson || fault.code == Code::Fenced => {
                    return fault;
                }
                outcome => self.report_failure(outcome.err()),
            }
        }
    }

    /// Shows in the status why the last check could not be done, or with `None` that it was done. It logs only
    /// when the checks begin to fail, and when they work again.
    fn report_failure(&self, failure: Option<Fault>) {
        let cause = failure.map(|fault| fault.cause);
        let earlier = self.status.with(|status| std::mem::replace(&mut status.watch_failure, cause.clone()));
        match (earlier, cause) {
            (None, Some(cause)) => tracing::warn!(
                "cannot check the publication and the tables: {cause}. Publishing continues, and the next successful check will find any change."
            ),
            (Some(_), None) => tracing::info!("checking the publication and the tables again"),
            _ => {}
        }
    }

    /// Reading the catalog is most of what an idle connector costs Postgres. So this skips it if nothing has been committed
    /// since `last_passed`.
    async fn check_what_may_have_changed(
        &self,
        session: &Session,
        last_passed: &mut Option<(Instant, CatalogInputs)>,
    ) -> Result<(), Fault> {
        let snapshot = session.query_one("read the catalog", "SELECT pg_current_snapshot()").await?.get(0)?;
        let inputs = self.status.with(|status| CatalogInputs {
            snapshot,
            checkpoint_revision: status.durable.as_ref().map(|durable| durable.as_ref().revision),
            is_caught_up: status.is_caught_up,
        });
        if last_passed
            .as_ref()
            .is_some_and(|(at, earlier)| *earlier == inputs && at.elapsed() < MAX_CATALOG_AGE)
        {
            self.check_slot(session).await?;
            return self.check_topics().await;
        }
        let catalog = self.check_for_restart(session).await?;
        let durable = self.status.with(|status| status.durable.clone());
        let is_settled =
            describe::outdated_tables(&catalog, durable.as_ref().map_or(&self.checkpoint, AsRef::as_ref))
                .is_empty();
        *last_passed = is_settled.then(|| (Instant::now(), inputs));
        Ok(())
    }

    /// Does [`Watch::check`], and also ends the run if the publication must be altered or the message key has
    /// changed. Only a start can handle those two.
    async fn check_for_restart(&self, session: &Session) -> Result<Catalog, Fault> {
        let catalog = self.check(session).await?;
        if catalog.plan_widening(session, &self.connector.postgres).await?.is_some() {
            return Err(Fault::new(
                Code::Fenced,
                "the publication no longer suits the outboxes",
                "The connector restarts, and updates the publication.",
            ));
        }
        if catalog.message_keys != self.message_keys {
            return Err(new_key_fault());
        }
        Ok(catalog)
    }

    /// Fails if a repair wants the slot, or if the tables, the publication or the topics have changed so that
    /// events could be missed. Returns the catalog that it has read.
    pub async fn check(&self, session: &Session) -> Result<Catalog, Fault> {
        self.check_slot(session).await?;
        if resolve_again(&self.connector, session).await?.is_some() {
            return Err(Fault::new(
                Code::Fenced,
                "the connector's sections select other tables now",
                "The connector restarts with those tables.",
            ));
        }
        let catalog = Catalog::for_stream(session, &self.connector).await?;
        let publication = catalog.publication.as_ref().map(|state| &state.publication);
        source_checks::check_tables(&self.checkpoint, publication, &catalog.tracked_sources())?;
        source_checks::check_publication_versions(&self.checkpoint, &catalog.publication_versions())?;

        let (durable, is_caught_up) =
            self.status.with(|status| (status.durable.clone(), status.is_caught_up));
        let latest = durable.as_ref().map_or(&self.checkpoint, AsRef::as_ref);
        let outdated = describe::outdated_tables(&catalog, latest);
        if !outdated.is_empty() {
            // If the reader has not taken the previous list yet, the next check finds these tables again.
            let _ = self.outdated_tables.try_send(outdated);
        }
        // Rows in a backlog may still have a column that was dropped later, and those are published first.
        if is_caught_up {
            catalog.check_columns(Some(latest))?;
        }
        self.check_topics().await?;
        Ok(catalog)
    }

    async fn check_slot(&self, session: &Session) -> Result<(), Fault> {
        let settings = &self.connector.postgres;
        let slot = slot::read(session, settings).await?;
        self.status.with(|status| status.slot = slot);
        if slot::is_under_repair(session, settings).await? {
            return Err(Fault::new(
                Code::Fenced,
                "`outfall recover` or `outfall drop` has asked for the slot",
                "This worker waits until that command has finished.",
            ));
        }
        Ok(())
    }

    async fn check_topics(&self) -> Result<(), Fault> {
        let durable = self.status.with(|status| status.durable.clone());
        let latest = durable.as_ref().map_or(&self.checkpoint, AsRef::as_ref);
        // A topic whose id the checkpoint lacks cannot be compared. The next start asks for that id again.
        let current_ids = self.topic_ids.read(latest.topic_ids.keys()).await?;
        delivery::check_topics(latest, &current_ids)
    }
}
