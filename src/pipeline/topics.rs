//! Finds the topics that a connector's events are in.

use std::collections::BTreeMap;

use outfall_core::capture::Template;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Consumer;
use crate::kafka::permission_probe::Access;
use crate::kafka::permissions::{Names, Operation, Permission, Resource};

/// Returns the existing topics that the connector could send an event to, each with its partition count.
///
/// `known` lists the topics that the connector has published to. They are needed if an outbox rewrites its topic
/// names, because those names need not match any template.
pub async fn event_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let mut topics = consumer.topics().await?;
    let is_rewritten = connector.outbox_sections().any(|outbox| outbox.transforms.renames_topics());
    topics.retain(|(topic, _)| {
        let is_internal = topic.starts_with("__") || connector.kafka.is_reserved(topic);
        let matches_template = connector.kafka.event_topics.iter().any(|template| template.matches(topic));
        !is_internal && (matches_template || (is_rewritten && known.contains(&topic)))
    });
    topics.sort();
    Ok(topics)
}

/// Invents a topic name that matches `template`, for checking permissions when no real topic is known.
pub fn example_topic(template: &Template) -> String {
    template.literals().join("outfall-check")
}

/// Like [`event_topics`], but fails if Kafka hides a topic for lack of permission. A command that reads the events
/// would otherwise mistake a hidden topic for an empty one.
pub async fn readable_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let visible = event_topics(connector, consumer, known).await?;
    // The topics that may be hidden, each with the names that a permission would have to cover.
    let mut maybe_hidden = BTreeMap::new();
    for topic in known {
        if !visible.iter().any(|(visible_topic, _)| visible_topic == *topic) {
            maybe_hidden.insert(topic.to_string(), Names::one(topic));
        }
    }
    for template in &connector.kafka.event_topics {
        if !visible.iter().any(|(topic, _)| template.matches(topic)) {
            maybe_hidden.insert(example_topic(template), Names::of(template));
        }
    }
    if maybe_hidden.is_empty() {
        return Ok(visible);
    }
    for (topic, access) in consumer.access(maybe_hidden.keys().cloned().collect()).await? {
        if let Some(names) = maybe_hidden.remove(&topic)
            && access == Access::Hidden
        {
            return Err(Permission::new(Operation::Read, Resource::Topic(names)).denied("read from Kafka"));
        }
    }
    Ok(visible)
}
