//! A worker and its list of connectors, which the reconcilers and the HTTP handlers share.

use std::sync::Arc;

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use serde::Serialize;
use tokio::sync::{Notify, watch};

use super::config_topic::ConfigTopic;
use super::fleet::state::Fleet;
use super::shared_state::SharedState;
use crate::config::{self, Connector, Environment, Loaded, WorkerDefaults};
use crate::debezium;
use crate::debezium::config::ConnectConfig;
use crate::pipeline::{SharedStatus, State};

pub struct Worker {
    /// The name by which the API and other workers know this worker.
    pub id: String,
    pub defaults: WorkerDefaults,
    /// `None` if the worker shares nothing and runs only its files, as it does without brokers of its own.
    pub config_topic: Option<ConfigTopic>,
    /// Set whenever there is a config topic.
    pub(super) fleet: Option<Fleet>,
    pub file_problems: watch::Sender<Vec<FileProblem>>,
    members: watch::Sender<Vec<Member>>,
}

/// Why one of the worker's files is not in force.
#[derive(Clone, PartialEq, Serialize)]
pub struct FileProblem {
    #[serde(flatten)]
    pub fault: Fault,
    /// Whether a connector goes on with an earlier version of the file.
    pub has_earlier_version: bool,
}

/// One connector in a worker's list. Clones share the status, the duty and the restart signal.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    /// `false` if the connector was created through the API.
    pub is_from_file: bool,
    /// `None` if the config came through the API, and this worker has not loaded it yet or cannot load it.
    pub connector: Option<Arc<Connector>>,
    pub status: SharedStatus,
    /// Notify this to restart the connector on this worker only.
    pub restart: Arc<Notify>,
    pub(super) duty: watch::Sender<Duty>,
}

/// What the fleet wants this worker to do about a connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    Undecided,
    /// Publish, or wait for the slot.
    Try,
    /// Leave the connector to other workers.
    Rest,
}

impl Member {
    pub(super) fn duty(&self) -> Duty {
        *self.duty.borrow()
    }

    pub(super) fn assign(&self, duty: Duty) {
        if self.duty() == duty {
            return;
        }
        // A resting worker shows as a standby, and the others must not take that to mean that it waits for the slot.
        self.status.with(|status| {
            if duty == Duty::Try && status.state == State::Standby {
                status.enter(State::Starting);
            }
            self.duty.send_replace(duty);
        });
    }
}

impl Worker {
    /// With `shared_topic`, the worker shares its connectors through that topic of its own cluster, if it has one.
    pub fn new(
        id: String,
        connectors: Vec<Connector>,
        defaults: WorkerDefaults,
        shared_topic: Option<&str>,
    ) -> Arc<Worker> {
        let sharing = defaults.cluster.as_ref().zip(shared_topic);
        let worker = Worker {
            config_topic: sharing.map(|(cluster, topic)| ConfigTopic::open(cluster, topic)),
            fleet: sharing.map(|(cluster, topic)| Fleet::new(cluster, topic, &id)),
            id,
            defaults,
            file_problems: watch::Sender::default(),
            members: watch::Sender::default(),
        };
        for connector in connectors {
            worker.add_member(connector.name.clone(), Some(connector));
        }
        Arc::new(worker)
    }

    pub fn members(&self) -> Vec<Member> {
        self.members.borrow().clone()
    }

    pub fn member(&self, name: &str) -> Option<Member> {
        self.members.borrow().iter().find(|member| member.name == name).cloned()
    }

    /// Wakes when a member is added, replaced or removed.
    pub(super) fn member_changes(&self) -> watch::Receiver<Vec<Member>> {
        self.members.subscribe()
    }

    /// Adds the connector of a file, or with `None` one from the API, whose reconciler loads its config. This does nothing
    /// if the name is taken.
    pub(super) fn add_member(&self, name: String, from_file: Option<Connector>) {
        let member = Member {
            name,
            is_from_file: from_file.is_some(),
            connector: from_file.map(Arc::new),
            status: SharedStatus::default(),
            restart: Arc::default(),
            duty: watch::Sender::new(if self.fleet.is_some() { Duty::Undecided } else { Duty::Try }),
        };
        self.members.send_if_modified(|members| {
            let is_new = members.iter().all(|listed| listed.name != member.name);
            members.extend(is_new.then_some(member));
            is_new
        });
    }

    /// Gives the member `name` another connector.
    pub(super) fn set_connector(&self, name: &str, connector: Option<Arc<Connector>>) {
        self.members.send_modify(|members| {
            if let Some(member) = members.iter_mut().find(|member| member.name == name) {
                member.connector = connector;
            }
        });
    }

    pub(super) fn remove_member(&self, name: &str) {
        self.members.send_modify(|members| members.retain(|member| member.name != name));
    }

    /// What the workers share about a connector. This is the default if they share nothing about it, or if the
    /// config topic has not been read yet.
    pub fn shared_state(&self, name: &str) -> SharedState {
        let states = self.config_topic.as_ref().and_then(ConfigTopic::shared_states);
        states.and_then(|states| states.get(name).cloned()).unwrap_or_default()
    }

    /// Loads a config that came through the API.
    ///
    /// `has_priority` selects the other connectors that this one must not conflict with, for example by using the
    /// same slot.
    pub fn load_api_config(
        &self,
        name: &str,
        config: &ConnectConfig,
        has_priority: impl Fn(&Member) -> bool,
    ) -> Loaded {
        let source = format!("the config of {}", quoted(name));
        let mut loaded = debezium::config::load(config, &source, &Environment::for_api(&self.defaults));
        let members = self.members();
        let others = members
            .iter()
            .filter(|member| member.name != name && has_priority(member))
            .filter_map(|member| member.connector.as_deref());
        if let Some(connector) = &loaded.connector
            && let Some(conflict) = config::find_conflict(connector, others)
        {
            loaded.problems.push(conflict);
            loaded.problem_options.push("slot.name".into());
        }
        loaded
    }
}
