//! Finds and applies the changes in those fields of a checkpoint that grow with the number of tables.
//!
//! Only what has changed is copied and encoded. The rest is compared, and descriptions are compared by pointer first.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::checkpoint::stored::Checkpoint;

/// The fields that are stored in a chain, under the names that they have there. Every other field is written with each
/// save, so a field that grows with the tables belongs in this list.
const CHAINED_FIELDS: &[(&str, &dyn ChainedField)] = &[
    ("tables", &Field(|checkpoint| &mut checkpoint.tables)),
    ("descriptions", &Field(|checkpoint| &mut checkpoint.descriptions)),
    ("blocked_tables", &Field(|checkpoint| &mut checkpoint.blocked_tables)),
    ("snapshots", &Field(|checkpoint| &mut checkpoint.snapshots)),
    ("backfill_parts", &Field(|checkpoint| &mut checkpoint.backfill.parts)),
    ("partitions", &Field(|checkpoint| &mut checkpoint.partitions)),
    ("topic_ids", &Field(|checkpoint| &mut checkpoint.topic_ids)),
    ("excluded_tables", &Field(|checkpoint| &mut checkpoint.exclusions.tables)),
    ("passed_over", &Field(|checkpoint| &mut checkpoint.skipped_tables)),
];

/// The most items of a list that one splice removes and inserts, unless it replaces all that follows.
const MAX_SPLICE_ITEMS: usize = 64;

/// Makes the chained fields of `stored` equal to those of `next`, and returns the changes as a line of a chain. The
/// line is empty if nothing has changed. `next` stays as it is.
pub(super) fn catch_up(stored: &mut Checkpoint, next: &mut Checkpoint) -> String {
    let changes: BTreeMap<_, _> = CHAINED_FIELDS
        .iter()
        .filter_map(|(name, field)| Some((name, field.catch_up(stored, next)?)))
        .collect();
    if changes.is_empty() {
        return String::new();
    }
    serde_json::to_string(&changes).expect("the keys are strings") + "\n"
}

/// Applies each line of a chain to `checkpoint`.
pub(super) fn apply_lines(checkpoint: &mut Checkpoint, text: &[u8]) -> serde_json::Result<()> {
    for line in serde_json::Deserializer::from_slice(text).into_iter::<BTreeMap<&str, &RawValue>>() {
        for (name, change) in line? {
            let known = CHAINED_FIELDS.iter().find(|(known_name, _)| *known_name == name);
            let (_, field) = known.ok_or_else(|| serde_json::Error::custom("unknown field"))?;
            field.apply(checkpoint, change)?;
        }
    }
    Ok(())
}

pub(super) fn clear_chained_fields(checkpoint: &mut Checkpoint) {
    for (_, field) in CHAINED_FIELDS {
        field.clear(checkpoint);
    }
}

pub(super) fn swap_chained_fields(first: &mut Checkpoint, second: &mut Checkpoint) {
    for (_, field) in CHAINED_FIELDS {
        field.swap(first, second);
    }
}

/// Selects one field of a checkpoint.
struct Field<C>(fn(&mut Checkpoint) -> &mut C);

/// A [`Field`] of any type.
trait ChainedField {
    fn catch_up(&self, stored: &mut Checkpoint, next: &mut Checkpoint) -> Option<Box<RawValue>>;
    fn apply(&self, checkpoint: &mut Checkpoint, change: &RawValue) -> serde_json::Result<()>;
    fn clear(&self, checkpoint: &mut Checkpoint);
    fn swap(&self, first: &mut Checkpoint, second: &mut Checkpoint);
}

impl<C: Collection> ChainedField for Field<C> {
    fn catch_up(&self, stored: &mut Checkpoint, next: &mut Checkpoint) -> Option<Box<RawValue>> {
        let stored = self.0(stored);
        let next = self.0(next);
        if stored == next {
            return None;
        }
        let change = stored.change_to(next);
        let encoded = to_raw_value(&change).expect("a checkpoint has only string keys");
        stored.apply(change).expect("a change fits the value that it was found in");
        Some(encoded)
    }

    fn apply(&self, checkpoint: &mut Checkpoint, change: &RawValue) -> serde_json::Result<()> {
        self.0(checkpoint).apply(serde_json::from_str(change.get())?)
    }

    fn clear(&self, checkpoint: &mut Checkpoint) {
        *self.0(checkpoint) = C::default();
    }

    fn swap(&self, first: &mut Checkpoint, second: &mut Checkpoint) {
        std::mem::swap(self.0(first), self.0(second));
    }
}

/// A value whose changes can be stored without the rest of it.
trait Collection: Default + PartialEq {
    type Change: Serialize + DeserializeOwned;

    fn change_to(&self, next: &Self) -> Self::Change;
    /// Fails if the change was found in another value, and does not fit this one.
    fn apply(&mut self, change: Self::Change) -> serde_json::Result<()>;
}

trait Item: Clone + PartialEq + Serialize + DeserializeOwned {}

impl<T: Clone + PartialEq + Serialize + DeserializeOwned> Item for T {}

impl<T: Item> Collection for Option<T> {
    /// The new value.
    type Change = Self;

    fn change_to(&self, next: &Self) -> Self {
        next.clone()
    }

    fn apply(&mut self, change: Self) -> serde_json::Result<()> {
        *self = change;
        Ok(())
    }
}

impl<K: Item + Ord, V: Item> Collection for BTreeMap<K, V> {
    /// The new value of each key that has changed. `None` removes the key, so `V` must never encode as `null`.
    type Change = BTreeMap<K, Option<V>>;

    fn change_to(&self, next: &Self) -> Self::Change {
        let removed = self.keys().filter(|key| !next.contains_key(key)).map(|key| (key.clone(), None));
        let changed = next.iter().filter(|(key, value)| self.get(key) != Some(value));
        removed.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
    }

    fn apply(&mut self, change: Self::Change) -> serde_json::Result<()> {
        for (key, value) in change {
            match value {
                Some(value) => self.insert(key, value),
                None => self.remove(&key),
            };
        }
        Ok(())
    }
}

/// Replaces a run of items in a list. `at` is an index into the list as the earlier splices have left it.
#[derive(Serialize, Deserialize)]
struct Splice<T> {
    at: usize,
    remove: usize,
    insert: Vec<T>,
}

impl<T: Item> Collection for Vec<T> {
    type Change = Vec<Splice<T>>;

    fn change_to(&self, next: &Self) -> Self::Change {
        let same_at_end =
            self.iter().rev().zip(next.iter().rev()).take_while(|(old, new)| old == new).count();
        let mut old = &self[..self.len() - same_at_end];
        let mut new = &next[..next.len() - same_at_end];
        let mut at = 0;
        let mut splices = Vec::new();
        loop {
            let same = old.iter().zip(new).take_while(|(old, new)| old == new).count();
            (old, new, at) = (&old[same..], &new[same..], at + same);
            if old.is_empty() && new.is_empty() {
                return splices;
            }
            let (remove, insert) = nearest_common_item(old, new).unwrap_or((old.len(), new.len()));
            splices.push(Splice { at, remove, insert: new[..insert].to_vec() });
            (old, new, at) = (&old[remove..], &new[insert..], at + insert);
        }
    }

    fn apply(&mut self, change: Self::Change) -> serde_json::Result<()> {
        for Splice { at, remove, insert } in change {
            let end = at.checked_add(remove).filter(|end| *end <= self.len());
            let end = end.ok_or_else(|| serde_json::Error::custom("a splice lies outside its list"))?;
            self.splice(at..end, insert);
        }
        Ok(())
    }
}

/// Returns the indexes of an item that both lists have, as near to their starts as possible.
fn nearest_common_item<T: PartialEq>(old: &[T], new: &[T]) -> Option<(usize, usize)> {
    let max_sum = MAX_SPLICE_ITEMS.min(old.len() + new.len());
    let mut pairs = (1..=max_sum).flat_map(|sum| (0..=sum).map(move |in_old| (in_old, sum - in_old)));
    pairs.find(|&(in_old, in_new)| old.get(in_old).is_some_and(|item| new.get(in_new) == Some(item)))
}
