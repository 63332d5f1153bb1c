//! The two ways to run a worker: until it is stopped, or until its connectors have caught up.

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::config_topic::ConfigTopic;
use super::members::{Member, Worker};
use super::{reconciler, supervisor};
use crate::pipeline::End;

impl Worker {
    /// Runs every connector, including those that are created later. Returns once `stop` is cancelled and every
    /// connector has stopped.
    pub async fn run(self: &Arc<Worker>, stop: &CancellationToken) {
        let mut reconcilers = JoinSet::new();
        for member in self.members() {
            reconcilers.spawn(reconciler::reconcile(self.clone(), member, stop.clone()));
        }
        let mut changes = ConfigTopic::changes(self.config_topic.as_ref());
        loop {
            let shared_states =
                self.config_topic.as_ref().and_then(ConfigTopic::shared_states).unwrap_or_default();
            for (name, shared_state) in shared_states.iter() {
                if shared_state.config.is_some() && self.member(name).is_none() {
                    let member = Member::from_api(name.clone());
                    self.add_member(member.clone());
                    reconcilers.spawn(reconciler::reconcile(self.clone(), member, stop.clone()));
                }
            }
            tokio::select! {
                () = stop.cancelled() => break,
                () = changes.next() => {}
                // A deleted connector may have been created again while its old reconciler was still ending.
                Some(_) = reconcilers.join_next() => {}
            }
        }
        while reconcilers.join_next().await.is_some() {}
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
