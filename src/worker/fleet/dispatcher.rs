//! Tells each of the worker's connectors whether to try for its slot, and hands connectors over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use super::announcement::{Announcements, Entry};
use super::duty::{Candidate, Contest};
use super::state::{Fleet, JoinState};
use crate::config::Connector;
use crate::pipeline::State;
use crate::worker::config_topic::ConfigTopic;
use crate::worker::members::{Duty, Worker};

const INTERVAL: Duration = Duration::from_millis(250);
/// Starts compete for the CPU, so a few handovers at a time each have a shorter pause.
const MAX_HANDOVERS: usize = 4;
/// How long the successor has to take the slot, before this worker tries again.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// A connector that keeps coming back is handed over less and less often, between these limits.
const MIN_HANDOVER_GAP: Duration = Duration::from_secs(10);
const MAX_HANDOVER_GAP: Duration = Duration::from_secs(600);

/// The latest handover of one connector.
struct Handover {
    successor: String,
    began_at: Instant,
    is_finished: bool,
    /// The least time until the next handover to the same successor.
    gap: Duration,
}

/// Runs until it is dropped.
pub async fn run(worker: &Worker, fleet: &Fleet, config_topic: &ConfigTopic) {
    let mut dispatcher = Dispatcher { worker, fleet, handovers: BTreeMap::new() };
    let mut member_changes = worker.member_changes();
    let mut topic_changes = ConfigTopic::changes(Some(config_topic));
    loop {
        if config_topic.shared_states().is_some() {
            dispatcher.dispatch(config_topic);
        }
        tokio::select! {
            () = tokio::time::sleep(INTERVAL) => {}
            _ = member_changes.changed() => {}
            () = topic_changes.next() => {}
        }
    }
}

struct Dispatcher<'a> {
    worker: &'a Worker,
    fleet: &'a Fleet,
    /// By the connector's name.
    handovers: BTreeMap<String, Handover>,
}

impl Dispatcher<'_> {
    fn dispatch(&mut self, config_topic: &ConfigTopic) {
        let join_state = self.fleet.join_state.borrow().clone();
        // While the topic cannot be read, its announcements may be outdated.
        let peers = if config_topic.fault().is_none() { self.worker.peers() } else { Announcements::new() };
        let members = self.worker.members();
        self.handovers.retain(|name, _| members.iter().any(|member| member.name == *name));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut offered = BTreeSet::new();
        for member in &members {
            let Some(connector) = member.connector.as_deref() else { continue };
            if !self.fleet.can_assign(connector) {
                member.assign(Duty::Try);
                continue;
            }
            let topic = &connector.kafka.checkpoint_topic;
            let entry = self.worker.entry(member, connector);
            let owner = match &join_state {
                JoinState::Member(roster) => roster.owners.get(topic).map(String::as_str),
                JoinState::Joining | JoinState::Alone => None,
            };
            let own = Candidate { instance: &self.fleet.instance, entry: &entry };
            let contest =
                Contest { name: &member.name, own, others: rivals(&peers, connector, &entry), owner, now };
            if !contest.is_outdated(own) {
                offered.insert(topic.clone());
            }
            let tries = match join_state {
                JoinState::Member(_) => !self.is_handing_over(&contest) && contest.should_try(),
                // Without the roster, the announcements may be those of dead workers, so this lasts only a moment.
                JoinState::Joining => {
                    member.duty() == Duty::Try || contest.others.iter().filter(is_active).count() < 2
                }
                JoinState::Alone => true,
            };
            member.assign(if tries { Duty::Try } else { Duty::Rest });
        }
        self.fleet
            .offered_topics
            .send_if_modified(|topics| std::mem::replace(topics, offered.clone()) != offered);
    }

    /// Begins, continues or ends the connector's handover.
    fn is_handing_over(&mut self, contest: &Contest<'_>) -> bool {
        let is_open =
            |handover: &Handover| !handover.is_finished && handover.began_at.elapsed() < HANDOVER_TIMEOUT;
        if let Some(handover) = self.handovers.get_mut(contest.name).filter(|handover| is_open(handover)) {
            let is_waiting = |other: &Candidate<'_>| {
                other.instance == handover.successor && other.entry.state() == Some(State::Standby)
            };
            handover.is_finished = !contest.others.iter().any(is_waiting);
            return !handover.is_finished;
        }
        let Some(successor) = contest.successor() else { return false };
        if self.handovers.values().filter(|handover| is_open(handover)).count() >= MAX_HANDOVERS {
            return false;
        }
        let gap = match self.handovers.get(contest.name).filter(|earlier| earlier.successor == successor) {
            Some(earlier) if earlier.began_at.elapsed() < earlier.gap => return false,
            Some(earlier) if earlier.began_at.elapsed() < earlier.gap + Duration::from_secs(60) => {
                (earlier.gap * 2).min(MAX_HANDOVER_GAP)
            }
            _ => MIN_HANDOVER_GAP,
        };
        let reason =
            if contest.is_outdated(contest.own) { "has a newer file" } else { "is assigned to run it" };
        let successor_shown = outfall_core::text::quoted(successor);
        tracing::info!(
            connector = contest.name,
            "handing over to the worker {successor_shown}, which {reason}"
        );
        let handover =
            Handover { successor: successor.to_owned(), began_at: Instant::now(), is_finished: false, gap };
        self.handovers.insert(contest.name.to_owned(), handover);
        true
    }
}

/// The other workers that have the same connector.
fn rivals<'a>(peers: &'a Announcements, connector: &Connector, own: &Entry) -> Vec<Candidate<'a>> {
    let candidates = peers.iter().filter_map(|(instance, announcement)| {
        Some(Candidate { instance, entry: announcement.connectors.get(&connector.name)? })
    });
    candidates.filter(|candidate| candidate.entry.identity == own.identity).collect()
}

fn is_active(candidate: &&Candidate<'_>) -> bool {
    candidate.entry.report.as_ref().is_some_and(|report| report.ready)
}
