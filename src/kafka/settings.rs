//! The `[kafka]` section of a connector file.

use std::collections::BTreeMap;

use outfall_core::capture::{Pattern, Template};

use super::token_source::TokenSource;
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::aws::Signer;

/// The user's librdkafka settings by canonical name. Each one has passed `properties::check`.
pub type Properties = BTreeMap<String, ReloadingSecret>;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The bootstrap servers, separated by commas.
    pub brokers: String,
    pub delivery: Delivery,
    pub checkpoint_topic: String,
    pub transactional_id: String,
    /// The topic in which the worker stores the connectors that were created through its API.
    pub connectors_topic: Option<String>,
    /// How to create a missing event topic that is in no topic group. With `None`, Outfall does not create it.
    pub create_topics: Option<NewTopics>,
    /// Exceptions to `create_topics`. The first group that matches a topic applies.
    pub topic_groups: Vec<TopicGroup>,
    /// The templates of all topics that an event can go to.
    pub event_topics: Vec<Template>,
    pub properties: Properties,
    /// Supplies the tokens, if the connector logs in with OAuth or with Amazon MSK's IAM.
    pub tokens: Option<TokenSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    ExactlyOnce,
    AtLeastOnce,
}

/// How to create a topic. A number that is `None` gets the broker's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NewTopics {
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: Vec<(String, String)>,
}

/// How to create the topics that match a pattern in `any_of`, and no pattern in `none_of`.
#[derive(Clone, Debug)]
pub struct TopicGroup {
    pub any_of: Vec<Pattern>,
    pub none_of: Vec<Pattern>,
    pub spec: NewTopics,
}

/// The start of a checkpoint topic's default name.
pub const CHECKPOINT_TOPIC_PREFIX: &str = "outfall.checkpoints.";
pub const DEFAULT_CONNECTORS_TOPIC: &str = "outfall.connectors";
/// The topics in which Kafka and a schema registry keep their own state.
const INTERNAL_TOPICS: [&str; 4] =
    ["__consumer_offsets", "__transaction_state", "__share_group_state", "_schemas"];

impl Settings {
    /// Signs the tokens, if the connector logs in to Amazon MSK with IAM.
    pub fn signer(&self) -> Option<&Signer> {
        match &self.tokens {
            Some(TokenSource::MskIam(signer)) => Some(signer),
            _ => None,
        }
    }

    /// Whether the topic holds the state of Outfall or of Kafka, which an event would corrupt.
    pub fn is_reserved(&self, topic: &str) -> bool {
        topic == self.checkpoint_topic
            || topic.starts_with(CHECKPOINT_TOPIC_PREFIX)
            || topic == DEFAULT_CONNECTORS_TOPIC
            || self.connectors_topic.as_deref() == Some(topic)
            || INTERNAL_TOPICS.contains(&topic)
    }

    /// How to create this event topic if it is missing. Returns `None` if Outfall does not create it.
    pub fn topic_spec(&self, topic: &str) -> Option<&NewTopics> {
        let matches_any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(topic));
        let group =
            self.topic_groups.iter().find(|group| matches_any(&group.any_of) && !matches_any(&group.none_of));
        group.map(|group| &group.spec).or(self.create_topics.as_ref())
    }

    #[cfg(test)]
    pub(super) fn for_test(brokers: &str, properties: &[(&str, &str)]) -> Settings {
        let property = |&(name, value): &(&str, &str)| (name.to_owned(), ReloadingSecret::fixed(value));
        Settings {
            brokers: brokers.to_owned(),
            delivery: Delivery::ExactlyOnce,
            checkpoint_topic: "checkpoints".into(),
            transactional_id: "test".into(),
            connectors_topic: None,
            create_topics: None,
            topic_groups: Vec::new(),
            event_topics: Vec::new(),
            properties: properties.iter().map(property).collect(),
            tokens: None,
        }
    }
}
