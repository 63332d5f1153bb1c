//! The two ways to run a worker: until it is stopped, or until its connectors have caught up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::config_topic::ConfigTopic;
use super::fleet::{announcer, dispatcher, group};
use super::members::Worker;
use super::{reconciler, supervisor};
use crate::pipeline::End;

/// How long a stopping worker tries to tell its fleet that it is leaving.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

impl Worker {
    /// Runs every connector, including those that are created later. Returns once `stop` is cancelled and every
    /// connector has stopped.
    pub async fn run(self: &Arc<Worker>, stop: &CancellationToken) {
        tokio::join!(self.reconcile_all(stop), self.serve_fleet(stop));
    }

    /// Keeps exactly one reconciler running for each member.
    async fn reconcile_all(self: &Arc<Worker>, stop: &CancellationToken) {
        let mut reconcilers = JoinSet::new();
        let mut tasks = HashMap::new();
        let mut topic_changes = ConfigTopic::changes(self.config_topic.as_ref());
        let mut member_changes = self.member_changes();
        loop {
            let shared_states =
                self.config_topic.as_ref().and_then(ConfigTopic::shared_states).unwrap_or_default();
            for (name, shared_state) in shared_states.iter() {
                if shared_state.config.is_some() && self.member(name).is_none() {
                    self.add_member(name.clone(), None);
                }
            }
            for member in self.members() {
                let name = member.name.clone();
                let reconcile = || reconciler::reconcile(self.clone(), member, stop.clone());
                tasks.entry(name).or_insert_with(|| reconcilers.spawn(reconcile()).id());
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                // A removed connector may have been added again while its old reconciler was still ending.
                Some(outcome) = reconcilers.join_next_with_id() => {
                    let ended = outcome.map_or_else(|error| error.id(), |(id, ())| id);
                    tasks.retain(|_, id| *id != ended);
                }
                () = topic_changes.next() => {}
                _ = member_changes.changed() => {}
            }
        }
        while reconcilers.join_next().await.is_some() {}
    }

    async fn serve_fleet(&self, stop: &CancellationToken) {
        let (Some(fleet), Some(config_topic)) = (&self.fleet, &self.config_topic) else { return };
        let dispatch = async {
            stop.run_until_cancelled(dispatcher::run(self, fleet, config_topic)).await;
            tokio::time::sleep(FAREWELL_TIMEOUT).await;
        };
        tokio::select! {
            _ = async { tokio::join!(group::follow(fleet, stop), announcer::run(self, fleet, config_topic, stop)) } => {}
            () = dispatch => {}
        }
    }

    /// Runs the connectors from files until each has caught up. Returns how each ended, with `None` for one that
    /// failed.
    pub async fn catch_up(&self, stop: &CancellationToken) -> Vec<Option<End>> {
        let until_caught_up = true;
        let supervisors = self.members().into_iter().filter_map(|member| {
            Some(supervisor::supervise(member.connector?, member.status, stop.clone(), until_caught_up))
        });
        futures_util::future::join_all(supervisors).await
    }
}
