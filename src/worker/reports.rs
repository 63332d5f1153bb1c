//! Says what each connector is doing, from this worker's own status and from the other workers' announcements.

use std::collections::BTreeSet;

use super::fleet::announcement::{Announcements, Entry};
use super::fleet::state::JoinState;
use super::members::{Duty, Member, Worker};
use crate::backfill::snapshot::StaleTable;
use crate::config::Connector;
use crate::ops::MAX_LISTED_NAMES;
use crate::ops::status::WorkerReport;
use crate::pipeline::State;

impl Worker {
    /// The announcements of the other workers that are alive, as far as this one knows.
    pub(super) fn peers(&self) -> Announcements {
        let (Some(fleet), Some(config_topic)) = (&self.fleet, &self.config_topic) else {
            return Announcements::new();
        };
        let join_state = fleet.join_state.borrow().clone();
        let mut peers = (*config_topic.announcements()).clone();
        peers.retain(|instance, _| match &join_state {
            _ if *instance == fleet.instance => false,
            JoinState::Member(roster) => roster.members.contains(instance),
            JoinState::Joining => true,
            JoinState::Alone => false,
        });
        peers
    }

    /// What this worker would announce about one of its connectors.
    pub(super) fn entry(&self, member: &Member, connector: &Connector) -> Entry {
        let shares_checkpoint = self.fleet.as_ref().is_some_and(|fleet| fleet.can_assign(connector));
        Entry::new(
            connector,
            shares_checkpoint,
            (member.duty() == Duty::Try).then(|| self.own_report(member)),
        )
    }

    fn own_report(&self, member: &Member) -> WorkerReport {
        member.status.with(|status| {
            let mut report = WorkerReport::new(&member.name, &self.id, status);
            if let Some((connector, checkpoint)) = member.connector.as_deref().zip(status.own_checkpoint()) {
                let stale = StaleTable::list(connector, checkpoint, &status.resync_failures);
                report.stale_tables =
                    stale.iter().take(MAX_LISTED_NAMES).map(|it| (it.table.clone(), it.explain())).collect();
            }
            report
        })
    }

    /// The id of each worker of the fleet, starting with this one.
    pub fn worker_ids(&self) -> Vec<String> {
        [self.id.clone()].into_iter().chain(self.peers().values().map(|peer| peer.worker.clone())).collect()
    }

    /// The names of this worker's connectors, and of those that only other workers have.
    pub fn connector_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from_iter(self.members().into_iter().map(|member| member.name));
        for peer in self.peers().values() {
            // A config from the API has no file. Its announcement can outlast its deletion by a moment.
            let from_files = peer.connectors.iter().filter(|(_, entry)| entry.is_from_file);
            names.extend(from_files.map(|(name, _)| name.clone()));
        }
        names
    }

    pub fn reports(&self) -> Vec<WorkerReport> {
        self.connector_names().iter().filter_map(|name| self.report(name)).collect()
    }

    /// The report of the worker that has got furthest with the connector. Returns `None` if no worker has it.
    pub fn report(&self, name: &str) -> Option<WorkerReport> {
        let member = self.member(name);
        let own = member.as_ref().map(|member| self.own_report(member));
        let connector = member.as_ref().and_then(|member| member.connector.as_deref());
        // A worker with the same file may have a database of its own. Only a shared checkpoint or a taken slot rules that out.
        let shares_checkpoint =
            self.fleet.as_ref().zip(connector).is_some_and(|(fleet, it)| fleet.can_assign(it));
        if own.as_ref().is_some_and(|own| own.state != State::Standby && !shares_checkpoint) {
            return own;
        }
        let identity = connector.map(|connector| Entry::new(connector, shares_checkpoint, None).identity);
        let peers = self.peers();
        let entries = peers.values().filter_map(|peer| peer.connectors.get(name));
        let same = entries
            .filter(|entry| identity.map_or(entry.is_from_file, |identity| identity == entry.identity));
        let is_resting = member.as_ref().is_some_and(|member| member.duty() == Duty::Rest);
        let own_weight = own.as_ref().filter(|_| !is_resting).map(|own| weight(own.state));
        let best = same.filter_map(|entry| entry.report.as_ref()).max_by_key(|report| weight(report.state));
        let Some(best) = best.filter(|best| Some(weight(best.state)) > own_weight) else { return own };
        let own_file_problems = own.map(|own| own.file_problems).filter(|problems| !problems.is_empty());
        Some(WorkerReport {
            file_problems: own_file_problems.unwrap_or(best.file_problems.clone()),
            ..best.clone()
        })
    }
}

/// How much a worker's state says about the connector as a whole.
fn weight(state: State) -> u8 {
    match state {
        State::Backfilling | State::Streaming => 5,
        State::Paused => 4,
        State::Failed => 3,
        State::Retrying => 2,
        State::Standby => 1,
        State::Starting | State::Stopped => 0,
    }
}
