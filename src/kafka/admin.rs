//! Making topics and reading their settings. Each call has a client of its own, as calls are rare.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::error::{Context, cannot_create, code_of, fault};
use super::threads::Shared;
use super::{NewTopics, Settings};
use crate::event::Fault;
use crate::event::text::quoted;

const TIMEOUT: Duration = Duration::from_secs(15);

fn connect(settings: &Settings) -> Result<(Shared<AdminClient<Context>>, AdminOptions), Fault> {
    let client = settings.client_config().create_with_context(Context::default()).map_err(cannot_create)?;
    Ok((
        Shared::new(client),
        AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT)),
    ))
}

/// It is no error if somebody else was quicker.
pub(super) async fn create_topic(
    settings: &Settings,
    name: &str,
    shape: NewTopics,
    config: &[(&str, &str)],
) -> Result<(), Fault> {
    let ((client, options), doing) = (connect(settings)?, format!("create the topic {}", quoted(name)));
    let replication = TopicReplication::Fixed(shape.replication_factor.unwrap_or(-1));
    let topic = NewTopic {
        config: config.to_vec(),
        ..NewTopic::new(name, shape.partitions.unwrap_or(-1), replication)
    };
    match client
        .create_topics([&topic], &options)
        .await
        .map_err(|error| fault(&doing, code_of(&error), ""))?
        .pop()
    {
        Some(Ok(_)) => tracing::info!("created the topic {}", quoted(name)),
        Some(Err((_, Kafka::TopicAlreadyExists))) | None => {}
        Some(Err((_, code))) => return Err(fault(&doing, code, "")),
    }
    Ok(())
}

/// Empty where they cannot be read, since no part of Outfall depends on that right.
pub async fn topic_settings(settings: &Settings, topic: &str) -> BTreeMap<String, String> {
    let Ok((client, options)) = connect(settings) else { return BTreeMap::new() };
    let described =
        client.describe_configs([&ResourceSpecifier::Topic(topic)], &options).await.unwrap_or_default();
    let entries = described.into_iter().flatten().flat_map(|resource| resource.entries);
    entries.filter_map(|entry| Some((entry.name, entry.value?))).collect()
}
