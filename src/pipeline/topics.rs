//! Finds the topics that a connector's events are in.

use std::collections::BTreeMap;

use outfall_core::capture::Template;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Consumer;
use crate::kafka::permission_probe::Access;
use crate::kafka::permissions::{Names, Operation, Permission, Resource};

/// The topics that exist and that some row of the connector could be sent to, with their partition counts.
pub async fn event_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let (mut topics, is_rewritten) =
        (consumer.topics().await?, connector.outbox_sections().any(|outbox| outbox.rewrite.is_some()));
    topics.retain(|(topic, _)| {
        let is_internal = topic.starts_with("__") || connector.kafka.is_reserved(topic);
        !is_internal
            && (connector.kafka.event_topics.iter().any(|template| template.matches(topic))
                || (is_rewritten && known.contains(&topic)))
    });
    topics.sort();
    Ok(topics)
}

/// Fills a template, to ask about the topics of its form where none is known.
pub fn made_up_topic(template: &Template) -> String {
    template.literals().join("outfall-check")
}

/// As [`event_topics`], for a command that would take a topic that it may not see for an empty one.
/// `known` are topics that have been published to.
pub async fn readable_topics(
    connector: &Connector,
    consumer: &Consumer,
    known: &[&String],
) -> Result<Vec<(String, i32)>, Fault> {
    let visible = event_topics(connector, consumer, known).await?;
    let unseen = known.iter().filter(|topic| visible.iter().all(|(seen, _)| seen != **topic));
    let mut doubtful: BTreeMap<_, _> = unseen.map(|topic| (topic.to_string(), Names::one(topic))).collect();
    for template in &connector.kafka.event_topics {
        if !visible.iter().any(|(topic, _)| template.matches(topic)) {
            doubtful.insert(made_up_topic(template), Names::of(template));
        }
    }
    if !doubtful.is_empty() {
        let found = consumer.access(doubtful.keys().cloned().collect()).await?;
        if let Some(names) = found
            .iter()
            .find_map(|(topic, access)| doubtful.remove(topic).filter(|_| *access == Access::Hidden))
        {
            return Err(Permission::new(Operation::Read, Resource::Topic(names)).denied("read from Kafka"));
        }
    }
    Ok(visible)
}
