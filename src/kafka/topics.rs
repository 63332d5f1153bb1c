//! What the producer and the consumer have in common when they look up a topic.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::ffi::KafkaClient;
use super::shared::Shared;

pub const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns Kafka's answer: the count, `None` if the topic does not exist, or an error code.
pub async fn partition_count<T: KafkaClient>(
    client: &Shared<T>,
    topic: &str,
) -> Result<Result<Option<i32>, Kafka>, Fault> {
    let topic = topic.to_owned();
    client.call(move |client| client.client_ref().partition_count(&topic, METADATA_TIMEOUT)).await
}

pub fn missing_topic(topic: &str) -> Fault {
    Fault::new(
        Code::Topic,
        format!("the topic {} does not exist", quoted(topic)),
        "Create it, or let Outfall do so with `create_topics = { partitions = 6 }` under [kafka].",
    )
}
