//! Reads `create_topics` and `topic_groups`, which say how Outfall creates the topics for events.

use std::collections::BTreeMap;

use outfall_core::capture::Pattern;

use crate::config::section::{Field, Section};
use crate::kafka::{NewTopics, TopicGroup};

const MAX_PARTITIONS: i32 = 100_000;
/// Kafka's protocol carries the replication factor in 16 bits.
const MAX_REPLICATION_FACTOR: i32 = i16::MAX as i32;

/// Reads `create_topics`, which is a table of settings, `true` for the broker's defaults, or `false`.
pub fn read_create_topics(field: &Field<'_>) -> Option<NewTopics> {
    if !field.is_section() {
        return field.boolean()?.then(NewTopics::default);
    }
    Some(read_topic_settings(field.section()?, &NewTopics::default()))
}

/// Reads one item of `topic_groups`. A setting that the group leaves out is taken from `defaults`.
pub fn read_topic_group(field: &Field<'_>, defaults: &NewTopics) -> Option<TopicGroup> {
    let mut section = field.section()?;
    let mut patterns =
        |key| section.get(key).and_then(|field| field.patterns(Pattern::new)).unwrap_or_default();
    let any_of = patterns("topics");
    let none_of = patterns("except");
    Some(TopicGroup { any_of, none_of, spec: read_topic_settings(section, defaults) })
}

fn read_topic_settings(mut section: Section<'_>, defaults: &NewTopics) -> NewTopics {
    let partitions = section.get("partitions").and_then(|field| field.count(MAX_PARTITIONS));
    let replication_factor =
        section.get("replication_factor").and_then(|field| field.count(MAX_REPLICATION_FACTOR));
    let mut config: BTreeMap<_, _> = defaults.config.iter().cloned().collect();
    for (name, field) in section.get("config").iter().flat_map(Field::leaves) {
        if let Some(value) = field.scalar() {
            config.insert(name, value);
        }
    }
    section.finish();
    NewTopics {
        partitions: partitions.or(defaults.partitions),
        replication_factor: replication_factor.or(defaults.replication_factor),
        config: config.into_iter().collect(),
    }
}
