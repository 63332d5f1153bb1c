//! Everything that talks to Kafka. Nothing here has heard of Postgres.

pub mod admin;
pub mod checkpoints;
mod consumer;
mod error;
mod failure;
pub mod groups;
mod native;
mod partitioner;
mod producer;
pub mod properties;
mod threads;
mod topics;

use std::collections::BTreeMap;

pub use consumer::{Consumer, Isolation, Range, Record, Scan};
pub use failure::Failure;
pub use partitioner::partition;
pub use producer::Producer;
pub use topics::missing_topic;

use crate::event::Secret;

#[derive(Clone, Debug)]
pub struct Settings {
    /// A comma list.
    pub brokers: String,
    pub delivery: Delivery,
    pub checkpoint_topic: String,
    pub transactional_id: String,
    /// `None`: Outfall creates no event topic.
    pub create_topics: Option<NewTopics>,
    /// librdkafka settings that have passed [`properties::check`], under the names that it returned.
    pub properties: BTreeMap<String, Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    ExactlyOnce,
    AtLeastOnce,
}

/// `None` leaves a figure to the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewTopics {
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
}
