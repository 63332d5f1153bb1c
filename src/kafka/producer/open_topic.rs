//! Prepares a topic for its first record: looks it up, creates it if allowed, and pins its partition count.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outfall_core::checkpoint::TopicPin;
use outfall_core::event::Event;
use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::failure::{Failure, PUBLISHING};
use super::first_request::PartitionQueue;
use super::state::{OpenTopic, Producer};
use super::topic_rules::Rule;
use crate::kafka::client_config::Isolation;
use crate::kafka::consumer::Consumer;
use crate::kafka::permission_probe::{self, Access};
use crate::kafka::permissions::{Operation, Permission, Resource};
use crate::kafka::settings::NewTopics;
use crate::kafka::{admin, topics};

const MAX_TOPICS: usize = 4096;
/// How long a new topic may take to appear on every broker.
const NEW_TOPIC_TIMEOUT: Duration = Duration::from_secs(10);
const NEW_TOPIC_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Producer {
    /// Opens the event's topic, unless it is open already.
    ///
    /// `pins` has the pinned partition count of each topic that the connector has written to before.
    /// If the event's topic is not among them, this returns its new pin, which the caller must save.
    pub async fn open_topic_of(
        &mut self,
        event: Event<'_>,
        pins: &BTreeMap<String, i32>,
    ) -> Result<Option<TopicPin>, Failure> {
        if self.topics.get(event.topic()).is_some_and(|open| open.accepts_events) {
            return Ok(None);
        }
        let topic = String::from_utf8_lossy(event.topic()).into_owned();
        if self.settings.is_reserved(&topic) {
            return Err(Failure::breaks_rule(event, Rule::Reserved));
        }
        let pinned = pins.get(&topic).copied();
        let partitions = self.open_event_topic(&topic, pinned).await.map_err(|fault| match fault.class {
            Class::NeedsPerson => fault.offer_dead_letter(event.position()),
            Class::Retry => fault,
        })?;
        if pinned.is_some() {
            return Ok(None);
        }
        let id = self.topic_ids().read([&topic].into_iter()).await?.remove(&topic);
        Ok(Some(TopicPin { topic, partitions, id }))
    }

    /// Returns the number of partitions that keys are spread over: `pinned`, or else all that the topic has.
    async fn open_event_topic(&mut self, name: &str, pinned: Option<i32>) -> Result<i32, Fault> {
        // If a topic that was written to is gone, so are its events. Creating it again would hide that loss.
        let spec = if pinned.is_some() { None } else { self.settings.topic_spec(name) };
        let Some(actual) = self.find_or_create_topic(name, spec, &[]).await? else {
            return Err(match pinned {
                Some(pinned) => deleted_topic(name, pinned),
                None => topics::missing_topic(name),
            });
        };
        let count = pinned.unwrap_or(actual);
        let topic = quoted(name);
        if actual < count {
            let cause = format!(
                "the topic {topic} has {actual} partitions, but its keys are spread over {count}, so it was deleted and created again"
            );
            return Err(Fault::new(Code::Topic, cause, format!("Raise its partition count to {count}.")));
        }
        if actual > count {
            tracing::warn!(
                "the topic {topic} has grown to {actual} partitions. Outfall uses only the first {count}, so that no key moves. \
                 To use them all, run `outfall repartition FILE --topic {topic}`."
            );
        }
        self.register_topic(name, count)?;
        Ok(count)
    }

    pub(in crate::kafka) fn has_topic(&self, topic: &[u8]) -> bool {
        self.topics.contains_key(topic)
    }

    /// Adds a topic that is known to exist to the open topics.
    pub(in crate::kafka) fn register_topic(&mut self, name: &str, partitions: i32) -> Result<(), Fault> {
        let Some(handle) = self.client.open_topic(name).filter(|_| self.topics.len() < MAX_TOPICS) else {
            let cause = format!(
                "the topic {} is one more than the {MAX_TOPICS} that a connector may write to",
                quoted(name)
            );
            return Err(Fault::new(Code::Topic, cause, "Build `topic` from a column with fewer values."));
        };
        let topic = OpenTopic {
            handle,
            partitions: vec![PartitionQueue::new(Instant::now()); partitions.max(1) as usize],
            accepts_events: !self.settings.is_reserved(name),
            cached_limits: None,
        };
        self.topics.insert(name.into(), topic);
        Ok(())
    }

    /// Returns the topic's partition count, or `None` if it does not exist.
    /// If there is a `spec`, a missing topic is created first, as [`admin::create_topic`] does.
    pub(in crate::kafka) async fn find_or_create_topic(
        &self,
        name: &str,
        spec: Option<&NewTopics>,
        optional_config: &[(&str, &str)],
    ) -> Result<Option<i32>, Fault> {
        let started_at = Instant::now();
        let broker_creates_topics = self.settings.broker_creates_topics();
        // The producer's own look-up would make the broker create the topic, with the broker's defaults.
        if let Some(spec) = spec
            && broker_creates_topics
            && !self.topic_exists(name).await?
        {
            admin::create_topic(&self.settings, name, spec, optional_config).await?;
        }
        // This is set once the topic is expected to appear.
        let mut deadline = None;
        loop {
            let is_waiting = deadline.is_some();
            match (topics::partition_count(&self.client, name).await?, spec) {
                (Ok(None), Some(spec)) if !is_waiting => {
                    admin::create_topic(&self.settings, name, spec, optional_config).await?;
                }
                (Ok(None), _) if !is_waiting && !broker_creates_topics => return Ok(None),
                (Ok(None) | Err(Kafka::LeaderNotAvailable), _)
                    if deadline.is_none_or(|deadline| Instant::now() < deadline) =>
                {
                    tokio::time::sleep(NEW_TOPIC_POLL_INTERVAL).await;
                }
                (Ok(count), _) => return Ok(count),
                // A broker enforces a quota by not reading from a connection that has sent records.
                (Err(Kafka::OperationTimedOut), _)
                    if !self.topics.is_empty()
                        && started_at.elapsed() < self.settings.transaction_timeout() / 2 =>
                {
                    continue;
                }
                (Err(Kafka::TopicAuthorizationFailed), _) => return Err(self.lookup_denied(name).await?),
                (Err(code), _) => {
                    self.client.drain();
                    return Err(self.fault(&format!("look up the topic {}", quoted(name)), code, ""));
                }
            }
            deadline.get_or_insert(Instant::now() + NEW_TOPIC_TIMEOUT);
        }
    }

    /// Asks through a consumer, whose look-up never creates a topic.
    async fn topic_exists(&self, name: &str) -> Result<bool, Fault> {
        let consumer = Consumer::connect(&self.settings, Isolation::Uncommitted).await?;
        Ok(consumer.partition_count(name).await?.is_some())
    }

    /// The fault that names the permission which a denied look-up lacked. That is Create if the look-up
    /// would have made the broker create the topic, and otherwise Write.
    async fn lookup_denied(&self, name: &str) -> Result<Fault, Fault> {
        let found = permission_probe::topic_access(&self.client, vec![name.to_owned()]).await?;
        let is_absent = found.is_ok_and(|found| found.iter().any(|(_, access)| *access == Access::Absent));
        let would_create = is_absent && self.settings.broker_creates_topics();
        let operation = if would_create { Operation::Create } else { Operation::Write };
        Ok(Permission::new(operation, Resource::topic(name)).denied(PUBLISHING))
    }
}

fn deleted_topic(name: &str, partitions: i32) -> Fault {
    let fix = format!("First create it with {partitions} partitions. {}", Fault::GAP_FIX);
    Fault::new(Code::Topic, format!("the topic {} has been deleted", quoted(name)), fix)
}
