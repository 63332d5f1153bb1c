//! What a worker knows about its fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;

use crate::config::{CheckpointLocation, Connector};
use crate::kafka;

pub struct Fleet {
    pub cluster: kafka::Settings,
    /// The name of the consumer group, which is also that of the config topic.
    pub group: String,
    /// This process's name in the group. Unlike a worker's id, it is unique.
    pub instance: String,
    pub join_state: watch::Sender<JoinState>,
    /// The checkpoint topics of the connectors that this worker offers to own.
    pub offered_topics: watch::Sender<BTreeSet<String>>,
}

/// This worker's place in the group.
#[derive(Clone, Debug, PartialEq)]
pub enum JoinState {
    /// The worker has just started, and has seen no assignment yet.
    Joining,
    Member(Arc<Roster>),
    /// The worker may not join, or the group has not answered for a long time.
    Alone,
}

#[derive(Debug, Default, PartialEq)]
pub struct Roster {
    /// The instance of each member.
    pub members: BTreeSet<String>,
    /// The member that has each topic.
    pub owners: BTreeMap<String, String>,
}

impl Fleet {
    pub fn new(cluster: &kafka::Settings, group: &str, worker_id: &str) -> Fleet {
        Fleet {
            cluster: cluster.clone(),
            group: group.to_owned(),
            instance: format!("{worker_id}-{:016x}", fastrand::u64(..)),
            join_state: watch::Sender::new(JoinState::Joining),
            offered_topics: watch::Sender::default(),
        }
    }

    /// Whether the group can assign the connector, which needs a checkpoint topic on the worker's brokers.
    pub fn can_assign(&self, connector: &Connector) -> bool {
        connector.checkpoints == CheckpointLocation::Kafka && connector.kafka.brokers == self.cluster.brokers
    }

    pub fn roster(&self) -> Option<Arc<Roster>> {
        match &*self.join_state.borrow() {
            JoinState::Member(roster) => Some(roster.clone()),
            JoinState::Joining | JoinState::Alone => None,
        }
    }
}
