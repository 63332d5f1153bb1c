//! Polls Kafka, adds each record to the work queue, and stores the offsets of finished records.
//!
//! If the gate cannot decide yet or the window is full, the dispatcher seeks back to the record and pauses
//! its partition. It has its own thread, because a rebalance must block until the running handlers return.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use tokio::runtime::Runtime;

use super::error::BoxError;
use super::options::Options;
use super::window::{Lane, PartitionId};
use super::work_queue::{TaskKind, WorkQueue};
use crate::event::Event;
use crate::gate::{Decision, Gate};
use crate::subscription::{SEEK_TIMEOUT, is_fatal, single_partition, watch_topics};

const TICK: Duration = Duration::from_millis(50);
/// How often a sweep is queued. It is also the time between polls while the window is full, which keep the
/// consumer in its group.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

struct RebalanceListener(Arc<WorkQueue>);

pub struct Dispatcher {
    consumer: BaseConsumer<RebalanceListener>,
    gate: Gate,
    work_queue: Arc<WorkQueue>,
    options: Options,
    paused: HashMap<PartitionId, PausedUntil>,
}

/// What a paused partition is waiting for.
enum PausedUntil {
    /// The window has room.
    Room,
    /// The window has room, and the gate can decide on the record at this offset.
    Sealed(i64),
}

impl ClientContext for RebalanceListener {}

impl ConsumerContext for RebalanceListener {
    fn pre_rebalance(&self, consumer: &BaseConsumer<RebalanceListener>, rebalance: &Rebalance<'_>) {
        let partition_ids = |list: &TopicPartitionList| {
            list.elements()
                .iter()
                .map(|element| (element.topic().to_owned(), element.partition()))
                .collect::<Vec<_>>()
        };
        match rebalance {
            Rebalance::Assign(list) => self.0.assign(partition_ids(list)),
            Rebalance::Revoke(list) => store_offsets(consumer, self.0.revoke(&partition_ids(list))),
            Rebalance::Error(_) => store_offsets(consumer, self.0.revoke_all()),
        }
    }
}

impl Dispatcher {
    /// Blocks until the queue is stopped or the sandbox ends. It then commits the offsets and leaves the
    /// group.
    pub fn run(
        config: &ClientConfig,
        topics: &[String],
        gate: Gate,
        work_queue: Arc<WorkQueue>,
        options: Options,
    ) -> Result<(), BoxError> {
        let consumer: BaseConsumer<RebalanceListener> =
            config.create_with_context(RebalanceListener(work_queue.clone()))?;
        let topics: Vec<&str> = topics.iter().map(String::as_str).collect();
        consumer.subscribe(&topics)?;
        watch_topics(&gate, &topics);
        let mut dispatcher = Dispatcher { consumer, gate, work_queue, options, paused: HashMap::new() };
        let outcome = dispatcher.poll_loop();
        let Dispatcher { consumer, work_queue, .. } = dispatcher;
        work_queue.stop();
        store_offsets(&consumer, work_queue.revoke_all());
        outcome
    }

    fn poll_loop(&mut self) -> Result<(), BoxError> {
        let timer = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let mut stored_at = Instant::now();
        let mut swept_at = stored_at;
        let mut polled_at = stored_at;
        while !self.work_queue.is_stopping() && !self.gate.has_ended() {
            let has_room = self.work_queue.wait_for_room(TICK);
            let now = Instant::now();
            if now - stored_at >= TICK {
                store_offsets(&self.consumer, self.work_queue.offsets());
                self.resume(has_room);
                stored_at = now;
            }
            if now - swept_at >= SWEEP_INTERVAL && self.options.needs_database() {
                // A sweep has no partition or entity. The empty lane keeps two sweeps from overlapping.
                self.work_queue.add_if_lane_idle(PartitionId::default(), Lane::default(), TaskKind::Sweep);
                swept_at = now;
            }
            if has_room || now - polled_at >= SWEEP_INTERVAL {
                polled_at = now;
                match self.consumer.poll(TICK).map(|polled| polled.map(|message| Event::from(&message))) {
                    Some(Ok(event)) => self.dispatch(event, has_room, &timer)?,
                    Some(Err(error)) if is_fatal(&error) => return Err(error.into()),
                    Some(Err(error)) => tracing::warn!("{error}"),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, event: Event, has_room: bool, timer: &Runtime) -> Result<(), BoxError> {
        let Event { topic, partition, offset, .. } = &event;
        let decision = if has_room {
            let members = event.members();
            timer.block_on(self.gate.decide_patiently(topic, *partition, *offset, members.routing_key()))
        } else {
            Decision::Wait
        };
        match decision {
            Decision::Wait => {
                self.consumer.pause(&single_partition(topic, *partition))?;
                self.consumer.seek(topic, *partition, Offset::Offset(*offset), SEEK_TIMEOUT)?;
                let until = if has_room { PausedUntil::Sealed(*offset) } else { PausedUntil::Room };
                self.paused.insert((topic.clone(), *partition), until);
            }
            Decision::Process => self.work_queue.add(TaskKind::Handle, event),
            Decision::Skip if self.options.guard && event.header("sequence").is_some() => {
                self.work_queue.add(TaskKind::Pass, event)
            }
            Decision::Skip => self.work_queue.skip((event.topic, event.partition), event.offset),
        }
        Ok(())
    }

    fn resume(&mut self, has_room: bool) {
        if !self.paused.is_empty() {
            self.work_queue.restart_gap_timers();
        }
        if !has_room {
            return;
        }
        self.paused.retain(|(topic, partition), until| {
            let may_resume = match until {
                PausedUntil::Room => true,
                PausedUntil::Sealed(offset) => self.gate.is_sealed(topic, *partition, *offset),
            };
            let is_resumed = may_resume && self.consumer.resume(&single_partition(topic, *partition)).is_ok();
            !is_resumed
        });
    }
}

/// Stores the offsets for librdkafka's next automatic commit.
fn store_offsets(consumer: &BaseConsumer<RebalanceListener>, offsets: BTreeMap<PartitionId, i64>) {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in &offsets {
        if list.add_partition_offset(topic, *partition, Offset::Offset(*offset)).is_err() {
            return;
        }
    }
    // This fails if a partition was lost. Its new owner then receives the records again.
    let _ = consumer.store_offsets(&list);
}
