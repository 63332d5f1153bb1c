//! Everything that talks to Kafka. Nothing here has heard of Postgres.

pub mod admin;
pub mod checkpoints;
mod consumer;
mod context;
pub mod effective;
mod error;
mod failure;
pub mod groups;
mod login;
mod native;
mod partitioner;
pub mod probe;
mod producer;
pub mod properties;
pub mod rights;
pub mod security;
mod threads;
mod topics;

pub use consumer::{Consumer, Isolation, Range, Record, Scan};
pub use failure::Failure;
pub use partitioner::partition;
pub use producer::Producer;
pub use topics::missing_topic;

use crate::capture::Template;
use crate::credentials::aws::Signer;

#[derive(Clone, Debug)]
pub struct Settings {
    /// A comma list.
    pub brokers: String,
    pub delivery: Delivery,
    pub checkpoint_topic: String,
    pub transactional_id: String,
    /// `None`: Outfall creates no event topic.
    pub create_topics: Option<NewTopics>,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewTopics {
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
}
