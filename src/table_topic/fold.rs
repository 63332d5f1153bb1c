//! Folds the records of one key, and compares the result with the key's row.
//!
//! The table changes while it is read, so its row need not match the key's last record. Records that were written after
//! the read began are *recent*. If the connector has published everything up to the end of the read, the row matches the
//! fold just before the recent records, or the fold after one of them. Only a row that matches none is a difference.

use super::authorship::{Claim, Owner};
use super::entry::{Entry, Stamp};
use super::value::{Digest, Effect, LOST, UNCHANGED};

/// How the topic differs from the table for one key. Of two differences in a row, the lower is the milder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    /// The rows are equal, except that the topic has only a placeholder for a field, and no earlier record.
    UnknownValue,
    /// The rows differ. This is the index of the first field that does, unless the record cannot be read.
    Stale(Option<usize>),
    /// The table has the key, and the topic lacks it.
    Missing,
    /// The topic has the key, and the table lacks it.
    Extra,
    /// Several rows of the table have the key.
    Repeated,
}

/// The truncates of the table that the topic has.
#[derive(Default)]
pub struct Truncates {
    last: Option<Stamp>,
    last_before_recent: Option<Stamp>,
}

impl Truncates {
    pub fn add(&mut self, truncate: &Entry) {
        let keep_later = |kept: &mut Option<Stamp>| {
            if kept.is_none_or(|kept| kept.is_before(&truncate.stamp)) {
                *kept = Some(truncate.stamp);
            }
        };
        keep_later(&mut self.last);
        if !truncate.is_recent {
            keep_later(&mut self.last_before_recent);
        }
    }
}

/// The fold of one key within one partition.
struct Lane {
    last: Entry,
    /// The last entry that is not recent. It is set only once `last` is recent.
    settled: Option<Entry>,
}

impl Lane {
    fn before_recent(&self) -> Option<&Entry> {
        if self.last.is_recent { self.settled.as_ref() } else { Some(&self.last) }
    }
}

/// Everything about one key. The row must be added before the recent records.
#[derive(Default)]
pub struct KeyFold {
    row: Option<Vec<Digest>>,
    is_repeated: bool,
    lanes: Vec<Lane>,
    /// The mildest difference from the fold after a recent record. `Some(None)` means that one was equal.
    best_recent: Option<Option<Difference>>,
}

impl KeyFold {
    pub fn add_row(&mut self, digests: Vec<Digest>) {
        self.is_repeated |= self.row.replace(digests).is_some();
    }

    pub fn is_in_table(&self) -> bool {
        self.row.is_some()
    }

    /// Adds a record. The records of each partition must come in order.
    pub fn add_record(&mut self, mut entry: Entry) {
        let index = self.lanes.iter().position(|lane| lane.last.stamp.partition == entry.stamp.partition);
        match entry.effect {
            Effect::Insert => inherit(&mut entry.digests, &[]),
            _ => {
                if let Some(index) = index {
                    inherit(&mut entry.digests, row_of(&self.lanes[index].last));
                }
            }
        }
        if entry.is_recent {
            let difference = self.compare((entry.effect != Effect::Delete).then_some(&entry.digests));
            self.best_recent = Some(self.best_recent.map_or(difference, |best| best.min(difference)));
        }
        let Some(index) = index else { return self.lanes.push(Lane { last: entry, settled: None }) };
        let lane = &mut self.lanes[index];
        let previous = std::mem::replace(&mut lane.last, entry);
        if lane.last.is_recent && !previous.is_recent {
            lane.settled = Some(previous);
        }
    }

    /// Returns the key's last record, in whichever partition that is.
    pub fn last_record(&self) -> Option<&Entry> {
        latest(self.lanes.iter().map(|lane| &lane.last))
    }

    /// Returns the last record of each partition in which that record leaves the key alive.
    pub fn live_records<'a>(&'a self, truncates: &'a Truncates) -> impl Iterator<Item = &'a Entry> {
        self.lanes.iter().map(|lane| &lane.last).filter(|entry| is_alive(entry, truncates.last))
    }

    pub fn difference(&self, truncates: &Truncates) -> Option<Difference> {
        if self.is_repeated {
            return Some(Difference::Repeated);
        }
        let has_recent_truncate = truncates.last != truncates.last_before_recent;
        if has_recent_truncate && self.row.is_none() {
            return None;
        }
        let settled = self.compare(self.settled_row(truncates).as_ref());
        self.best_recent.map_or(settled, |recent| recent.min(settled))
    }

    /// Returns the fold of every record that is not recent, across all partitions.
    fn settled_row(&self, truncates: &Truncates) -> Option<Vec<Digest>> {
        let entries = || self.lanes.iter().filter_map(Lane::before_recent);
        let last = latest(entries()).filter(|last| is_alive(last, truncates.last_before_recent))?;
        let mut digests = last.digests.clone();
        // After a repartition, the value behind a placeholder is in the key's former partition.
        if let Some(earlier) = latest(entries().filter(|entry| entry.stamp.is_before(&last.stamp))) {
            inherit(&mut digests, row_of(earlier));
        }
        Some(digests)
    }

    fn compare(&self, folded: Option<&Vec<Digest>>) -> Option<Difference> {
        let (row, folded) = match (&self.row, folded) {
            (None, None) => return None,
            (None, Some(_)) => return Some(Difference::Extra),
            (Some(_), None) => return Some(Difference::Missing),
            (Some(row), Some(folded)) => (row, folded),
        };
        if row.len() != folded.len() {
            return Some(Difference::Stale(None));
        }
        let mut difference = None;
        for (index, (&in_table, &in_topic)) in row.iter().zip(folded).enumerate() {
            // A row that really holds the placeholder's text cannot be told from a record that kept an earlier value.
            if in_table == in_topic || in_table == UNCHANGED {
                continue;
            }
            if in_topic != UNCHANGED {
                return Some(Difference::Stale(Some(index)));
            }
            difference = Some(Difference::UnknownValue);
        }
        difference
    }
}

fn latest<'a>(entries: impl Iterator<Item = &'a Entry>) -> Option<&'a Entry> {
    entries.reduce(|latest, entry| if latest.stamp.is_before(&entry.stamp) { entry } else { latest })
}

/// A truncate removes only the rows of its own table.
fn is_alive(entry: &Entry, truncate: Option<Stamp>) -> bool {
    let is_truncated = truncate.is_some_and(|truncate| entry.stamp.is_before(&truncate));
    entry.effect != Effect::Delete && (!is_truncated || entry.claim == Claim::Known(Owner::Foreign))
}

fn row_of(entry: &Entry) -> &[Digest] {
    if entry.effect == Effect::Delete { &[] } else { &entry.digests }
}

/// Replaces each placeholder with the key's `earlier` value.
fn inherit(digests: &mut [Digest], earlier: &[Digest]) {
    for (index, digest) in digests.iter_mut().enumerate().filter(|(_, digest)| **digest == UNCHANGED) {
        *digest = earlier.get(index).copied().unwrap_or(LOST);
    }
}
