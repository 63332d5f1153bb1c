//! Follows the keys that two rows may share until their transaction ends, as under a deferrable constraint.
//!
//! `UPDATE t SET id = id + 1` moves row 1 to the key 2, and only then moves row 2 away from it. A delete of the key 2
//! would remove the wrong row. So this keeps, for each key, a hash of the row that the topic got last. If a row with
//! other values leaves the key, the topic's row still exists, and the delete is left out. If the leaving row may be the
//! topic's, the delete is published. If another row may then remain, the key must be read afresh.
//!
//! A key without an entry has at most one row, so a shift of any number of rows needs only a few entries.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};

use outfall_core::event::Value;

/// The most keys that one transaction follows, which take about 20 MB. Beyond that, every deleted key is read afresh.
const MAX_KEYS: usize = 200_000;

/// The keys of the open transaction that may have no row, or several.
#[derive(Default)]
pub struct Duplicates {
    /// By the hash of the table and the key.
    keys: HashMap<u64, Holders>,
    /// How often the stream has described each table anew. That can change a row's values without an update.
    editions: HashMap<u32, u32>,
    /// Whether a row has taken a key that there was no room for.
    has_overflowed: bool,
}

struct Holders {
    /// The most rows that can have the key.
    at_most: u32,
    /// The row that the topic has for the key. `None` if it has none, or if that row's values are unknown.
    published: Option<RowPrint>,
}

/// One row of a table.
#[derive(Clone, Copy)]
pub struct KeyedRow {
    key: u64,
    print: Option<RowPrint>,
}

#[derive(Clone, Copy)]
struct RowPrint {
    edition: u32,
    hash: u64,
}

/// What is left of a key once a row has given it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remainder {
    NoRow,
    /// The topic's latest record for the key is of another row, which still has the key.
    PublishedRow,
    Unknown,
}

impl Duplicates {
    /// Records that the stream has described the table again.
    pub fn redescribe(&mut self, table_oid: u32) {
        if !self.keys.is_empty() {
            *self.editions.entry(table_oid).or_default() += 1;
        }
    }

    /// `whole_row` is `None` if the WAL has only a part of the row.
    pub fn identify<'a>(
        &self,
        table_oid: u32,
        key: impl Iterator<Item = Value<'a>>,
        whole_row: Option<&[Value<'a>]>,
    ) -> KeyedRow {
        let is_complete =
            |row: &&[Value<'_>]| row.iter().all(|it| matches!(it, Value::Text(_) | Value::Null));
        let edition = self.editions.get(&table_oid).copied().unwrap_or_default();
        let print = |row: &[Value<'a>]| RowPrint { edition, hash: self.hash(table_oid, row.iter().copied()) };
        KeyedRow { key: self.hash(table_oid, key), print: whole_row.filter(is_complete).map(print) }
    }

    fn hash<'a>(&self, table_oid: u32, values: impl Iterator<Item = Value<'a>>) -> u64 {
        let mut hasher = self.keys.hasher().build_hasher();
        table_oid.hash(&mut hasher);
        for value in values {
            match value {
                Value::Text(text) => Some(text).hash(&mut hasher),
                _ => None::<&[u8]>.hash(&mut hasher),
            }
        }
        hasher.finish()
    }

    /// Records that `row` has taken its key.
    pub fn arrive(&mut self, row: KeyedRow) {
        let has_room = self.keys.len() < MAX_KEYS;
        match self.keys.get_mut(&row.key) {
            Some(holders) if holders.at_most == 0 => drop(self.keys.remove(&row.key)),
            Some(holders) => {
                *holders = Holders { at_most: holders.at_most.saturating_add(1), published: row.print }
            }
            None if has_room => drop(self.keys.insert(row.key, Holders { at_most: 2, published: row.print })),
            None => self.has_overflowed = true,
        }
    }

    /// Records that an update has given `row` new values, and has kept its key.
    pub fn stay(&mut self, row: KeyedRow) {
        if let Some(holders) = self.keys.get_mut(&row.key) {
            holders.published = row.print;
        }
    }

    /// Records that `row` has given up its key.
    pub fn leave(&mut self, row: KeyedRow) -> Remainder {
        let Some(holders) = self.keys.get_mut(&row.key) else {
            // Such an entry only saves work later, so it leaves room for those that are needed.
            if self.keys.len() < MAX_KEYS / 2 {
                self.keys.insert(row.key, Holders { at_most: 0, published: None });
            }
            return if self.has_overflowed { Remainder::Unknown } else { Remainder::NoRow };
        };
        // Only a key that is not unique at all gets here, and its earlier delete has left the topic without a row.
        if holders.at_most == 0 && !self.has_overflowed {
            return Remainder::NoRow;
        }
        let is_other_row = holders.published.zip(row.print).is_some_and(|(published, leaving)| {
            published.edition == leaving.edition && published.hash != leaving.hash
        });
        holders.at_most = holders.at_most.saturating_sub(1);
        if !is_other_row {
            holders.published = None;
        }
        if holders.at_most <= 1 {
            self.keys.remove(&row.key);
        }
        if is_other_row { Remainder::PublishedRow } else { Remainder::Unknown }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;

    use super::*;

    fn row(duplicates: &Duplicates, key: usize, value: usize) -> KeyedRow {
        let cells = [key.to_le_bytes(), value.to_le_bytes()];
        let values = cells.each_ref().map(|cell| Value::Text(cell));
        duplicates.identify(1, values[..1].iter().copied(), Some(&values))
    }

    #[test]
    fn a_shift_in_either_direction_needs_no_reread_and_few_entries() {
        for (step, expected) in [(1, Remainder::PublishedRow), (-1, Remainder::NoRow)] {
            let mut duplicates = Duplicates::default();
            for key in 1..100 {
                let remainder = duplicates.leave(row(&duplicates, key, key));
                assert_eq!(remainder, if key == 1 { Remainder::NoRow } else { expected });
                duplicates.arrive(row(&duplicates, key.wrapping_add_signed(step), key));
                assert!(duplicates.keys.len() <= 2);
            }
        }
    }

    #[test]
    fn nothing_is_proved_across_a_new_description_or_beyond_the_limit() {
        let mut duplicates = Duplicates::default();
        duplicates.arrive(row(&duplicates, 0, 1));
        duplicates.redescribe(1);
        assert_eq!(duplicates.leave(row(&duplicates, 0, 2)), Remainder::Unknown);
        for key in 0..=MAX_KEYS {
            duplicates.arrive(KeyedRow { key: key as u64, print: None });
        }
        assert_eq!(duplicates.keys.len(), MAX_KEYS);
        assert_eq!(duplicates.leave(KeyedRow { key: MAX_KEYS as u64, print: None }), Remainder::Unknown);
    }

    proptest! {
        #![proptest_config(outfall_core::testing::seeded())]

        /// Each step gives one of five rows a key and a value, or deletes it. The transaction ends by deleting every
        /// duplicate.
        #[test]
        fn a_key_that_is_not_reread_is_right_in_the_topic(
            steps in prop::collection::vec((0..5usize, prop::option::of((0..4usize, 0..3usize))), 0..16),
        ) {
            let mut table = BTreeMap::from_iter((0..3).map(|id| (id, (id, 0))));
            let mut topic = BTreeMap::from_iter(table.values().copied());
            let mut duplicates = Duplicates::default();
            let mut reread = BTreeSet::new();
            let mut steps = steps.into_iter();
            while let Some((id, new)) = steps.next().or_else(|| {
                let mut keys = BTreeSet::new();
                table.iter().find(|(_, (key, _))| !keys.insert(*key)).map(|(id, _)| (*id, None))
            }) {
                let old = table.remove(&id);
                let is_staying = old.map(|old| old.0) == new.map(|new| new.0);
                if let Some((key, value)) = old.filter(|_| !is_staying) {
                    let remainder = duplicates.leave(row(&duplicates, key, value));
                    if remainder != Remainder::PublishedRow {
                        topic.remove(&key);
                    }
                    reread.extend((remainder == Remainder::Unknown).then_some(key));
                }
                if let Some((key, value)) = new {
                    let keyed = row(&duplicates, key, value);
                    if is_staying { duplicates.stay(keyed) } else { duplicates.arrive(keyed) }
                    table.insert(id, (key, value));
                    topic.insert(key, value);
                }
            }
            topic.extend(table.values().copied().filter(|(key, _)| reread.contains(key)));
            prop_assert_eq!(topic, BTreeMap::from_iter(table.into_values()));
        }
    }
}
