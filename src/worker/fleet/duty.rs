//! Decides whether a worker *tries* a connector, which means that it competes for the connector's slot.
//! Every worker does this for itself, from the same facts.

use std::cmp::Reverse;

use super::announcement::{Entry, short_hash};
use crate::pipeline::State;

/// One worker publishes, and one waits to take over.
const TRYING_WORKERS: usize = 2;
/// How long a new file has to reach every worker before the old ones count as outdated. Without this, the first worker to
/// get a change would be given every changed connector. Kubernetes takes about a minute to update a mounted ConfigMap.
const ROLLOUT_SECONDS: u64 = 90;

/// A worker that has the connector.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub instance: &'a str,
    pub entry: &'a Entry,
}

/// The workers that have one connector.
pub struct Contest<'a> {
    pub name: &'a str,
    pub own: Candidate<'a>,
    pub others: Vec<Candidate<'a>>,
    /// The instance to which the group has assigned the connector.
    pub owner: Option<&'a str>,
    /// Seconds since 1970.
    pub now: u64,
}

impl<'a> Contest<'a> {
    /// Whether another worker has had a newer file for some time. A time in the future does not count.
    pub fn is_outdated(&self, candidate: Candidate<'_>) -> bool {
        let entries = self.others.iter().chain([&self.own]).map(|candidate| candidate.entry);
        let is_believable = |entry: &&Entry| entry.written_at <= self.now + ROLLOUT_SECONDS;
        entries.filter(is_believable).max_by_key(|entry| (entry.written_at, entry.edition)).is_some_and(
            |newest| {
                newest.edition != candidate.entry.edition
                    && self.now.saturating_sub(newest.written_at) >= ROLLOUT_SECONDS
            },
        )
    }

    /// The lowest rank has the first claim. The hash spreads the standbys evenly, and moves few when a worker comes or goes.
    fn rank(&self, candidate: Candidate<'a>) -> (bool, Reverse<bool>, u32, &'a str) {
        let hash = short_hash(format!("{}/{}", candidate.instance, self.name).as_bytes());
        (
            self.is_outdated(candidate),
            Reverse(self.owner == Some(candidate.instance)),
            hash,
            candidate.instance,
        )
    }

    /// Returns true unless [`TRYING_WORKERS`] other workers come first. A worker comes first if it is publishing, or if it has
    /// a lower rank and no fault.
    pub fn should_try(&self) -> bool {
        let own_rank = self.rank(self.own);
        let counts = |other: &&Candidate<'a>| match other.entry.state() {
            Some(state) if state.is_publishing() => true,
            Some(State::Retrying | State::Failed) => false,
            _ => self.rank(**other) < own_rank,
        };
        self.own.entry.state().is_some_and(State::is_publishing)
            || self.others.iter().filter(counts).take(TRYING_WORKERS).count() < TRYING_WORKERS
    }

    /// Returns the worker to which this one should hand the connector over now. A backfill is not interrupted, because some
    /// cannot resume.
    pub fn successor(&self) -> Option<&'a str> {
        if self.own.entry.state() != Some(State::Streaming) {
            return None;
        }
        let is_outdated = self.is_outdated(self.own);
        let has_claim = |other: &&Candidate<'a>| {
            other.entry.state() == Some(State::Standby)
                && (is_outdated || self.owner == Some(other.instance))
                && !self.is_outdated(**other)
        };
        self.others
            .iter()
            .filter(has_claim)
            .min_by_key(|other| self.rank(**other))
            .map(|other| other.instance)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::status::WorkerReport;
    use crate::pipeline::SharedStatus;

    const INSTANCES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
    const NOW: u64 = 1000;

    /// The file's edition is named after the time at which it was written.
    fn entry(state: Option<State>, written_at: u64) -> Entry {
        let report =
            |state| WorkerReport { state, ..WorkerReport::new("shop", "", &SharedStatus::default().get()) };
        Entry {
            identity: 0,
            is_from_file: true,
            edition: written_at as u32,
            written_at,
            report: state.map(report),
        }
    }

    fn contest<'a>(entries: &'a [Entry], own: usize, owner: Option<usize>) -> Contest<'a> {
        let candidates = INSTANCES.iter().zip(entries).map(|(instance, entry)| Candidate { instance, entry });
        let mut others = Vec::from_iter(candidates);
        Contest {
            name: "shop",
            own: others.remove(own),
            others,
            owner: owner.map(|index| INSTANCES[index]),
            now: NOW,
        }
    }

    #[test]
    fn a_connector_is_handed_over_only_to_a_waiting_owner_or_to_a_newer_file() {
        use State::*;
        // Worker 0 has the connector, and a file from the time 100.
        for (own_state, other_state, other_written_at, owner, successor) in [
            (Streaming, Some(Standby), 100, Some(1), Some("b")),
            (Streaming, Some(Standby), 100, Some(0), None),
            (Streaming, Some(Standby), 100, None, None),
            (Streaming, Some(Starting), 100, Some(1), None),
            (Streaming, Some(Failed), 100, Some(1), None),
            (Streaming, None, 100, Some(1), None),
            (Backfilling, Some(Standby), 100, Some(1), None),
            (Streaming, Some(Standby), 200, Some(0), Some("b")),
            (Streaming, Some(Failed), 200, Some(1), None),
            (Streaming, Some(Standby), NOW - 5, Some(0), None),
            (Streaming, Some(Standby), 50, Some(1), None),
        ] {
            let entries = [entry(Some(own_state), 100), entry(other_state, other_written_at)];
            let found = contest(&entries, 0, owner).successor();
            assert_eq!(found, successor, "{own_state:?} {other_state:?} {other_written_at} {owner:?}");
        }
    }

    #[test]
    fn a_file_from_the_future_does_not_keep_a_newer_one_from_winning() {
        let entries =
            [(State::Streaming, 100 * NOW), (State::Standby, 200)].map(|(state, at)| entry(Some(state), at));
        assert_eq!(contest(&entries, 0, Some(0)).successor(), Some("b"));
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        /// Each worker is whether it can run the connector, and when its file was written.
        #[test]
        fn two_healthy_workers_end_up_trying_whoever_publishes(
            workers in prop::collection::vec((prop::bool::weighted(0.7), 100..103u64), 1..=INSTANCES.len()),
            owner in prop::option::of(0..INSTANCES.len()),
            holder in prop::option::of(0..INSTANCES.len()),
        ) {
            let state_of = |index: usize| match workers[index] {
                (false, _) => State::Failed,
                _ if holder == Some(index) => State::Streaming,
                _ => State::Standby,
            };
            let start = |index: usize| entry(Some(state_of(index)).filter(|state| state.is_publishing()), workers[index].1);
            let mut entries = Vec::from_iter((0..workers.len()).map(start));
            for index in (0..workers.len()).cycle().take(workers.len() * workers.len()) {
                let tries = contest(&entries, index, owner).should_try();
                entries[index] = entry(tries.then(|| state_of(index)), workers[index].1);
            }
            let trying = entries.iter().filter(|entry| entry.state().is_some_and(|state| state != State::Failed));
            let healthy = workers.iter().filter(|(can_run, _)| *can_run).count();
            prop_assert_eq!(trying.count(), healthy.min(TRYING_WORKERS));
        }
    }
}
