//! Remembers every key that the stream writes to one topic, in a temporary file.
//!
//! A comparison can take hours, so the keys would not fit in memory. The file has a hash of eight bytes for each
//! record. If two keys have the same hash, a key that could have been deleted stays, which loses nothing.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use outfall_core::capture::EncodedKey;
use outfall_core::event::Batch;
use outfall_core::fault::{Code, Fault};

const HASH_BYTES: usize = size_of::<u64>();
const READ_BYTES: usize = 64 * 1024;

/// Clones share one file. The reader appends to it, and the task that finds the extra keys reads it.
#[derive(Clone)]
pub struct TouchedKeys {
    topic: String,
    file: Arc<File>,
}

impl TouchedKeys {
    pub fn new(topic: &str) -> Result<TouchedKeys, Fault> {
        Ok(TouchedKeys { topic: topic.into(), file: Arc::new(tempfile::tempfile().map_err(fault)?) })
    }

    /// Appends the keys of the batch's records for the topic.
    pub fn record(&self, batch: &Batch) -> Result<(), Fault> {
        let events = batch.events().filter(|event| event.topic() == self.topic.as_bytes());
        let hashes = Vec::from_iter(events.filter_map(|event| event.key()).flat_map(hash));
        (&*self.file).write_all(&hashes).map_err(fault)
    }

    /// Removes from `keys` each one that was recorded after the first `start` bytes of the file. Returns the `start`
    /// from which a later call continues.
    pub fn remove_from(&self, keys: &mut Vec<EncodedKey>, mut start: u64) -> Result<u64, Fault> {
        let mut untouched = HashSet::<_>::from_iter(keys.iter().map(|key| hash(&key.bytes)));
        // The reader may be in the middle of an append.
        let end = self.file.metadata().map_err(fault)?.len() / HASH_BYTES as u64 * HASH_BYTES as u64;
        let mut buffer = vec![0; READ_BYTES];
        while start < end && !untouched.is_empty() {
            let part = &mut buffer[..(end - start).min(READ_BYTES as u64) as usize];
            self.file.read_exact_at(part, start).map_err(fault)?;
            for touched in part.chunks_exact(HASH_BYTES) {
                untouched.remove(touched);
            }
            start += part.len() as u64;
        }
        keys.retain(|key| untouched.contains(&hash(&key.bytes)));
        Ok(start)
    }
}

fn hash(key: &[u8]) -> [u8; HASH_BYTES] {
    let mut hasher = DefaultHasher::new();
    hasher.write(key);
    hasher.finish().to_le_bytes()
}

pub fn fault(error: io::Error) -> Fault {
    let cause = format!("could not use a temporary file for a resync: {error}");
    Fault::new(Code::File, cause, "Set TMPDIR to a writable folder with free space.")
}

#[cfg(test)]
mod tests {
    use outfall_core::event::Position;

    use super::*;

    fn record(touched: &TouchedKeys, topic: &str, key: &str) {
        let mut batch = Batch::default();
        let mut event = batch.start_event(0, Position::default(), 0);
        event.topic(|out| out.write_all(topic.as_bytes())).unwrap();
        event.key(|out| out.write_all(key.as_bytes())).unwrap();
        event.finish();
        touched.record(&batch).unwrap();
    }

    #[test]
    fn a_key_is_removed_if_its_topic_got_it_before_either_check() {
        let key = |text: &str| EncodedKey { partition: 0, bytes: text.into(), is_stray: false };
        let mut keys = vec![key("early"), key("late"), key("elsewhere")];
        let touched = TouchedKeys::new("ours").unwrap();
        record(&touched, "ours", "early");
        record(&touched, "other", "elsewhere");
        let checked = touched.remove_from(&mut keys, 0).unwrap();
        record(&touched, "ours", "late");
        touched.remove_from(&mut keys, checked).unwrap();
        assert_eq!(keys, [key("elsewhere")]);
    }
}
