//! A worker and its list of connectors, which the reconcilers and the HTTP handlers share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outfall_core::text::quoted;
use tokio::sync::Notify;

use super::config_topic::ConfigTopic;
use super::shared_state::SharedState;
use crate::config::{self, Connector, Environment, Loaded, WorkerDefaults};
use crate::debezium;
use crate::debezium::config::ConnectConfig;
use crate::pipeline::SharedStatus;

pub struct Worker {
    /// The name by which the API and other workers know this worker.
    pub id: String,
    pub defaults: WorkerDefaults,
    /// `None` if the worker shares nothing and runs only its files, as it does without brokers of its own.
    pub config_topic: Option<ConfigTopic>,
    members: Mutex<Vec<Member>>,
}

/// One connector in a worker's list. Clones share the status and the restart signal.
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
}

impl Member {
    fn from_file(connector: Connector) -> Member {
        Member {
            name: connector.name.clone(),
            is_from_file: true,
            connector: Some(Arc::new(connector)),
            status: SharedStatus::default(),
            restart: Arc::default(),
        }
    }

    /// A connector that was created through the API. Its reconciler loads the config.
    pub(super) fn from_api(name: String) -> Member {
        Member {
            name,
            is_from_file: false,
            connector: None,
            status: SharedStatus::default(),
            restart: Arc::default(),
        }
    }
}

impl Worker {
    pub fn new(
        id: String,
        connectors: Vec<Connector>,
        defaults: WorkerDefaults,
        config_topic: Option<ConfigTopic>,
    ) -> Arc<Worker> {
        let members = connectors.into_iter().map(Member::from_file).collect();
        Arc::new(Worker { id, defaults, config_topic, members: Mutex::new(members) })
    }

    fn lock_members(&self) -> MutexGuard<'_, Vec<Member>> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn members(&self) -> Vec<Member> {
        self.lock_members().clone()
    }

    pub fn member(&self, name: &str) -> Option<Member> {
        self.lock_members().iter().find(|member| member.name == name).cloned()
    }

    pub(super) fn add_member(&self, member: Member) {
        self.lock_members().push(member);
    }

    /// Replaces the member that has the same name.
    pub(super) fn replace_member(&self, member: &Member) {
        for listed in self.lock_members().iter_mut().filter(|listed| listed.name == member.name) {
            *listed = member.clone();
        }
    }

    pub(super) fn remove_member(&self, name: &str) {
        self.lock_members().retain(|member| member.name != name);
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
