//! Runs a connector, and starts a new run at once when a failure has an automatic answer.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::{Code, Fault, Reason};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::catalog::patterns::resolve;
use super::context::RunContext;
use super::crash::step;
use super::publisher::{self, End};
use super::start::protocol;
use super::status::SharedStatus;
use super::{queue, reader, watch};
use crate::backfill::snapshot;
use crate::config::Connector;
use crate::dead_letters::publish;
use crate::dead_letters::store::{DeadLetterWriter, KafkaRejection};
use crate::kafka::{Failure, TopicRules};
use crate::postgres::{LazySession, SessionFactory};

/// How long a stop waits for Postgres to take the last position.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

/// A connector's runs, one after another, and what each leaves to the next.
pub struct Runner {
    context: RunContext,
    /// Falls when a topic takes less.
    batch_bytes: usize,
    /// Doubles while Postgres keeps falling silent, since decoding one huge transaction can do that.
    patience: u32,
    /// With which the last run wrote its dead letters.
    writer: Option<(DeadLetterWriter, SessionFactory)>,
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
            barrier: None,
            rules: TopicRules::default(),
        };
        Runner { context, batch_bytes, patience: 1, writer: None }
    }

    pub async fn run(&mut self) -> Result<End, Fault> {
        let mut batch_bytes = self.batch_bytes;
        loop {
            let fault = match self.attempt(batch_bytes).await {
                // It has come to where the stream must be asked for anew.
                Ok(End::Stopped) if !self.context.stop.is_cancelled() => continue,
                Ok(end) => return Ok(end),
                // Single records are for finding the one to blame, and only until it is found.
                Err(Failure::Batch { retry_bytes: 1 }) => {
                    batch_bytes = 1;
                    continue;
                }
                Err(Failure::Batch { retry_bytes }) => {
                    tracing::warn!(
                        "Kafka refused a batch. Going on with batches of at most {retry_bytes} bytes."
                    );
                    (self.batch_bytes, batch_bytes) = (retry_bytes, retry_bytes);
                    continue;
                }
                Err(failure) if self.set_aside(&failure).await? => {
                    batch_bytes = self.batch_bytes;
                    continue;
                }
                Err(failure) => self.context.connector.fault_for(failure),
            };
            // Going round again only for an earlier event is what makes this end.
            let is_earlier = fault
                .position
                .is_some_and(|position| self.context.barrier.is_none_or(|barrier| position < barrier));
            if !is_earlier {
                return Err(fault);
            }
            self.context.barrier = fault.position;
        }
    }

    /// Has the next run keep an event that Kafka refused, where that is wanted. Returns whether it will.
    async fn set_aside(&mut self, failure: &Failure) -> Result<bool, Fault> {
        let Some((writer, dialer)) =
            self.writer.as_ref().filter(|_| self.context.status.with(|status| status.uses_letters))
        else {
            return Ok(false);
        };
        let (position, cause, refusal) = match failure {
            Failure::Event { outbox, position, why, rule, .. } => {
                if let Some((topic, rule)) = rule.as_deref() {
                    self.context.rules.learn(topic, *rule, *position);
                }
                let Some(outbox) = self.context.connector.source(*outbox).outbox() else { return Ok(false) };
                (position, why, KafkaRejection::Event { may_keep: outbox.keeps_bad_rows })
            }
            Failure::Fault(Fault {
                code: Code::Topic | Code::KafkaDenied,
                position: Some(position),
                cause,
                ..
            }) => (position, cause, KafkaRejection::Topic),
            _ => return Ok(false),
        };
        if !writer.refuse(&dialer.connect().await?, *position, cause, refusal).await? {
            return Ok(false);
        }
        step("after-refusal");
        self.context.barrier = Some(*position);
        Ok(true)
    }

    async fn attempt(&mut self, batch_bytes: usize) -> Result<End, Failure> {
        let stop = self.context.stop.clone();
        let start = async {
            let resolved = resolve(&self.context.connector).await?;
            if resolved.skipped_tables != self.context.connector.skipped_tables {
                resolved.skipped_table_warnings().for_each(|omission| tracing::warn!("{omission}"));
            }
            self.context.connector = resolved;
            protocol::start(&self.context, batch_bytes).await
        };
        let started = tokio::select! {
            started = start => started?,
            () = stop.cancelled() => return Ok(End::Stopped),
        };
        let Some(protocol::Started { mut stream, reporter, store, durable, decoder, writer, goal, dialer }) =
            started
        else {
            return Ok(End::CaughtUp);
        };
        let (connector, checkpoint, (queue, receiver)) =
            (self.context.connector.clone(), durable.as_ref().clone(), queue::channel());
        stream.silence_limit *= self.patience;
        stream.limit_rows_to(connector.max_row_bytes(&checkpoint));
        self.writer = Some((writer.clone(), dialer.clone()));
        self.context.status.with(|status| status.uses_letters = false);
        let (topic_ids, keys) = (store.producer.topic_ids(), decoder.messages.keys.clone());
        let watch = watch::Watch::new(&self.context, dialer.clone(), &checkpoint, topic_ids, keys);
        let letters = publish::DeadLetterPublisher::new(&self.context, writer, checkpoint.clone());
        let snapshots = snapshot::Snapshots::new(connector.clone(), dialer.clone(), &checkpoint);
        let reader = reader::Reader {
            status: self.context.status.clone(),
            connector,
            checkpoint,
            decoder,
            session: LazySession::new(dialer.clone()),
            letters,
            snapshots,
            queue,
            stop: self.context.stop.clone(),
        };
        let reader = AbortOnDropHandle::new(tokio::spawn(reader.run(stream, dialer).in_current_span()));
        let mut publisher =
            publisher::Publisher::new(&self.context, store, durable, goal.map(|goal| goal.lsn), &reporter);
        let outcome = tokio::select! {
            biased;
            outcome = publisher.run(receiver) => outcome,
            fault = reporter.failure() => Err(fault.into()),
            fault = watch.run() => Err(fault.into()),
        };
        let has_confirmed = publisher.has_confirmed();
        self.context.barrier = publisher.barrier();
        drop(publisher);
        if outcome.is_ok() {
            reporter.close();
            let _ = tokio::time::timeout(GOODBYE_TIMEOUT, reader).await;
        }
        if let (Ok(End::CaughtUp), Some(goal)) = (&outcome, goal) {
            watch.conclude(goal).await?;
        }
        self.patience = match &outcome {
            _ if has_confirmed => 1,
            Err(Failure::Fault(Fault { reason: Reason::StreamSilent, .. })) => (self.patience * 2).min(64),
            _ => self.patience,
        };
        outcome
    }
}
