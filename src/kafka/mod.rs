//! Everything that talks to Kafka. Nothing here has heard of Postgres.

pub mod admin;
pub mod checkpoint_topic;
mod consumer;
mod context;
pub mod effective_settings;
mod error;
mod ffi;
pub mod groups;
mod login;
pub mod permission_probe;
pub mod permissions;
mod producer;
pub mod properties;
mod scan;
pub mod security;
mod settings;
mod threads;
mod topic_ids;
mod topic_limits;
mod topics;

pub use consumer::{Consumer, Isolation, Range, Record};
pub use producer::Producer;
pub use producer::failure::Failure;
pub use producer::partitioner::partition;
pub use producer::topic_rules::TopicRules;
pub use scan::Scan;
pub use settings::{
    CHECKPOINT_TOPIC_PREFIX, DEFAULT_CONNECTORS_TOPIC, Delivery, NewTopics, Settings, TopicGroup,
};
pub use topic_ids::TopicIds;
pub use topics::missing_topic;
