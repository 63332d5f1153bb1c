//! The keys of one table whose rows must be read afresh, because the stream alone has left the topic wrong for them.

use serde::{Deserialize, Serialize};

use super::definition::is_default;
use crate::event::Lsn;

/// With more keys than this, or with more bytes in their values, the whole table becomes stale instead.
const MAX_KEYS: usize = 5000;
const MAX_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rereads {
    /// The numbers of the record key's columns.
    pub columns: Vec<u16>,
    /// Sorted by their values.
    pub keys: Vec<WantedKey>,
    /// The size of all the keys' values.
    bytes: usize,
    /// The latest cause, which becomes the reason if the table becomes stale.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WantedKey {
    /// The text of each key column. `None` is NULL.
    pub values: Vec<Option<String>>,
    /// The latest commit that has asked for the row.
    pub since: Lsn,
    /// Whether the topic may have the key although the table lacks it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub may_be_extra: bool,
    /// Whether nothing is published if several rows have the key. No record could make such a key right.
    #[serde(default, skip_serializing_if = "is_default")]
    pub must_be_unique: bool,
}

impl WantedKey {
    fn bytes(&self) -> usize {
        self.values.iter().flatten().map(String::len).sum()
    }
}

impl Rereads {
    pub(super) fn new(columns: Vec<u16>) -> Rereads {
        Rereads { columns, keys: Vec::new(), bytes: 0, reason: String::new() }
    }

    pub(super) fn add(&mut self, key: WantedKey) {
        match self.keys.binary_search_by(|other| other.values.cmp(&key.values)) {
            Ok(index) => {
                let known = &mut self.keys[index];
                known.since = known.since.max(key.since);
                known.may_be_extra |= key.may_be_extra;
                known.must_be_unique &= key.must_be_unique;
            }
            Err(index) => {
                self.bytes += key.bytes();
                self.keys.insert(index, key);
            }
        }
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.keys.len() > MAX_KEYS || self.bytes > MAX_BYTES
    }

    /// Returns the `count` keys that have waited longest, sorted by their values.
    pub fn oldest(&self, count: usize) -> Vec<WantedKey> {
        let mut keys = Vec::from_iter(&self.keys);
        keys.sort_by_key(|key| key.since);
        keys.truncate(count);
        keys.sort_by_key(|key| &key.values);
        keys.into_iter().cloned().collect()
    }

    /// Removes the keys that [`Rereads::oldest`] has returned, apart from any that has been asked for again since.
    pub(super) fn remove(&mut self, done: &[WantedKey]) {
        self.keys.retain(|key| {
            let found = done.binary_search_by(|other| other.values.cmp(&key.values));
            !found.is_ok_and(|index| done[index] == *key)
        });
        self.bytes = self.keys.iter().map(WantedKey::bytes).sum();
    }
}
