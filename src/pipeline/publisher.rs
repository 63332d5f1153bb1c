//! Takes batches from the queue, and publishes their events to Kafka.
//!
//! The publisher hands each event to the producer, and reports every event and mark to the [`Committer`]. The
//! committer does no I/O. It decides when to commit to Kafka and when to confirm the slot, and the publisher
//! carries out those decisions in `Publisher::apply`.

use std::sync::Arc;
use std::time::Instant;

use outfall_core::checkpoint::{Checkpoint, TopicPin};
use outfall_core::delivery::{Committer, CommitterAction, CommitterInput};
use outfall_core::event::{Batch, BatchEntry, Event, Lsn, Mark, Position, SnapshotProgress};
use outfall_core::fault::Fault;

use super::checkpoint_store::{CheckpointStore, Durable};
use super::commit_limits::commit_limits;
use super::context::RunContext;
use super::crash::crash_point;
use super::progress::Progress;
use super::queue::{Item, Receiver};
use super::schema_changes;
use super::snapshot_barrier::{RecentBatches, SnapshotBarrier};
use super::traffic::Traffic;
use crate::config::Connector;
use crate::kafka::{Failure, Producer};
use crate::postgres::Reporter;

pub struct Publisher<'a> {
    connector: Arc<Connector>,
    committer: Committer<Durable>,
    store: CheckpointStore,
    reporter: &'a Reporter,
    /// The last checkpoint that was saved.
    durable: Durable,
    /// With `--until-caught-up`, the LSN at which the run ends.
    goal: Option<Lsn>,
    /// The last position that the checkpoint covered when the run started.
    started_at: Position,
    /// The position of the event at which the previous run failed, until a saved checkpoint covers it. See
    /// [`RunContext::barrier`].
    barrier: Option<Position>,
    /// See [`RunContext::snapshot_barrier`].
    pub snapshot_barrier: Option<SnapshotBarrier>,
    snapshot_batches: RecentBatches,
    /// The last LSN that this run has confirmed to Postgres.
    confirmed_lsn: Option<Lsn>,
    progress: Progress,
}

/// Why the publisher has ended, if it has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublisherEnd {
    /// The reader has closed the queue, because the run was asked to stop or the stream must be reopened.
    QueueClosed,
    /// Everything that `--until-caught-up` asks for is published.
    CaughtUp,
}

impl<'a> Publisher<'a> {
    pub fn new(
        context: &RunContext,
        store: CheckpointStore,
        durable: Durable,
        goal: Option<Lsn>,
        reporter: &'a Reporter,
    ) -> Publisher<'a> {
        let started_at = durable.as_ref().last_covered_position();
        let barrier = context.barrier.filter(|barrier| !has_passed(durable.as_ref(), *barrier, started_at));
        let snapshot_barrier =
            context.snapshot_barrier.filter(|barrier| !barrier.is_passed(durable.as_ref()));
        let has_barrier = barrier.is_some() || snapshot_barrier.is_some();
        let progress = Progress::start(context.status.clone(), &durable, has_barrier);
        let committer = Committer::new(durable.clone(), commit_limits(&context.connector, 0), goal);
        Publisher {
            connector: context.connector.clone(),
            committer,
            store,
            reporter,
            durable,
            goal,
            started_at,
            barrier,
            snapshot_barrier,
            snapshot_batches: RecentBatches::default(),
            confirmed_lsn: None,
            progress,
        }
    }

    /// Whether this run has confirmed any LSN, which shows that the stream works.
    pub fn has_confirmed(&self) -> bool {
        self.confirmed_lsn.is_some()
    }

    /// The barrier for the next run. `None` if there was none, or if this run has got past it.
    pub fn barrier(&self) -> Option<Position> {
        self.barrier
    }

    /// Returns the barrier for `failure`, if it is about an event from a table snapshot.
    pub fn snapshot_barrier_for(&self, failure: &Failure) -> Option<SnapshotBarrier> {
        self.snapshot_batches.barrier_for(position_of(failure)?)
    }

    /// Publishes until the queue closes or the goal is reached. If several events are bad, the failure is
    /// about the earliest one that is known.
    pub async fn run(&mut self, queue: Receiver) -> Result<PublisherEnd, Failure> {
        match self.drain(queue).await {
            Ok(end) => Ok(end),
            Err(failure) => Err(self.earliest_failure(failure).await),
        }
    }

    async fn drain(&mut self, mut queue: Receiver) -> Result<PublisherEnd, Failure> {
        while !self.has_reached_goal() {
            let received = match self.committer.deadline() {
                Some(deadline) => tokio::time::timeout_at(deadline.into(), queue.recv()).await,
                None => Ok(queue.recv().await),
            };
            let Ok(item) = received else {
                self.apply(Instant::now(), CommitterInput::Tick).await?;
                continue;
            };
            match item {
                Some(Item::Batch(batch, permit)) => {
                    self.publish(&batch).await?;
                    let caught_up = batch.caught_up;
                    // The reader can refill the queue during the commit.
                    drop(batch);
                    drop(permit);
                    if caught_up && queue.is_empty() {
                        self.apply(Instant::now(), CommitterInput::CaughtUp).await?;
                    }
                    self.store.session.close_if_idle();
                    self.progress.report_batch(&self.durable, caught_up);
                    // During a backlog the queue is never empty. Without this yield, the runner would not see a fault
                    // from the watch or the reporter.
                    tokio::task::yield_now().await;
                }
                Some(Item::End) => {
                    self.commit_unless_inside_transaction().await?;
                    return Ok(PublisherEnd::QueueClosed);
                }
                Some(Item::Fault(fault)) => {
                    // A fault with a position is about one event, so the events before that one are good.
                    if fault.position.is_some() {
                        self.commit_unless_inside_transaction().await?;
                    }
                    return Err(fault.into());
                }
                None => return Err(Fault::internal("the task that reads from Postgres").into()),
            }
        }
        Ok(PublisherEnd::CaughtUp)
    }

    /// The confirmed LSN does not show the rows that are still to be read from tables, so those are checked separately.
    fn has_reached_goal(&self) -> bool {
        self.goal.is_some_and(|goal| {
            self.confirmed_lsn >= self.goal && !self.durable.as_ref().has_rows_to_read(goal)
        })
    }

    /// Hands the batch's events to the producer, and commits wherever the committer says.
    async fn publish(&mut self, batch: &Batch) -> Result<(), Failure> {
        let began = Instant::now();
        self.store.producer.check().await?;
        self.snapshot_batches.add_reread(batch);
        match &batch.snapshot_progress {
            Some(progress) => self.publish_snapshot_rows(batch, progress, began).await?,
            None => self.publish_entries(batch, began).await?,
        }
        if self.progress.has_uncommitted_events() {
            crash_point("after-batch");
        }
        Ok(())
    }

    async fn publish_entries(&mut self, batch: &Batch, began: Instant) -> Result<(), Failure> {
        self.committer.edit_next_checkpoint(|checkpoint| {
            for observation in &batch.observations {
                schema_changes::log_observed(checkpoint, observation);
                checkpoint.record_observation(observation);
            }
        });
        if !batch.observations.is_empty() {
            self.apply(began, CommitterInput::Tick).await?;
        }
        if let Some(writes) = batch.dead_letter_writes {
            self.apply(began, CommitterInput::DeadLetterWrites(writes)).await?;
        }
        for entry in batch.entries() {
            if self.barrier.is_some_and(|barrier| is_last_boundary_before(barrier, entry)) {
                self.apply(self.coarse_now(began), CommitterInput::Flush).await?;
            }
            let input = match entry {
                BatchEntry::Mark(mark) => CommitterInput::Mark(mark),
                BatchEntry::Event(event) => {
                    let bytes = self.send(event).await?;
                    CommitterInput::Event { position: event.position(), bytes }
                }
            };
            self.apply(self.coarse_now(began), input).await?;
        }
        Ok(())
    }

    /// The rows of a snapshot must be committed with their progress, so they are reported all at once.
    async fn publish_snapshot_rows(
        &mut self,
        batch: &Batch,
        progress: &SnapshotProgress,
        began: Instant,
    ) -> Result<(), Failure> {
        if self.snapshot_barrier.is_some() {
            self.apply(began, CommitterInput::Flush).await?;
        }
        self.snapshot_batches.add(progress);
        if let Some(writes) = batch.dead_letter_writes {
            self.apply(began, CommitterInput::DeadLetterWrites(writes)).await?;
        }
        let mut bytes = 0;
        for event in batch.events() {
            bytes += self.send(event).await?;
        }
        let progress = Box::new(progress.clone());
        let rows = CommitterInput::SnapshotRows { progress, observations: batch.observations.clone(), bytes };
        self.apply(self.coarse_now(began), rows).await
    }

    /// Estimates the time, since reading the clock for every event would be costly. Within a batch only a
    /// flush takes long, and the producer records when it last flushed.
    fn coarse_now(&self, batch_began: Instant) -> Instant {
        batch_began.max(self.store.producer.flushed_at())
    }

    /// Hands one event to the producer, and returns the event's size in bytes.
    async fn send(&mut self, event: Event<'_>) -> Result<usize, Failure> {
        let producer = &mut self.store.producer;
        if let Some(pin) = send(producer, event, self.durable.as_ref(), &mut self.progress.traffic).await? {
            self.committer.edit_next_checkpoint(|checkpoint| checkpoint.pin_topic(pin));
        }
        let bytes = event.size_bytes();
        self.progress.count_event(event, bytes);
        Ok(bytes)
    }

    /// Passes `input` to the committer, and carries out the commits and confirmations that it asks for.
    async fn apply(&mut self, now: Instant, input: CommitterInput<Durable>) -> Result<(), Failure> {
        self.committer.handle(now, input);
        while let Some(action) = self.committer.poll() {
            match action {
                CommitterAction::Commit(checkpoint) => {
                    self.durable = self.store.save(*checkpoint).await?;
                    self.committer.limits =
                        commit_limits(&self.connector, self.store.producer.used_partitions());
                    self.committer.handle(Instant::now(), CommitterInput::Saved(self.durable.clone()));
                    self.barrier
                        .take_if(|barrier| has_passed(self.durable.as_ref(), *barrier, self.started_at));
                    self.snapshot_barrier.take_if(|barrier| barrier.is_passed(self.durable.as_ref()));
                    self.snapshot_batches.forget_committed();
                    let has_barrier = self.barrier.is_some() || self.snapshot_barrier.is_some();
                    self.progress.report_commit(&self.durable, has_barrier);
                }
                CommitterAction::Confirm(durable) => {
                    let lsn = durable.as_ref().lsn;
                    self.reporter.confirm_keeping(lsn, durable.as_ref().oldest_needed_lsn());
                    self.confirmed_lsn = Some(lsn);
                    crash_point("after-confirm");
                }
            }
        }
        Ok(())
    }

    /// Commits what has been sent, unless that would publish only a part of a Postgres transaction.
    async fn commit_unless_inside_transaction(&mut self) -> Result<(), Failure> {
        if !self.committer.would_split() {
            self.apply(Instant::now(), CommitterInput::Flush).await?;
        }
        Ok(())
    }

    /// If `failure` is about one event, the broker may be about to reject an earlier event too. This waits for
    /// the broker's outstanding answers, and returns the failure that must be handled first.
    async fn earliest_failure(&mut self, failure: Failure) -> Failure {
        let Some(position) = position_of(&failure) else { return failure };
        match self.store.producer.flush().await {
            Err(earlier @ Failure::Batch { .. }) if matches!(failure, Failure::Fault(_)) => earlier,
            Err(earlier @ Failure::Event { position: rejected, .. }) if rejected < position => earlier,
            _ => failure,
        }
    }
}

/// Hands one event to the producer, and counts it in `traffic`. If `checkpoint` has no pinned partition count
/// for the event's topic yet, this returns one, which the caller must add to its next checkpoint.
pub async fn send(
    producer: &mut Producer,
    event: Event<'_>,
    checkpoint: &Checkpoint,
    traffic: &mut Traffic,
) -> Result<Option<TopicPin>, Failure> {
    let pin = producer.open_topic_of(event, &checkpoint.partitions).await?;
    let (partition, partition_count) = producer.send(event).await?;
    traffic.count(event.topic(), event.key(), partition, partition_count);
    Ok(pin)
}

/// Whether `entry` is the last chance to commit before the event at `barrier` without splitting a Postgres
/// transaction. That entry is the `Begin` of the event's transaction, or in a backfill the event itself.
fn is_last_boundary_before(barrier: Position, entry: BatchEntry<'_>) -> bool {
    match entry {
        BatchEntry::Mark(Mark::Begin(transaction)) => transaction.commit_lsn == barrier.commit_lsn,
        BatchEntry::Event(event) => barrier.is_backfill() && event.position() == barrier,
        BatchEntry::Mark(_) => false,
    }
}

/// The position of the event that `failure` is about, if it is about one.
fn position_of(failure: &Failure) -> Option<Position> {
    match failure {
        Failure::Event { position, .. } => Some(*position),
        Failure::Fault(fault) => fault.position,
        Failure::Batch { .. } => None,
    }
}

/// The event at `barrier` may belong to a blocked table. Such a table has been tried again once the run is past its start.
fn has_passed(checkpoint: &Checkpoint, barrier: Position, started_at: Position) -> bool {
    let covered = checkpoint.last_covered_position();
    (if covered > started_at { covered } else { checkpoint.last_settled_position() }) >= barrier
}
