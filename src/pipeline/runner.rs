//! Starts the parts of a run. In these cases it starts the next run at once, without waiting:
//!
//! | How the run ended | What the next run does differently |
//! |---|---|
//! | The stream must be reopened | It also asks for the publication of the ordinary tables. |
//! | A table has come or gone, or is ready to join | It has the present tables as its sources. |
//! | The registry has the schema of a blocked table | It publishes the changes that have waited. |
//! | An event breaks a contract whose files have just changed | It has the changed contract. |
//! | Kafka rejected a batch | It sends smaller batches. |
//! | Kafka rejected an event that may become a dead letter | It stores that event, and does not send it. |
//! | Any other fault that is about one event | It commits what comes before that event, and then tries it again. |
//! | Such a fault is about a row of a first snapshot | The same, for the batch that has the row. |
//! | Kafka rejected a row that a query had read, and that may become a dead letter | It stores that row's key. |
//! | Kafka rejected any other record of a resync | It gives up that resync, and the table stays stale. |
//!
//! Every other fault goes to the worker's supervisor, which waits before it calls [`Runner::run`] again.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::event::Position;
use outfall_core::fault::{Class, Code, Fault, Reason};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::catalog::resolve::resolve_again;
use super::context::RunContext;
use super::crash::crash_point;
use super::publisher::{Publisher, PublisherEnd};
use super::reader::Reader;
use super::snapshot_barrier::SnapshotBarrier;
use super::start::{self, StartOutcome, Started, joins};
use super::status::SharedStatus;
use super::watch::Watch;
use super::{blocked_tables, contracts, heartbeat, maintenance, queue, repair_pause};
use crate::backfill::snapshot::Snapshots;
use crate::config::Connector;
use crate::dead_letters::publish::DeadLetterPublisher;
use crate::dead_letters::store::{DeadLetterWriter, KafkaRejection};
use crate::kafka::{Failure, TopicRules};
use crate::postgres::{LazySession, Session, SessionFactory};

/// How long a run that ends without a fault waits for Postgres to receive the last confirmed position.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_SILENCE_FACTOR: u32 = 64;

/// Starts a connector's runs one after another, and keeps what each run has learned for the next.
pub struct Runner {
    context: RunContext,
    /// The size of the producer's batches. It is lowered when Kafka rejects a batch as too large.
    batch_bytes: usize,
    /// Multiplies the time for which the stream may be silent. It doubles whenever a run times out without any
    /// progress, because Postgres can be silent for long while it decodes one huge transaction.
    silence_factor: u32,
    /// Set if the run that has just ended failed at an event from a table snapshot.
    snapshot_failure: Option<SnapshotBarrier>,
    /// The table whose resync the next run must give up, and why.
    failed_resync: Option<(u32, Fault)>,
    /// The previous run's dead-letter writer, and the factory for its connections.
    dead_letter_writer: Option<(DeadLetterWriter, SessionFactory)>,
}

/// Why a connector has ended, if it has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The connector was asked to stop.
    Stopped,
    /// Everything that `--until-caught-up` asks for is published.
    CaughtUp,
}

/// What follows a run that has not failed.
enum AfterRun {
    End(End),
    /// The stream has reached the LSN from which it must include another publication, or a table is ready to join or to
    /// catch up. Each takes a new run.
    ReopenStream,
}

impl Runner {
    pub fn new(
        connector: Arc<Connector>,
        status: SharedStatus,
        stop: CancellationToken,
        until_caught_up: bool,
    ) -> Runner {
        let batch_bytes = connector.kafka.batch_bytes();
        let context = RunContext {
            connector,
            status,
            stop,
            until_caught_up,
            has_started: false.into(),
            barrier: None,
            snapshot_barrier: None,
            rules: TopicRules::default(),
            table_warnings: Default::default(),
            older_writers: Default::default(),
            refused_keys: Default::default(),
        };
        Runner {
            context,
            batch_bytes,
            silence_factor: 1,
            snapshot_failure: None,
            failed_resync: None,
            dead_letter_writer: None,
        }
    }

    /// Runs the connector until it ends, or until it meets a fault that an immediate new run would not help.
    pub async fn run(&mut self) -> Result<End, Fault> {
        let mut batch_bytes = self.batch_bytes;
        let _follower = contracts::follow(&self.context.connector, &self.context.status);
        loop {
            match self.run_once(batch_bytes).await {
                Ok(AfterRun::End(end)) => return Ok(end),
                Ok(AfterRun::ReopenStream) => {}
                // Sending each record alone finds the one that Kafka rejects. It is slow, so it lasts only
                // until that record is found.
                Err(Failure::Batch { retry_bytes: 1 }) => batch_bytes = 1,
                Err(Failure::Batch { retry_bytes }) => {
                    tracing::warn!(
                        "Kafka refused a batch. Continuing with batches of at most {retry_bytes} bytes."
                    );
                    self.batch_bytes = retry_bytes;
                    batch_bytes = retry_bytes;
                }
                Err(Failure::Fault(Fault { reason: Reason::ContractsChanged, .. })) => {
                    let RunContext { connector, status, stop, .. } = &self.context;
                    match stop.run_until_cancelled(contracts::refresh(connector, status)).await {
                        Some(outcome) => outcome?,
                        None => return Ok(End::Stopped),
                    }
                }
                Err(failure) if self.record_refused_key(&failure).await? => batch_bytes = self.batch_bytes,
                Err(failure) if self.snapshot_failure.is_some() => self.handle_snapshot_failure(failure)?,
                Err(Failure::Fault(fault)) if self.have_tables_changed(&fault).await => {
                    tracing::info!("starting again, because the connector's tables have changed");
                }
                Err(failure) if self.record_rejection(&failure).await? => batch_bytes = self.batch_bytes,
                Err(failure) => {
                    let fault = self.context.connector.fault_for(failure);
                    // The barrier only ever moves to an earlier event, so these retries come to an end.
                    let is_before_barrier = fault.position.is_some_and(|position| {
                        self.context.barrier.is_none_or(|barrier| position < barrier)
                    });
                    if !is_before_barrier {
                        return Err(fault);
                    }
                    self.context.barrier = fault.position;
                }
            }
        }
    }

    /// Prepares the next run after a failure at an event from a table snapshot. Returns the fault if a first snapshot
    /// has failed there twice.
    fn handle_snapshot_failure(&mut self, failure: Failure) -> Result<(), Fault> {
        let fault = self.context.connector.fault_for(failure).without_position();
        match self.snapshot_failure.take() {
            Some(barrier) if barrier.is_resync => self.failed_resync = Some((barrier.oid, fault)),
            Some(barrier) if self.context.snapshot_barrier.replace(barrier).is_none() => {}
            _ => return Err(fault),
        }
        Ok(())
    }

    async fn run_once(&mut self, batch_bytes: usize) -> Result<AfterRun, Failure> {
        self.snapshot_failure = None;
        let stop = self.context.stop.clone();
        let start_outcome = tokio::select! {
            outcome = start::start(&mut self.context, batch_bytes) => outcome?,
            () = stop.cancelled() => return Ok(AfterRun::End(End::Stopped)),
        };
        let started = match start_outcome {
            StartOutcome::Started(started) => *started,
            StartOutcome::CaughtUp => return Ok(AfterRun::End(End::CaughtUp)),
        };
        let end = match self.publish(started).await {
            Err(Failure::Fault(fault)) if repair_pause::explains(&self.context.connector, &fault).await => {
                return Ok(AfterRun::ReopenStream);
            }
            outcome => outcome?,
        };
        Ok(match end {
            PublisherEnd::CaughtUp => AfterRun::End(End::CaughtUp),
            PublisherEnd::QueueClosed if stop.is_cancelled() => AfterRun::End(End::Stopped),
            PublisherEnd::QueueClosed => AfterRun::ReopenStream,
        })
    }

    /// Whether `fault` may come from a migration that has created, dropped or renamed an ordinary table since the run
    /// chose its sources. Any query of a start or a run can meet such a migration.
    async fn have_tables_changed(&mut self, fault: &Fault) -> bool {
        let connector = &self.context.connector;
        let may_be_outdated = fault.class == Class::NeedsPerson || fault.code == Code::Fenced;
        if !may_be_outdated || fault.position.is_some() || !connector.has_tables() {
            return false;
        }
        let Ok(session) = Session::connect(&connector.postgres.conninfo).await else { return false };
        let Ok(Some(current)) = resolve_again(connector, &session).await else { return false };
        // The next fault is compared with these tables, so each change causes only one new start.
        self.context.connector = Arc::new(current);
        true
    }

    /// Runs the reader, the publisher and the watch side by side, until one of them ends the run.
    async fn publish(&mut self, started: Started) -> Result<PublisherEnd, Failure> {
        let Started { mut stream, reporter, store, durable, decoder, dead_letter_writer, goal, sessions } =
            started;
        let checkpoint = durable.as_ref();
        self.context.refused_keys.retain(|(oid, _), _| {
            checkpoint.snapshots.iter().any(|snapshot| snapshot.oid == *oid)
                || checkpoint.descriptions.get(oid).is_some_and(|table| table.rereads.is_some())
        });
        let context = &self.context;
        stream.silence_limit *= self.silence_factor;
        stream.limit_rows_to(context.connector.max_row_bytes(checkpoint));
        self.dead_letter_writer = Some((dead_letter_writer.clone(), sessions.clone()));
        context.status.with(|status| {
            status.uses_dead_letters = false;
            status.blockages.clear();
        });

        let message_keys = decoder.messages.keys.clone();
        let (outdated_sender, outdated_tables) = tokio::sync::mpsc::channel(1);
        let topic_ids = store.producer.topic_ids();
        let watch =
            Watch::new(context, sessions.clone(), checkpoint, topic_ids, message_keys, outdated_sender);
        let (sender, receiver) = queue::channel();
        let reader = Reader {
            connector: context.connector.clone(),
            status: context.status.clone(),
            checkpoint: checkpoint.clone(),
            decoder,
            session: LazySession::new(sessions.clone()),
            dead_letters: DeadLetterPublisher::new(context, dead_letter_writer, checkpoint.clone()),
            snapshots: Snapshots::new(
                context.connector.clone(),
                context.status.clone(),
                sessions.clone(),
                checkpoint,
                self.failed_resync.take(),
            ),
            outdated_tables,
            queue: sender,
            stop: context.stop.clone(),
        };
        let waiting = || context.connector.selection.waiting.iter().map(|(table, _)| &table.cause);
        // The run has not caught up while a table waits that will join by itself.
        let goal = goal.filter(|_| waiting().all(|cause| cause.class == Class::NeedsPerson));
        let refusal = waiting().next().cloned();
        let reader_task =
            AbortOnDropHandle::new(tokio::spawn(reader.run(stream, sessions).in_current_span()));
        let _heartbeats = heartbeat::start(&context.connector, &context.status);
        let mut publisher = Publisher::new(context, store, durable, goal.map(|goal| goal.lsn), &reporter);

        let outcome = tokio::select! {
            biased;
            outcome = publisher.run(receiver) => outcome,
            fault = reporter.failure() => Err(fault.into()),
            fault = watch.run() => Err(fault.into()),
            () = joins::wait_for_any(context, &watch.sessions, &watch.checkpoint) => Ok(PublisherEnd::QueueClosed),
            () = blocked_tables::wait_for_any(&context.connector, &context.status) => Ok(PublisherEnd::QueueClosed),
            () = maintenance::run(&watch) => unreachable!("maintenance never ends"),
        };

        let has_confirmed = publisher.has_confirmed();
        self.context.barrier = publisher.barrier();
        self.context.snapshot_barrier = publisher.snapshot_barrier;
        self.snapshot_failure =
            outcome.as_ref().err().and_then(|failure| publisher.snapshot_barrier_for(failure));
        drop(publisher);
        if outcome.is_ok() {
            reporter.close();
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, reader_task).await;
        }
        if let (Ok(PublisherEnd::CaughtUp), Some(goal)) = (&outcome, goal) {
            watch.check_caught_up().await?;
            maintenance::run_once(&watch, goal).await;
            let blockage = self.context.status.with(|status| status.blockages.values().next().cloned());
            refusal.or(blockage.map(|blockage| blockage.fault)).map_or(Ok(()), Err)?;
        }
        if has_confirmed {
            self.silence_factor = 1;
        } else if let Err(Failure::Fault(Fault { reason: Reason::StreamSilent, .. })) = &outcome {
            self.silence_factor = (self.silence_factor * 2).min(MAX_SILENCE_FACTOR);
        }
        outcome
    }

    /// Makes the next run keep a row as a dead letter, if a query has read it, Kafka has rejected it and its section
    /// allows that. Returns `true` if the next run will therefore not send that row again.
    async fn record_refused_key(&mut self, failure: &Failure) -> Result<bool, Fault> {
        let Failure::Event { outbox: source, id: Some(key), position, why, rule, .. } = failure else {
            return Ok(false);
        };
        let (Some(barrier), Some((writer, sessions))) = (self.snapshot_failure, &self.dead_letter_writer)
        else {
            return Ok(false);
        };
        if !self.context.connector.source(*source).keeps_bad_rows() {
            return Ok(false);
        }
        if let Some((topic, rule)) = rule.as_deref() {
            self.context.rules.learn(topic, *rule, *position);
        }
        let rejection = KafkaRejection::Event { may_keep: false };
        let was_held = writer.record_rejection(&sessions.connect().await?, *position, why, rejection).await?;
        crash_point("after-refusal");
        let is_new = self.context.refused_keys.insert((barrier.oid, key.clone()), why.clone()).is_none();
        if was_held || is_new {
            self.context.snapshot_barrier = Some(barrier);
        }
        Ok(was_held || is_new)
    }

    /// Whether the event at `position`, which `failure` is about, has no row that a dead letter could keep.
    fn has_no_row(&self, failure: &Failure, position: Position) -> bool {
        let copies_messages = |source| {
            self.context.connector.source(source).outbox().is_some_and(|it| it.messages.copy.is_some())
        };
        position.is_boundary() || matches!(failure, Failure::Event { outbox, .. } if copies_messages(*outbox))
    }

    /// Records in Postgres that Kafka has rejected an event, if the connector uses dead letters. Returns `true`
    /// if the next run will therefore not send that event again.
    async fn record_rejection(&mut self, failure: &Failure) -> Result<bool, Fault> {
        let Some((writer, sessions)) = &self.dead_letter_writer else { return Ok(false) };
        if !self.context.status.with(|status| status.uses_dead_letters) {
            return Ok(false);
        }
        let (position, cause, rejection) = match failure {
            Failure::Event { position, .. } | Failure::Fault(Fault { position: Some(position), .. })
                if self.has_no_row(failure, *position) =>
            {
                return Ok(false);
            }
            Failure::Event { outbox, position, why, rule, .. } => {
                if let Some((topic, rule)) = rule.as_deref() {
                    self.context.rules.learn(topic, *rule, *position);
                }
                let may_keep = self.context.connector.source(*outbox).keeps_bad_rows();
                (position, why, KafkaRejection::Event { may_keep })
            }
            Failure::Fault(Fault {
                code: Code::Topic | Code::KafkaDenied,
                position: Some(position),
                cause,
                ..
            }) => (position, cause, KafkaRejection::Topic),
            _ => return Ok(false),
        };
        if !writer.record_rejection(&sessions.connect().await?, *position, cause, rejection).await? {
            return Ok(false);
        }
        crash_point("after-refusal");
        self.context.barrier = Some(*position);
        Ok(true)
    }
}
