//! One service's seals, sandboxes and claims. No I/O.
//!
//! A seal is an end offset that was once seen, and it only rises. A claim begins and ends only at the
//! seal. So no change here can alter who owns an offset below the seal, which is all that a gate relies
//! on. End offsets that are stale or partial only make a gate wait longer.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;
use outfall_kit::snapshot::{Claim, Offsets, Snapshot, offset_in};
use serde::{Deserialize, Serialize};

const MAX_TOPICS: usize = 1000;
const MAX_CLAIMS: usize = 10_000;
const MAX_SANDBOXES: usize = 10_000;
/// A creation that has not finished by then is undone.
const PINNING_SECONDS: i64 = 60;
/// For so long a released sandbox can be asked about, and its group is deleted if it comes back.
const MEMORY_SECONDS: i64 = 7 * 86_400;
pub const DEFAULT_DRAIN_SECONDS: i64 = 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger {
    pub seals: Offsets,
    /// Shared, since most changes leave it alone.
    pub book: Arc<Book>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Book {
    pub store: String,
    /// Oldest first.
    pub sandboxes: Vec<Sandbox>,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// Never used twice.
    #[serde(rename = "sandbox")]
    pub id: String,
    pub name: String,
    pub service: String,
    pub group: String,
    pub state: State,
    pub topics: BTreeSet<String>,
    pub keys: BTreeSet<String>,
    /// In Unix seconds: when it expires, when its drain ends, or when it was released. `None`: it lasts
    /// for as long as Signadot has it.
    pub until: Option<i64>,
    pub is_mirrored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Its group is being made. It is written down first, so that a crash leaves no group behind.
    Pinning,
    Open,
    /// Its claims have ended, and its consumers are finishing.
    Draining,
    /// Its consumers are told to leave, so that its group can be deleted.
    Closing,
    Released,
}

fn conflict(cause: String, fix: &str) -> Fault {
    Fault::new(Code::Claim, cause, fix)
}

impl Ledger {
    pub fn new(store: String) -> Ledger {
        Ledger { seals: Offsets::new(), book: Arc::new(Book { store, ..Book::default() }) }
    }

    pub fn seal(&mut self, ends: &Offsets) -> Result<(), Fault> {
        for (topic, partitions) in ends {
            if self.seals.len() >= MAX_TOPICS && !self.seals.contains_key(topic) {
                return Err(conflict(
                    format!("a service reads at most {MAX_TOPICS} topics"),
                    "Split it, or reset it.",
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

    fn seals_of<'a>(&self, topics: impl IntoIterator<Item = &'a String>) -> Offsets {
        topics
            .into_iter()
            .map(|topic| (topic.clone(), self.seals.get(topic).cloned().unwrap_or_default()))
            .collect()
    }

    pub fn snapshot(&self, service: &str, topics: &BTreeSet<String>) -> Snapshot {
        let only = |offsets: &Offsets| -> Offsets {
            offsets
                .iter()
                .filter(|(topic, _)| topics.contains(*topic))
                .map(|(topic, at)| (topic.clone(), at.clone()))
                .collect()
        };
        let narrow = |claim: &Claim| Claim {
            key: claim.key.clone(),
            sandbox: claim.sandbox.clone(),
            start: only(&claim.start),
            end: claim.end.as_ref().map(only),
        };
        let claims = self.book.claims.iter().map(narrow).filter(|claim| !claim.start.is_empty()).collect();
        Snapshot {
            service: service.to_owned(),
            store: self.book.store.clone(),
            sealed: self.seals_of(topics),
            claims,
        }
    }

    /// By its id, or else the newest of that name.
    pub fn find(&self, name: &str) -> Result<&Sandbox, Fault> {
        let newest = || self.book.sandboxes.iter().rev();
        newest()
            .find(|sandbox| sandbox.id == name)
            .or_else(|| newest().find(|sandbox| sandbox.name == name))
            .ok_or_else(|| {
                Fault::new(
                    Code::NotFound,
                    format!("the service has no sandbox {}", quoted(name)),
                    "`outfall sandbox list` shows them.",
                )
            })
    }

    fn edit(&mut self, id: &str, edit: impl FnOnce(&mut Sandbox)) {
        Arc::make_mut(&mut self.book).sandboxes.iter_mut().find(|sandbox| sandbox.id == id).map(edit);
    }

    /// Notes a sandbox that is about to be made. Returns the one to go on with, which is an earlier one
    /// if that is just like it.
    pub fn begin(&mut self, new: &Sandbox, now: i64) -> Result<Sandbox, Fault> {
        // Its maker may have crashed. Its group cannot be taken over, since a late pin could move it.
        let half_made =
            self.book.sandboxes.iter().find(|old| old.name == new.name && old.state == State::Pinning);
        if let Some(id) = half_made.map(|old| old.id.clone()) {
            self.release(&id, 0);
        }
        if let Some(old) =
            self.book.sandboxes.iter().find(|old| old.name == new.name && old.state <= State::Open)
        {
            return match (&old.topics, &old.keys, old.is_mirrored)
                == (&new.topics, &new.keys, new.is_mirrored)
            {
                true => Ok(old.clone()),
                false => Err(conflict(
                    format!("the sandbox {} exists, with other keys or topics", quoted(&new.name)),
                    "Release it, or choose another name.",
                )),
            };
        }
        self.require_free(&new.id, &new.keys)?;
        if self.book.sandboxes.len() >= MAX_SANDBOXES {
            return Err(conflict(
                format!("the service has had {MAX_SANDBOXES} sandboxes within a week"),
                "Reset it.",
            ));
        }
        let new = Sandbox { state: State::Pinning, until: Some(now + PINNING_SECONDS), ..new.clone() };
        Arc::make_mut(&mut self.book).sandboxes.push(new.clone());
        Ok(new)
    }

    fn require_free(&self, id: &str, keys: &BTreeSet<String>) -> Result<(), Fault> {
        match self
            .book
            .claims
            .iter()
            .find(|claim| claim.end.is_none() && claim.sandbox != id && keys.contains(&claim.key))
        {
            Some(Claim { key, sandbox, .. }) => Err(conflict(
                format!("the key {} is claimed by the sandbox {}", quoted(key), quoted(sandbox)),
                "Release that one, or use another key.",
            )),
            None if self.book.claims.len() + keys.len() > MAX_CLAIMS => Err(conflict(
                format!(
                    "the service would have more than {MAX_CLAIMS} claims, counting ended ones whose records Kafka still holds"
                ),
                "Shorten the topics' retention, or reset the service.",
            )),
            None => Ok(()),
        }
    }

    /// Makes the sandbox's claims those that `wanted` lists. Its group must have been pinned at ends
    /// that are sealed by now.
    pub fn open(&mut self, id: &str, wanted: &Sandbox) -> Result<(), Fault> {
        if self.find(id)?.state > State::Open {
            return Err(conflict(
                format!("the sandbox {} has been released", quoted(id)),
                "Create it again.",
            ));
        }
        self.require_free(id, &wanted.keys)?;
        self.end_claims(id, |claim| {
            !wanted.keys.contains(&claim.key) || !claim.start.keys().eq(&wanted.topics)
        });
        let (start, claims) = (self.seals_of(&wanted.topics), &mut Arc::make_mut(&mut self.book).claims);
        for key in &wanted.keys {
            if !claims.iter().any(|claim| claim.end.is_none() && claim.key == *key) {
                claims.push(Claim {
                    key: key.clone(),
                    sandbox: id.to_owned(),
                    start: start.clone(),
                    end: None,
                });
            }
        }
        self.edit(id, |sandbox| {
            (sandbox.state, sandbox.until) = (State::Open, wanted.until);
            (sandbox.keys, sandbox.topics) = (wanted.keys.clone(), wanted.topics.clone());
        });
        Ok(())
    }

    fn end_claims(&mut self, id: &str, is_over: impl Fn(&Claim) -> bool) {
        let mut claims = std::mem::take(&mut Arc::make_mut(&mut self.book).claims);
        for claim in
            claims.iter_mut().filter(|claim| claim.sandbox == id && claim.end.is_none() && is_over(claim))
        {
            claim.end = Some(self.seals_of(claim.start.keys()));
        }
        claims.retain(|claim| claim.end.as_ref() != Some(&claim.start));
        Arc::make_mut(&mut self.book).claims = claims;
    }

    /// Ends its claims. A second call can only shorten the drain.
    pub fn release(&mut self, id: &str, drain_until: i64) {
        self.end_claims(id, |_| true);
        self.edit(id, |sandbox| match sandbox.state {
            State::Pinning | State::Open => {
                (sandbox.state, sandbox.until) = (State::Draining, Some(drain_until))
            }
            State::Draining => sandbox.until = sandbox.until.min(Some(drain_until)),
            State::Closing | State::Released => {}
        });
    }

    /// To [`State::Closing`] or [`State::Released`], and never back.
    pub fn advance(&mut self, id: &str, state: State, now: i64) {
        self.edit(id, |sandbox| {
            if (State::Draining..state).contains(&sandbox.state) {
                (sandbox.state, sandbox.until) = (state, Some(now));
            }
        });
    }

    pub fn due_at(&self) -> Option<i64> {
        self.book.sandboxes.iter().filter_map(Sandbox::due_at).min()
    }

    /// Forgets the ended claims whose records are all below `starts`, and the sandboxes of long ago.
    /// Returns the ids of those.
    pub fn prune(&mut self, starts: &Offsets, now: i64) -> Vec<String> {
        let Book { sandboxes, claims, .. } = Arc::make_mut(&mut self.book);
        let is_gone = |end: &Offsets| {
            end.iter().all(|(topic, ends)| {
                ends.iter().all(|(partition, end)| offset_in(starts, topic, *partition) >= end.0)
            })
        };
        let is_released =
            |id: &str| sandboxes.iter().all(|sandbox| sandbox.id != id || sandbox.state == State::Released);
        claims.retain(|claim| !(claim.end.as_ref().is_some_and(is_gone) && is_released(&claim.sandbox)));
        let is_old = |sandbox: &mut Sandbox| {
            sandbox.state == State::Released && sandbox.until < Some(now - MEMORY_SECONDS)
        };
        sandboxes.extract_if(.., is_old).map(|sandbox| sandbox.id).collect()
    }

    /// `ends` must have been read after this ledger was. Then only a topic that has lost its offsets ends below its seal.
    pub fn require_same_history(&self, ends: &Offsets) -> Result<(), Fault> {
        let has_fallen = |topic: &&String| {
            self.seals
                .get(*topic)
                .into_iter()
                .flatten()
                .any(|(partition, seal)| offset_in(ends, topic, *partition) < seal.0)
        };
        ends.keys().find(has_fallen).map_or(Ok(()), |topic| {
            Err(conflict(
                format!(
                    "the topic {} ends below its seal, so it was deleted or this is another cluster",
                    quoted(topic)
                ),
                "Release the service's sandboxes, run `outfall sandbox reset`, and restart its consumers.",
            ))
        })
    }

    /// Forgets every offset.
    pub fn reset(&mut self, store: String) -> Result<(), Fault> {
        if let Some(live) = self.book.sandboxes.iter().find(|sandbox| sandbox.state != State::Released) {
            return Err(conflict(
                format!("the sandbox {} has not been released", quoted(&live.id)),
                "Release it first.",
            ));
        }
        *self = Ledger::new(store);
        Ok(())
    }
}

impl Sandbox {
    pub fn due_at(&self) -> Option<i64> {
        match self.state {
            State::Pinning | State::Open => self.until,
            State::Draining | State::Closing => Some(0),
            State::Released => None,
        }
    }
}
