//! Remembers the *strays* of a topic: the keys that are alive in a partition which they no longer hash to.
//!
//! After a repartition that is most of the table, so this is a hash table in a temporary file. It has hashes, and not
//! keys. If two keys have the same hash, a row is published again after a needless tombstone, which loses nothing.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;

use outfall_core::fault::Fault;

use super::touched::fault;

/// A slot has a key's hash, which is never zero, and then a partition.
const SLOT_BYTES: usize = size_of::<u64>() + size_of::<i32>();

pub struct Strays {
    file: File,
    slots: u64,
    hasher: RandomState,
}

impl Strays {
    /// `capacity` is the greatest number of calls of [`Strays::insert`].
    pub fn new(capacity: u64) -> Result<Strays, Fault> {
        let slots = capacity * 2 + 1;
        let file = tempfile::tempfile().map_err(fault)?;
        file.set_len(slots * SLOT_BYTES as u64).map_err(fault)?;
        Ok(Strays { file, slots, hasher: RandomState::new() })
    }

    pub fn insert(&self, key: &[u8], partition: i32) -> Result<(), Fault> {
        let hash = self.hash(key);
        let offset = self.probe(hash, |_| {}).map_err(fault)?;
        let slot = [&hash.to_le_bytes()[..], &partition.to_le_bytes()].concat();
        self.file.write_all_at(&slot, offset).map_err(fault)
    }

    /// Returns the partitions that were inserted for `key`.
    pub fn partitions_of(&self, key: &[u8]) -> Result<Vec<i32>, Fault> {
        let mut partitions = Vec::new();
        self.probe(self.hash(key), |partition| partitions.push(partition)).map_err(fault)?;
        Ok(partitions)
    }

    fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key).max(1)
    }

    /// Calls `on_match` for each slot that has `hash`, and returns the offset of the empty slot after them.
    fn probe(&self, hash: u64, mut on_match: impl FnMut(i32)) -> io::Result<u64> {
        let first = hash % self.slots;
        for index in (first..self.slots).chain(0..first) {
            let offset = index * SLOT_BYTES as u64;
            let mut slot = [0; SLOT_BYTES];
            self.file.read_exact_at(&mut slot, offset)?;
            let [found @ .., p0, p1, p2, p3] = slot;
            match u64::from_le_bytes(found) {
                0 => return Ok(offset),
                found if found == hash => on_match(i32::from_le_bytes([p0, p1, p2, p3])),
                _ => {}
            }
        }
        Err(io::Error::other("it has no free slot"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_has_the_partitions_that_were_inserted_for_it() {
        let strays = Strays::new(300).unwrap();
        for (key, partition) in (0..200).flat_map(|key| (0..key % 4).map(move |partition| (key, partition))) {
            strays.insert(key.to_string().as_bytes(), partition).unwrap();
        }
        for key in 0..200 {
            assert_eq!(strays.partitions_of(key.to_string().as_bytes()).unwrap(), Vec::from_iter(0..key % 4));
        }
    }
}
