//! One service's seals, sandboxes and claims, and the rules for changing them. Nothing here does I/O.
//!
//! A seal is an end offset that the route map has seen, and it only rises. A claim starts and ends only at the
//! current seal. So no change here can alter who owns an offset below the seal, which is all that a gate relies
//! on. End offsets that are stale or incomplete only make a gate wait longer.
//!
//! `book.rs` has the stored types: the *book* is a ledger without its seals. Times are in Unix seconds.

mod book;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use book::{Book, Findings, ParkedReport, Sandbox, State};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Claim, Offsets, Snapshot, offset_in};

const MAX_TOPICS: usize = 1000;
const MAX_CLAIMS: usize = 10_000;
const MAX_SANDBOXES: usize = 10_000;
/// A sandbox that is still being created after this long is released.
const PINNING_TIMEOUT_SECONDS: i64 = 60;
/// How long a released sandbox is kept. Until then it can be looked up, and its group is deleted if it reappears.
const KEEP_RELEASED_SECONDS: i64 = 7 * 86_400;
pub const DEFAULT_DRAIN_SECONDS: i64 = 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger {
    pub seals: Offsets,
    /// Copied on write. Every change clones the ledger, and most changes only raise the seals.
    pub book: Arc<Book>,
}

fn conflict(cause: String, fix: &str) -> Fault {
    Fault::new(Code::Claim, cause, fix)
}

impl Ledger {
    /// An empty ledger. `store_id` becomes [`Book::store`].
    pub fn new(store_id: String) -> Ledger {
        Ledger { seals: Offsets::new(), book: Arc::new(Book { store: store_id, ..Book::default() }) }
    }

    /// Raises the seals to `ends`. A seal that is already higher stays as it is.
    pub fn seal(&mut self, ends: &Offsets) -> Result<(), Fault> {
        for (topic, partitions) in ends {
            if self.seals.len() >= MAX_TOPICS && !self.seals.contains_key(topic) {
                return Err(conflict(
                    format!("a service can read at most {MAX_TOPICS} topics"),
                    "Split the service. Or, to forget the topics that it no longer reads, release its sandboxes, run `outfall sandbox reset --service SERVICE`, and restart its consumers.",
                ));
            }
            let seals = self.seals.entry(topic.clone()).or_default();
            for (partition, end) in partitions {
                let seal = seals.entry(*partition).or_default();
                *seal = (*seal).max(*end);
            }
        }
        Ok(())
    }

    /// The seals of `topics`. A topic that was never sealed is included, without partitions.
    fn seals_of<'a>(&self, topics: impl IntoIterator<Item = &'a String>) -> Offsets {
        topics
            .into_iter()
            .map(|topic| (topic.clone(), self.seals.get(topic).cloned().unwrap_or_default()))
            .collect()
    }

    /// The seals and claims on `topics`, for a gate that reads those topics.
    pub fn snapshot(&self, service: &str, topics: &BTreeSet<String>) -> Snapshot {
        let on_topics = |offsets: &Offsets| -> Offsets {
            offsets
                .iter()
                .filter(|(topic, _)| topics.contains(*topic))
                .map(|(topic, partitions)| (topic.clone(), partitions.clone()))
                .collect()
        };
        let narrow = |claim: &Claim| Claim {
            key: claim.key.clone(),
            sandbox: claim.sandbox.clone(),
            start: on_topics(&claim.start),
            end: claim.end.as_ref().map(on_topics),
        };
        let claims = self.book.claims.iter().map(narrow).filter(|claim| !claim.start.is_empty()).collect();
        Snapshot {
            service: service.to_owned(),
            store: self.book.store.clone(),
            sealed: self.seals_of(topics),
            claims,
        }
    }

    /// Finds the sandbox with this id, or else the newest one with this name.
    pub fn find(&self, id_or_name: &str) -> Result<&Sandbox, Fault> {
        let sandboxes = &self.book.sandboxes;
        let by_id = sandboxes.iter().rfind(|sandbox| sandbox.id == id_or_name);
        by_id.or_else(|| sandboxes.iter().rfind(|sandbox| sandbox.name == id_or_name)).ok_or_else(|| {
            Fault::new(
                Code::NotFound,
                format!("the service has no sandbox {}", quoted(id_or_name)),
                "`outfall sandbox list` shows the sandboxes.",
            )
        })
    }

    fn sandbox_mut(&mut self, id: &str) -> Option<&mut Sandbox> {
        Arc::make_mut(&mut self.book).sandboxes.iter_mut().find(|sandbox| sandbox.id == id)
    }

    /// The findings of the sandbox that [`Ledger::find`] finds.
    pub fn findings_mut(&mut self, id_or_name: &str) -> Result<&mut Findings, Fault> {
        let id = self.find(id_or_name)?.id.clone();
        let sandbox = self.sandbox_mut(&id).ok_or_else(|| Fault::internal("the lookup of a sandbox"))?;
        Ok(&mut sandbox.findings)
    }

    /// The first step of a creation: adds `new` in the state `Pinning`, without claims.
    ///
    /// Returns the sandbox to continue with. That is an existing one if it is open and has the same name, topics
    /// and keys, so that a creation can be repeated.
    pub fn begin_creation(&mut self, new: &Sandbox, now: i64) -> Result<Sandbox, Fault> {
        // An earlier creation of this name may have crashed. Its group cannot be reused, because that creation could
        // also still be running, and set the group's offsets later.
        let unfinished =
            self.book.sandboxes.iter().find(|old| old.name == new.name && old.state == State::Pinning);
        if let Some(id) = unfinished.map(|old| old.id.clone()) {
            self.release(&id, 0);
        }
        let existing =
            self.book.sandboxes.iter().find(|old| old.name == new.name && old.state <= State::Open);
        if let Some(old) = existing {
            if old.topics == new.topics && old.keys == new.keys && old.is_mirrored == new.is_mirrored {
                return Ok(old.clone());
            }
            return Err(conflict(
                format!("the sandbox {} exists, with other keys or topics", quoted(&new.name)),
                "Release it, or choose another name.",
            ));
        }
        self.require_claimable(&new.id, &new.keys)?;
        if self.book.sandboxes.len() >= MAX_SANDBOXES {
            return Err(conflict(
                format!("the service has had {MAX_SANDBOXES} sandboxes within a week"),
                "Release the service's sandboxes, run `outfall sandbox reset --service SERVICE`, and restart its consumers.",
            ));
        }
        let new =
            Sandbox { state: State::Pinning, until: Some(now + PINNING_TIMEOUT_SECONDS), ..new.clone() };
        Arc::make_mut(&mut self.book).sandboxes.push(new.clone());
        Ok(new)
    }

    /// Fails if a sandbox other than `id` has an open claim on one of the keys, or if there is no room for them.
    fn require_claimable(&self, id: &str, keys: &BTreeSet<String>) -> Result<(), Fault> {
        let conflicts =
            |claim: &&Claim| claim.end.is_none() && claim.sandbox != id && keys.contains(&claim.key);
        if let Some(Claim { key, sandbox, .. }) = self.book.claims.iter().find(conflicts) {
            return Err(conflict(
                format!("the key {} is claimed by the sandbox {}", quoted(key), quoted(sandbox)),
                "Release that sandbox, or use another key.",
            ));
        }
        if self.book.claims.len() + keys.len() > MAX_CLAIMS {
            return Err(conflict(
                format!(
                    "the service would have more than {MAX_CLAIMS} claims, counting ended ones whose records Kafka still holds"
                ),
                "Shorten the topics' retention, or reset the service.",
            ));
        }
        Ok(())
    }

    /// Opens the sandbox `id`, and gives it the keys, topics and expiry of `wanted`. Claims that it already has
    /// continue if they still match. The others end, and the new ones start, at the current seals.
    ///
    /// The group's offsets must have been set already, to end offsets that are sealed by now.
    pub fn open(&mut self, id: &str, wanted: &Sandbox) -> Result<(), Fault> {
        if self.find(id)?.state > State::Open {
            return Err(conflict(
                format!("the sandbox {} has been released", quoted(id)),
                "Create it again.",
            ));
        }
        self.require_claimable(id, &wanted.keys)?;
        self.end_claims(id, |claim| {
            !wanted.keys.contains(&claim.key) || !claim.start.keys().eq(&wanted.topics)
        });
        let start = self.seals_of(&wanted.topics);
        let claims = &mut Arc::make_mut(&mut self.book).claims;
        for key in &wanted.keys {
            let is_claimed = claims.iter().any(|claim| claim.end.is_none() && claim.key == *key);
            if !is_claimed {
                claims.push(Claim {
                    key: key.clone(),
                    sandbox: id.to_owned(),
                    start: start.clone(),
                    end: None,
                });
            }
        }
        if let Some(sandbox) = self.sandbox_mut(id) {
            sandbox.state = State::Open;
            sandbox.until = wanted.until;
            sandbox.keys = wanted.keys.clone();
            sandbox.topics = wanted.topics.clone();
        }
        Ok(())
    }

    /// Ends, at the current seals, those of the sandbox's open claims that `should_end` selects.
    fn end_claims(&mut self, id: &str, should_end: impl Fn(&Claim) -> bool) {
        let mut claims = std::mem::take(&mut Arc::make_mut(&mut self.book).claims);
        for claim in &mut claims {
            if claim.sandbox == id && claim.end.is_none() && should_end(claim) {
                claim.end = Some(self.seals_of(claim.start.keys()));
            }
        }
        // A claim that ends where it started covers no record.
        claims.retain(|claim| claim.end.as_ref() != Some(&claim.start));
        Arc::make_mut(&mut self.book).claims = claims;
    }

    /// Ends the sandbox's claims, and starts its drain. A second call can only shorten the drain.
    pub fn release(&mut self, id: &str, drain_until: i64) {
        self.end_claims(id, |_| true);
        let Some(sandbox) = self.sandbox_mut(id) else { return };
        match sandbox.state {
            State::Pinning | State::Open => {
                sandbox.state = State::Draining;
                sandbox.until = Some(drain_until);
            }
            State::Draining => sandbox.until = sandbox.until.min(Some(drain_until)),
            State::Closing | State::Released => {}
        }
    }

    /// Moves a sandbox whose claims have ended forward to `state`, which is `Closing` or `Released`. This does
    /// nothing if the sandbox is already there or further.
    pub fn advance(&mut self, id: &str, state: State, now: i64) {
        if let Some(sandbox) = self.sandbox_mut(id)
            && (State::Draining..state).contains(&sandbox.state)
        {
            sandbox.state = state;
            sandbox.until = Some(now);
        }
    }

    /// The earliest [`Sandbox::due_at`].
    pub fn due_at(&self) -> Option<i64> {
        self.book.sandboxes.iter().filter_map(Sandbox::due_at).min()
    }

    /// Removes the claims of released sandboxes whose records Kafka has deleted, and the sandboxes that were
    /// released over a week ago. Returns the ids of those sandboxes.
    ///
    /// `starts` has the first offset that Kafka still holds in each partition.
    pub fn prune(&mut self, starts: &Offsets, now: i64) -> Vec<String> {
        let Book { sandboxes, claims, .. } = Arc::make_mut(&mut self.book);
        let is_deleted_up_to = |end: &Offsets| {
            end.iter().all(|(topic, ends)| {
                ends.iter().all(|(partition, end)| offset_in(starts, topic, *partition) >= end.0)
            })
        };
        // A sandbox that is missing from the list was released long ago.
        let is_released =
            |id: &str| sandboxes.iter().all(|sandbox| sandbox.id != id || sandbox.state == State::Released);
        claims.retain(|claim| {
            !(claim.end.as_ref().is_some_and(is_deleted_up_to) && is_released(&claim.sandbox))
        });
        let is_old = |sandbox: &mut Sandbox| {
            sandbox.state == State::Released && sandbox.until < Some(now - KEEP_RELEASED_SECONDS)
        };
        sandboxes.extract_if(.., is_old).map(|sandbox| sandbox.id).collect()
    }

    /// Fails if a topic ends below its seal, which means that it has lost the offsets that the ledger refers to.
    ///
    /// `ends` must have been read after this ledger. Otherwise another request could have raised the seal since.
    pub fn require_same_history(&self, ends: &Offsets) -> Result<(), Fault> {
        for topic in ends.keys() {
            let Some(seals) = self.seals.get(topic) else { continue };
            if seals.iter().any(|(partition, seal)| offset_in(ends, topic, *partition) < seal.0) {
                return Err(conflict(
                    format!(
                        "the topic {} ends before an offset that the route map has already seen, so it was deleted or this is another cluster",
                        quoted(topic)
                    ),
                    "Release the service's sandboxes, run `outfall sandbox reset --service SERVICE`, and restart its consumers.",
                ));
            }
        }
        Ok(())
    }

    /// Empties the ledger. Every sandbox must have been released.
    pub fn reset(&mut self, store_id: String) -> Result<(), Fault> {
        if let Some(live) = self.book.sandboxes.iter().find(|sandbox| sandbox.state != State::Released) {
            return Err(conflict(
                format!("the sandbox {} has not been released", quoted(&live.id)),
                "Release it first.",
            ));
        }
        *self = Ledger::new(store_id);
        Ok(())
    }
}
