//! What the parts of a run know about the connector, and about the runs before this one.

use std::sync::Arc;

use outfall_core::event::Position;
use tokio_util::sync::CancellationToken;

use super::status::SharedStatus;
use crate::config::Connector;
use crate::kafka::TopicRules;

pub struct RunContext {
    pub connector: Arc<Connector>,
    pub status: SharedStatus,
    pub stop: CancellationToken,
    pub until_caught_up: bool,
    /// The event that the previous run could not get past. This run commits everything before it.
    pub barrier: Option<Position>,
    /// The rules that earlier runs have learned from the events that Kafka refused.
    pub rules: TopicRules,
}
