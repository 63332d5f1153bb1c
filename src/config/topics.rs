//! The keys that say how new topics are made.

use super::section::{Field, Section};
use crate::kafka::{NewTopics, TopicGroup};

pub fn new_topics(field: &Field<'_>) -> Option<NewTopics> {
    if !field.is_section() {
        return field.boolean()?.then(NewTopics::default);
    }
    Some(shape(field.section()?, &NewTopics::default()))
}

/// What a group does not say, it takes from `default`.
pub fn group(field: &Field<'_>, default: &NewTopics) -> Option<TopicGroup> {
    let mut section = field.section()?;
    let [any_of, none_of] = ["topics", "except"]
        .map(|key| section.get(key).and_then(|field| field.patterns(false)).unwrap_or_default());
    Some(TopicGroup { any_of, none_of, shape: shape(section, default) })
}

fn shape(mut section: Section<'_>, default: &NewTopics) -> NewTopics {
    let partitions = section.get("partitions").and_then(|field| field.count(100_000));
    let replication_factor = section.get("replication_factor").and_then(|field| field.count(i16::MAX.into()));
    let own = section
        .get("config")
        .iter()
        .flat_map(Field::leaves)
        .filter_map(|(name, field)| Some((name, field.scalar()?)))
        .collect::<Vec<_>>();
    let config: std::collections::BTreeMap<_, _> = default.config.iter().cloned().chain(own).collect();
    section.finish();
    NewTopics {
        partitions: partitions.or(default.partitions),
        replication_factor: replication_factor.or(default.replication_factor),
        config: config.into_iter().collect(),
    }
}
