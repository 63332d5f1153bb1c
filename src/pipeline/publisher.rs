//! Takes batches from the queue, hands their events to the producer, and does what the
//! [`Committer`] says. It decides nothing itself.

use std::time::{Duration, Instant, SystemTime};

use outfall_core::checkpoint::{Checkpoint, TopicPin};
use outfall_core::delivery::{CommitLimits, Committer, CommitterAction, CommitterInput, IdlePolicy};
use outfall_core::event::{Batch, BatchEntry, Event, Lsn, Mark, Position};
use outfall_core::fault::Fault;
use outfall_core::text::{counted, with_commas};

use super::checkpoint_store::{CheckpointStore, Durable};
use super::context::RunContext;
use super::crash::step;
use super::queue::{Item, Receiver};
use super::status::{SharedStatus, State, Status};
use super::traffic::Traffic;
use crate::config::CheckpointLocation;
use crate::kafka::{Failure, Producer};
use crate::postgres::Reporter;

const MIB: usize = 1024 * 1024;
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Publisher<'a> {
    committer: Committer<Durable>,
    store: CheckpointStore,
    reporter: &'a Reporter,
    status: SharedStatus,
    durable: Durable,
    goal: Option<Lsn>,
    barrier: Option<Position>,
    confirmed_lsn: Option<Lsn>,
    /// What has been sent since the last commit.
    events: u64,
    bytes: u64,
    /// When the rate was last worked out, and the count of events then.
    sample: (Instant, u64),
    traffic: Traffic,
    /// When its figures were last shown.
    traffic_shown_at: Option<Instant>,
}

impl<'a> Publisher<'a> {
    pub fn new(
        context: &RunContext,
        store: CheckpointStore,
        durable: Durable,
        goal: Option<Lsn>,
        reporter: &'a Reporter,
    ) -> Publisher<'a> {
        let checkpoint = durable.as_ref();
        let split_age = context.connector.kafka.transaction_timeout() / 3;
        let limits = CommitLimits {
            group_bytes: 32 * MIB,
            group_age: split_age.min(Duration::from_millis(500)),
            // It counts the group too, so a transaction of 64 MiB stays whole.
            split_bytes: 96 * MIB,
            split_age,
            idle: match context.connector.checkpoints {
                CheckpointLocation::Kafka => IdlePolicy::Every(Duration::from_secs(10)),
                CheckpointLocation::Postgres => IdlePolicy::AfterWalBytes(16 * MIB as u64),
            },
        };
        let barrier = context.barrier.filter(|barrier| !has_passed(checkpoint, *barrier));
        let published = context.status.with(|status| {
            status.follow_backfill(checkpoint);
            status.durable = Some(durable.clone());
            status.published_through.get_or_insert_with(SystemTime::now);
            // Until it is past the event that stopped the last run, the connector is as failed as it was.
            if barrier.is_none() || status.fault.is_none() {
                enter(status, checkpoint);
            }
            status.events_published
        });
        let (committer, status) = (Committer::new(durable.clone(), limits, goal), context.status.clone());
        let sample = (Instant::now(), published);
        Publisher {
            committer,
            store,
            reporter,
            status,
            durable,
            goal,
            barrier,
            confirmed_lsn: None,
            events: 0,
            bytes: 0,
            sample,
            traffic: Traffic::default(),
            traffic_shown_at: None,
        }
    }

    /// Whether the stream has been seen to work.
    pub fn has_confirmed(&self) -> bool {
        self.confirmed_lsn.is_some()
    }

    /// The barrier, unless it has been passed.
    pub fn barrier(&self) -> Option<Position> {
        self.barrier
    }

    pub async fn run(&mut self, queue: Receiver) -> Result<End, Failure> {
        let outcome = self.drain(queue).await;
        // An earlier event may be bad too, and the broker has yet to say so.
        if let Err(Failure::Event { position, .. } | Failure::Fault(Fault { position: Some(position), .. })) =
            &outcome
        {
            match self.store.producer.flush().await {
                Err(earlier @ Failure::Batch { .. }) if matches!(outcome, Err(Failure::Fault(_))) => {
                    return Err(earlier);
                }
                Err(earlier @ Failure::Event { position: at, .. }) if at < *position => return Err(earlier),
                _ => {}
            }
        }
        outcome
    }

    async fn drain(&mut self, mut queue: Receiver) -> Result<End, Failure> {
        while self.goal.is_none()
            || self.confirmed_lsn < self.goal
            || !self.durable.as_ref().snapshots.is_empty()
        {
            let item = match self.committer.deadline() {
                Some(deadline) => tokio::time::timeout_at(deadline.into(), queue.recv()).await,
                None => Ok(queue.recv().await),
            };
            match item {
                Err(_) => self.apply(Instant::now(), CommitterInput::Tick).await?,
                Ok(Some(Item::Batch(batch, room))) => {
                    self.publish(&batch).await?;
                    let caught_up = batch.caught_up;
                    drop((batch, room));
                    if caught_up && queue.is_empty() {
                        self.apply(Instant::now(), CommitterInput::CaughtUp).await?;
                    }
                    self.report(caught_up);
                    // Lets the watch and a stop have their turn under a backlog.
                    tokio::task::yield_now().await;
                }
                Ok(Some(Item::End)) => {
                    if !self.committer.would_split() {
                        self.apply(Instant::now(), CommitterInput::Flush).await?;
                    }
                    return Ok(End::Stopped);
                }
                Ok(Some(Item::Fault(fault))) => {
                    if fault.position.is_some() && !self.committer.would_split() {
                        self.apply(Instant::now(), CommitterInput::Flush).await?;
                    }
                    return Err(fault.into());
                }
                Ok(None) => return Err(Fault::internal("the task that reads from Postgres").into()),
            }
        }
        Ok(End::CaughtUp)
    }

    async fn publish(&mut self, batch: &Batch) -> Result<(), Failure> {
        let began = Instant::now();
        // Reading the clock for each entry would be costly, and only a flush takes long.
        let now = |store: &CheckpointStore| began.max(store.producer.flushed_at());
        self.store.producer.check().await?;
        self.committer.edit_next_checkpoint(|checkpoint| {
            batch.observations.iter().for_each(|note| checkpoint.record_observation(note))
        });
        if let Some(writes) = batch.dead_letter_writes {
            self.apply(began, CommitterInput::DeadLetterWrites(writes)).await?;
        }
        if let Some(progress) = batch.snapshot_progress.clone() {
            let mut bytes = 0;
            for event in batch.events() {
                bytes += self.send(event).await?;
            }
            self.apply(now(&self.store), CommitterInput::SnapshotRows { progress, bytes }).await?;
        }
        for entry in batch.entries().take_while(|_| batch.snapshot_progress.is_none()) {
            if self.barrier.is_some_and(|barrier| is_at(barrier, entry)) {
                self.apply(now(&self.store), CommitterInput::Flush).await?;
            }
            let input = match entry {
                BatchEntry::Mark(mark) => CommitterInput::Mark(mark),
                BatchEntry::Event(event) => {
                    CommitterInput::Event { position: event.position(), bytes: self.send(event).await? }
                }
            };
            self.apply(now(&self.store), input).await?;
        }
        if self.events > 0 {
            step("after-batch");
        }
        Ok(())
    }

    /// Returns the event's size.
    async fn send(&mut self, event: Event<'_>) -> Result<usize, Failure> {
        if let Some(pin) =
            send(&mut self.store.producer, event, self.durable.as_ref(), &mut self.traffic).await?
        {
            self.committer.edit_next_checkpoint(|checkpoint| checkpoint.pin_topic(pin));
        }
        (self.events, self.bytes) = (self.events + 1, self.bytes + event.size_bytes() as u64);
        Ok(event.size_bytes())
    }

    async fn apply(&mut self, now: Instant, input: CommitterInput<Durable>) -> Result<(), Failure> {
        self.committer.handle(now, input);
        while let Some(action) = self.committer.poll() {
            match action {
                CommitterAction::Commit(checkpoint) => {
                    self.durable = self.store.save(*checkpoint).await?;
                    self.committer.handle(Instant::now(), CommitterInput::Saved(self.durable.clone()));
                    self.count_commit();
                }
                CommitterAction::Confirm(durable) => {
                    self.reporter.confirm(durable.as_ref().lsn);
                    self.confirmed_lsn = Some(durable.as_ref().lsn);
                    step("after-confirm");
                }
            }
        }
        Ok(())
    }

    fn count_commit(&mut self) {
        let (checkpoint, events, bytes) =
            (self.durable.as_ref(), std::mem::take(&mut self.events), std::mem::take(&mut self.bytes));
        self.barrier.take_if(|barrier| has_passed(checkpoint, *barrier));
        self.status.with(|status| {
            status.events_published += events;
            status.bytes_published += bytes;
            status.commits += 1;
            status.active_at = Instant::now();
            status.durable = Some(self.durable.clone());
            status.follow_backfill(checkpoint);
            if let Some(last) = checkpoint.last_transaction.filter(|_| events > 0) {
                status.published_through =
                    Some(SystemTime::UNIX_EPOCH + Duration::from_micros(last.commit_time_us.max(0) as u64));
            }
            if self.barrier.is_none() || status.fault.is_none() {
                enter(status, checkpoint);
            }
        });
    }

    fn report(&mut self, caught_up: bool) {
        self.store.session.close_if_idle();
        self.status.with(|status| {
            status.active_at = Instant::now();
            status.is_caught_up = caught_up && self.events == 0;
            if status.is_caught_up {
                status.published_through = Some(SystemTime::now());
            }
            if self.traffic_shown_at.is_none_or(|at| at.elapsed() >= TRAFFIC_INTERVAL) {
                (status.hot_keys, status.skews) = (self.traffic.hot_keys(), self.traffic.skews());
                status.topics.extend(self.traffic.take_used_topics());
                self.traffic_shown_at = Some(Instant::now());
            }
            let (since, published) = self.sample;
            if since.elapsed() >= PROGRESS_INTERVAL {
                status.events_per_second =
                    (status.events_published - published) as f64 / since.elapsed().as_secs_f64();
                self.sample = (Instant::now(), status.events_published);
                log_progress(self.durable.as_ref());
            }
        });
    }
}

/// Sends one event. Returns its topic's pin if `checkpoint` has none yet.
pub async fn send(
    producer: &mut Producer,
    event: Event<'_>,
    checkpoint: &Checkpoint,
    traffic: &mut Traffic,
) -> Result<Option<TopicPin>, Failure> {
    let pin = producer.open_topic_of(event, &checkpoint.partitions).await?;
    let (partition, partitions) = producer.send(event).await?;
    traffic.count(event.topic(), event.key(), partition, partitions);
    Ok(pin)
}

/// Whether `entry` is the last point before `barrier` at which no transaction is cut in two.
fn is_at(barrier: Position, entry: BatchEntry<'_>) -> bool {
    match entry {
        BatchEntry::Mark(Mark::Begin(transaction)) => transaction.commit_lsn == barrier.commit_lsn,
        BatchEntry::Event(event) => barrier.is_backfill() && event.position() == barrier,
        BatchEntry::Mark(_) => false,
    }
}

fn has_passed(checkpoint: &Checkpoint, barrier: Position) -> bool {
    checkpoint.last_covered_position() >= barrier
}

fn enter(status: &mut Status, checkpoint: &Checkpoint) {
    match (status.state, checkpoint.old_rows_left()) {
        (State::Streaming, 0) | (State::Backfilling, 1..) => {}
        (_, 0) => {
            tracing::info!("streaming from {}", checkpoint.lsn);
            status.enter(State::Streaming);
        }
        (_, remaining) => {
            let about = if checkpoint.snapshots.is_empty() { "" } else { "about " };
            tracing::info!("backfill: {about}{} to publish", counted(remaining, "row"));
            status.enter(State::Backfilling);
        }
    }
}

fn log_progress(checkpoint: &Checkpoint) {
    let backfill = &checkpoint.backfill;
    if backfill.remaining() > 0 {
        tracing::info!(
            "backfill: {} published, {} to go",
            counted(backfill.done, "row"),
            with_commas(backfill.remaining())
        );
    } else if let Some(snapshot) = checkpoint.snapshots.first() {
        let (done, remaining) = (counted(snapshot.rows, "row"), with_commas(snapshot.remaining()));
        tracing::info!("snapshot of {}: {done} read, about {remaining} to go", snapshot.table);
    }
}

/// How a run ends well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Stopped,
    CaughtUp,
}
