//! Keeps connectors running: those of this process's files, and those that workers share.
//!
//! Every worker runs every connector that is wanted. The slot decides which one publishes, and the
//! others stand by, so there is nothing to assign and no leader.

mod config_topic;
pub mod log;
mod reconciler;
mod shared_state;
mod supervisor;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use config_topic::ConfigTopic;
use outfall_core::text::quoted;
pub use shared_state::{SharedState, Update, Wanted};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::config::{self, Connector, Environment, Loaded, WorkerDefaults};
use crate::debezium;
use crate::debezium::config::ConnectConfig;
use crate::pipeline::{End, SharedStatus};

pub struct Worker {
    /// What other workers call it.
    pub id: String,
    pub defaults: WorkerDefaults,
    /// `None`: it has no brokers of its own, and runs its files alone.
    pub board: Option<ConfigTopic>,
    members: Mutex<Vec<Member>>,
}

#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub is_from_file: bool,
    /// `None`: this worker cannot read its config.
    pub connector: Option<Arc<Connector>>,
    pub status: SharedStatus,
    /// Restarts it on this worker alone.
    pub restart: Arc<Notify>,
}

impl Member {
    fn new(name: String, connector: Option<Connector>) -> Member {
        let (status, restart) = Default::default();
        Member {
            name,
            is_from_file: connector.is_some(),
            connector: connector.map(Arc::new),
            status,
            restart,
        }
    }
}

impl Worker {
    pub fn new(
        id: String,
        connectors: Vec<Connector>,
        defaults: WorkerDefaults,
        board: Option<ConfigTopic>,
    ) -> Arc<Worker> {
        let members =
            connectors.into_iter().map(|connector| Member::new(connector.name.clone(), Some(connector)));
        Arc::new(Worker { id, defaults, board, members: Mutex::new(members.collect()) })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Member>> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn members(&self) -> Vec<Member> {
        self.lock().clone()
    }

    pub fn member(&self, name: &str) -> Option<Member> {
        self.lock().iter().find(|member| member.name == name).cloned()
    }

    /// What the workers share about it.
    pub fn listing(&self, name: &str) -> SharedState {
        self.board.as_ref().and_then(|board| board.listings()?.get(name).cloned()).unwrap_or_default()
    }

    /// Reads a config that came through the API. `rivals` are the connectors that it must not clash with.
    pub fn load(&self, name: &str, config: &ConnectConfig, rivals: impl Fn(&Member) -> bool) -> Loaded {
        let source = format!("the config of {}", quoted(name));
        let mut loaded = debezium::config::load(config, &source, &Environment::for_api(&self.defaults));
        let members = self.members();
        let others = members
            .iter()
            .filter(|member| member.name != name && rivals(member))
            .filter_map(|member| member.connector.as_deref());
        if let Some(clash) =
            loaded.connector.as_ref().and_then(|connector| config::find_conflict(connector, others))
        {
            loaded.problems.push(clash);
            loaded.problem_options.push("slot.name".into());
        }
        loaded
    }

    /// Runs the files' connectors until each has caught up. `None` stands for one that failed.
    pub async fn catch_up(&self, stop: &CancellationToken) -> Vec<Option<End>> {
        let keep = |member: Member| {
            Some(supervisor::supervise(member.connector?, member.status, stop.clone(), true))
        };
        futures_util::future::join_all(self.members().into_iter().filter_map(keep)).await
    }

    /// Returns once `stop` has been heeded by every connector.
    pub async fn run(self: &Arc<Worker>, stop: &CancellationToken) {
        let mut minders = JoinSet::new();
        for member in self.members() {
            minders.spawn(reconciler::reconcile(self.clone(), member, stop.clone()));
        }
        let mut changes = ConfigTopic::changes(self.board.as_ref());
        loop {
            let listings = self.board.as_ref().and_then(ConfigTopic::listings).unwrap_or_default();
            for (name, _) in listings
                .iter()
                .filter(|(name, listing)| listing.config.is_some() && self.member(name).is_none())
            {
                let member = Member::new(name.clone(), None);
                self.lock().push(member.clone());
                minders.spawn(reconciler::reconcile(self.clone(), member, stop.clone()));
            }
            tokio::select! {
                () = stop.cancelled() => break,
                () = changes.next() => {}
                Some(_) = minders.join_next() => {}
            }
        }
        while minders.join_next().await.is_some() {}
    }
}
