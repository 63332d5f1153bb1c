//! Keeps a client in a consumer group, so that the group's coordinator assigns it partitions. It reads none of them.

use std::collections::BTreeSet;
use std::time::Duration;

use outfall_core::fault::Fault;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::client_config::Isolation;
use super::context::Context;
use super::error::code_of;
use super::login;
use super::permissions::{Operation, Permission, Resource};
use super::settings::Settings;
use super::shared::Shared;

const POLL_TIMEOUT: Duration = Duration::from_millis(200);
const PROPERTIES: [(&str, &str); 7] = [
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
    ("session.timeout.ms", "10000"),
    ("heartbeat.interval.ms", "1000"),
    ("max.poll.interval.ms", "30000"),
    ("topic.metadata.refresh.interval.ms", "30000"),
    ("auto.offset.reset", "latest"),
];

pub struct Membership {
    client: Shared<BaseConsumer<Context>>,
    group: String,
    topics: BTreeSet<String>,
    /// How many partitions were assigned when they were last paused.
    paused_count: usize,
}

impl Membership {
    /// `member` is the name by which the group's description shows this client.
    pub async fn connect(settings: &Settings, group: &str, member: &str) -> Result<Membership, Fault> {
        let configure = || {
            let mut config = settings.consumer_config(Isolation::Uncommitted);
            for (name, value) in PROPERTIES.into_iter().chain([("group.id", group), ("client.id", member)]) {
                config.set(name, value);
            }
            config
        };
        let client = login::connect(settings, configure).await?;
        Ok(Membership { client, group: group.to_owned(), topics: BTreeSet::new(), paused_count: 0 })
    }

    /// Asks for a share of these topics, which must exist. Without any topic, the client leaves the group.
    pub async fn subscribe(&mut self, topics: &BTreeSet<String>) -> Result<(), Fault> {
        if self.topics == *topics {
            return Ok(());
        }
        let names = topics.clone();
        let subscribe = move |consumer: &BaseConsumer<Context>| {
            if names.is_empty() {
                consumer.unsubscribe();
                return Ok(());
            }
            consumer.subscribe(&Vec::from_iter(names.iter().map(String::as_str)))
        };
        let outcome = self.client.call(subscribe).await?;
        outcome
            .map_err(|error| self.client.context().fault("join the workers' group", code_of(&error), ""))?;
        self.topics.clone_from(topics);
        Ok(())
    }

    /// Takes part in any rebalance for a moment. Returns how many partitions the client has.
    pub async fn poll(&mut self) -> Result<usize, Fault> {
        let paused_count = self.paused_count;
        let poll = move |consumer: &BaseConsumer<Context>| {
            let event =
                consumer.poll(POLL_TIMEOUT).map(|event| event.map(drop).map_err(|error| code_of(&error)));
            let assignment = consumer.assignment().unwrap_or_default();
            if event == Some(Ok(())) || assignment.count() != paused_count {
                let _ = consumer.pause(&assignment);
            }
            (event, assignment.count())
        };
        let event;
        (event, self.paused_count) = self.client.call(poll).await?;
        match event {
            Some(Err(Kafka::GroupAuthorizationFailed)) => {
                Err(Permission::new(Operation::Read, Resource::group(&self.group))
                    .denied("join the workers' group"))
            }
            Some(Err(
                code @ (Kafka::InconsistentGroupProtocol | Kafka::InvalidSessionTimeout | Kafka::Fatal),
            )) => Err(self.client.context().fault("join the workers' group", code, "")),
            // librdkafka recovers from the other errors by itself.
            _ => Ok(self.paused_count),
        }
    }

    /// Leaves the group, so that the others need not wait for this member's session to expire.
    pub async fn leave(mut self) -> Result<(), Fault> {
        if self.topics.is_empty() {
            return Ok(());
        }
        self.subscribe(&BTreeSet::new()).await?;
        while self.poll().await? > 0 {}
        Ok(())
    }
}
