//! Feeds the window from Kafka. A record that the gate or a full window makes wait is put back.
//!
//! It has a thread of its own, since a rebalance must block until the running handlers are done.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use tokio::runtime::Runtime;

use super::crew::{Crew, Kind};
use super::window::Place;
use super::{BoxError, Options};
use crate::Event;
use crate::gate::{Decision, Gate};
use crate::subscription::{SEEK_TIMEOUT, is_final, only};

const TICK: Duration = Duration::from_millis(50);
/// Also the longest time between two polls while the window is full.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

struct Listener(Arc<Crew>);

pub struct Dispatcher {
    consumer: BaseConsumer<Listener>,
    gate: Gate,
    crew: Arc<Crew>,
    options: Options,
    /// With the offset that must first be sealed, if any.
    paused: HashMap<Place, Option<i64>>,
}

impl ClientContext for Listener {}

impl ConsumerContext for Listener {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Listener>, rebalance: &Rebalance<'_>) {
        let places = |list: &TopicPartitionList| {
            list.elements().iter().map(|one| (one.topic().to_owned(), one.partition())).collect::<Vec<_>>()
        };
        match rebalance {
            Rebalance::Assign(list) => self.0.assign(places(list)),
            Rebalance::Revoke(list) => store(consumer, self.0.revoke(&places(list))),
            Rebalance::Error(_) => store(consumer, self.0.revoke(&self.0.places(Duration::ZERO))),
        }
    }
}

impl Dispatcher {
    /// Blocks until the crew stops or the sandbox ends. Then it commits, and leaves the group.
    pub fn run(
        config: &ClientConfig,
        topics: &[String],
        gate: Gate,
        crew: Arc<Crew>,
        options: Options,
    ) -> Result<(), BoxError> {
        let consumer: BaseConsumer<Listener> = config.create_with_context(Listener(crew.clone()))?;
        consumer.subscribe(&Vec::from_iter(topics.iter().map(|topic| &**topic)))?;
        topics.iter().filter(|topic| !topic.starts_with('^')).for_each(|topic| gate.watch(topic));
        let mut dispatcher = Dispatcher { consumer, gate, crew, options, paused: HashMap::new() };
        let outcome = dispatcher.feed();
        let Dispatcher { consumer, crew, .. } = dispatcher;
        crew.stop();
        store(&consumer, crew.revoke(&crew.places(Duration::ZERO)));
        outcome
    }

    fn feed(&mut self) -> Result<(), BoxError> {
        let timer = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let [mut stored_at, mut swept_at, mut polled_at] = [Instant::now(); 3];
        while !self.crew.is_stopping() && !self.gate.has_ended() {
            let (has_room, now) = (self.crew.wait_for_room(TICK), Instant::now());
            if now - stored_at >= TICK {
                store(&self.consumer, self.crew.offsets());
                self.resume(has_room);
                stored_at = now;
            }
            if now - swept_at >= SWEEP_INTERVAL && self.options.needs_tables() {
                self.crew.add_chore(Default::default(), Default::default(), Kind::Sweep);
                swept_at = now;
            }
            if has_room || now - polled_at >= SWEEP_INTERVAL {
                polled_at = now;
                match self.consumer.poll(TICK).map(|polled| polled.map(|message| Event::from(&message))) {
                    Some(Ok(event)) => self.dispatch(event, has_room, &timer)?,
                    Some(Err(error)) if is_final(&error) => return Err(error.into()),
                    Some(Err(error)) => tracing::warn!("{error}"),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, event: Event, has_room: bool, timer: &Runtime) -> Result<(), BoxError> {
        let (Event { topic, partition, offset, .. }, members) = (&event, event.members());
        let decision = match has_room {
            true => {
                timer.block_on(self.gate.decide_patiently(topic, *partition, *offset, members.routing_key()))
            }
            false => Decision::Wait,
        };
        drop(members);
        match decision {
            Decision::Wait => {
                self.consumer.pause(&only(topic, *partition))?;
                self.consumer.seek(topic, *partition, Offset::Offset(*offset), SEEK_TIMEOUT)?;
                self.paused.insert((topic.clone(), *partition), has_room.then_some(*offset));
            }
            Decision::Process => self.crew.add(Kind::Handle, event),
            Decision::Skip if self.options.guard && event.header("sequence").is_some() => {
                self.crew.add(Kind::Pass, event)
            }
            Decision::Skip => self.crew.skip((event.topic, event.partition), event.offset),
        }
        Ok(())
    }

    fn resume(&mut self, has_room: bool) {
        if !self.paused.is_empty() {
            self.crew.disturb();
        }
        self.paused.retain(|(topic, partition), offset| {
            let may_go =
                has_room && offset.is_none_or(|offset| self.gate.is_sealed(topic, *partition, offset));
            !may_go || self.consumer.resume(&only(topic, *partition)).is_err()
        });
    }
}

fn store(consumer: &BaseConsumer<Listener>, offsets: BTreeMap<Place, i64>) {
    let mut list = TopicPartitionList::new();
    // It fails where a partition has been lost, and its new owner then has the records.
    let _ = offsets
        .iter()
        .try_for_each(|((topic, partition), offset)| {
            list.add_partition_offset(topic, *partition, Offset::Offset(*offset))
        })
        .and_then(|()| consumer.store_offsets(&list));
}
