//! Reads the ids that Kafka gives to topics. A topic that is deleted and created again gets a new id.

use std::collections::BTreeMap;
use std::time::Duration;

use outfall_core::fault::Fault;

use super::ffi::{KafkaClient, RawProducer};
use super::shared::Shared;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Looks up topic ids over a producer's connections.
#[derive(Clone)]
pub struct TopicIds(pub(super) Shared<RawProducer>);

impl TopicIds {
    /// Returns the ids by topic name.
    ///
    /// A topic that is absent or hidden is left out. So is every topic if the brokers do not answer, or have
    /// no ids. The checkpoint then keeps the old id, so a later look-up can still compare with it.
    pub async fn read(
        &self,
        topics: impl Iterator<Item = &String>,
    ) -> Result<BTreeMap<String, String>, Fault> {
        let topics = Vec::from_iter(topics.cloned());
        if topics.is_empty() {
            return Ok(BTreeMap::new());
        }
        let describe =
            move |client: &RawProducer| client.client_ref().describe_topics(&topics, LOOKUP_TIMEOUT);
        let descriptions = self.0.call(describe).await?.unwrap_or_default().into_iter();
        Ok(descriptions.filter_map(|(topic, description)| Some((topic, description.ok()?.id?))).collect())
    }
}
