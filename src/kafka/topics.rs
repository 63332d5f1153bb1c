//! What the brokers know about a topic.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::context::Context;
use super::error::code_of;

pub const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Blocks. `None`: the topic does not exist.
pub fn partition_count(client: &Client<Context>, topic: &str) -> Result<Option<i32>, Kafka> {
    let metadata = client.fetch_metadata(Some(topic), METADATA_TIMEOUT).map_err(|error| code_of(&error))?;
    let topic = metadata.topics().first().ok_or(Kafka::BadMessage)?;
    match topic.error().map(Kafka::from) {
        Some(Kafka::UnknownTopicOrPartition) => Ok(None),
        Some(code) => Err(code),
        None if topic.partitions().is_empty() => Err(Kafka::LeaderNotAvailable),
        None => Ok(Some(topic.partitions().len() as i32)),
    }
}

pub fn missing_topic(topic: &str) -> Fault {
    Fault::new(
        Code::Topic,
        format!("the topic {} does not exist", quoted(topic)),
        "Create it, or let Outfall do so with `create_topics = { partitions = 6 }` under [kafka].",
    )
}
