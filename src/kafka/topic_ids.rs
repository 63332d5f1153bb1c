//! The id that Kafka gives each topic. A topic that is deleted and created again has a new one.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::fault::Fault;
use rdkafka::client::Client;

use super::context::Context;
use super::ffi::{self, RawProducer};
use super::threads::Shared;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Looks ids up over a producer's connections.
#[derive(Clone)]
pub struct TopicIds(pub(super) Shared<RawProducer>);

impl TopicIds {
    /// By topic. It leaves out a topic that is absent or hidden, and every topic if the brokers do not
    /// answer or have no ids. The checkpoint keeps the old id, so a later look can still compare.
    pub async fn read(
        &self,
        topics: impl Iterator<Item = &String>,
    ) -> Result<BTreeMap<String, String>, Fault> {
        let topics = Vec::from_iter(topics.cloned());
        if topics.is_empty() {
            return Ok(BTreeMap::new());
        }
        self.0.call(move |native| describe(native.client(), &topics)).await
    }
}

fn describe(client: &Client<Context>, topics: &[String]) -> BTreeMap<String, String> {
    let descriptions = ffi::describe_topics(client, topics, LOOKUP_TIMEOUT).unwrap_or_default();
    descriptions.into_iter().filter_map(|(topic, description)| Some((topic, description.ok()?.id?))).collect()
}
