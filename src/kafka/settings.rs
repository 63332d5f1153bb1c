//! The `[kafka]` section of a connector file.

use outfall_core::capture::{Pattern, Template};

use super::properties;
use crate::support::credentials::aws::Signer;

#[derive(Clone, Debug)]
pub struct Settings {
    /// A comma list.
    pub brokers: String,
    pub delivery: Delivery,
    pub checkpoint_topic: String,
    pub transactional_id: String,
    /// Where the worker keeps the connectors that came through its API.
    pub connectors_topic: Option<String>,
    /// `None`: Outfall creates no event topic.
    pub create_topics: Option<NewTopics>,
    /// For the topics that are made otherwise. The first that fits counts.
    pub topic_groups: Vec<TopicGroup>,
    /// Every topic that an event can go to.
    pub event_topics: Vec<Template>,
    pub properties: properties::Properties,
    /// Makes the tokens of Amazon MSK's IAM login.
    pub signer: Option<Signer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    ExactlyOnce,
    AtLeastOnce,
}

/// `None` leaves a figure to the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NewTopics {
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct TopicGroup {
    pub any_of: Vec<Pattern>,
    pub none_of: Vec<Pattern>,
    pub shape: NewTopics,
}

/// Starts the default name of a checkpoint topic.
pub const CHECKPOINT_TOPIC_PREFIX: &str = "outfall.checkpoints.";
pub const DEFAULT_CONNECTORS_TOPIC: &str = "outfall.connectors";
/// Those of Kafka and of a schema registry.
const INTERNAL_TOPICS: [&str; 4] =
    ["__consumer_offsets", "__transaction_state", "__share_group_state", "_schemas"];

impl Settings {
    /// Whether the topic holds the state of Outfall or of Kafka, which an event would corrupt.
    pub fn is_reserved(&self, topic: &str) -> bool {
        topic == self.checkpoint_topic
            || topic.starts_with(CHECKPOINT_TOPIC_PREFIX)
            || topic == DEFAULT_CONNECTORS_TOPIC
            || self.connectors_topic.as_deref() == Some(topic)
            || INTERNAL_TOPICS.contains(&topic)
    }

    /// `None`: Outfall does not create it.
    pub fn shape_of(&self, topic: &str) -> Option<&NewTopics> {
        let is_among = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(topic));
        let group =
            self.topic_groups.iter().find(|group| is_among(&group.any_of) && !is_among(&group.none_of));
        group.map(|group| &group.shape).or(self.create_topics.as_ref())
    }
}
