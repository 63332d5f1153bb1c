//! The head of a stored checkpoint, and the keys under which heads and parts are stored.

use std::hash::Hasher;

use fnv::FnvHasher;
use serde::{Deserialize, Serialize};

use crate::checkpoint::stored::{Checkpoint, not_a_checkpoint};
use crate::fault::Fault;

/// The key of the head with exactly-once delivery, and the start of every key of a current checkpoint.
pub const CHECKPOINT_KEY: &str = "checkpoint";
/// The key of the head that is kept when a connector's offsets are deleted, and the start of its parts' keys.
pub const ERASED_KEY: &str = "audit-erased";
const PART_MARK: &str = ".part-";

#[derive(Serialize)]
pub(super) struct Head<C> {
    /// If there is a `chain`, the fields that it holds are empty here.
    #[serde(flatten)]
    pub checkpoint: C,
    /// The number of the run that wrote this head. It is higher than that of every head that the run found.
    pub run: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The chain that this save deletes after it has stored the head. If the save is cut short, the next run does so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<Chain>,
}

impl Head<Checkpoint> {
    pub fn decode(bytes: &[u8]) -> Result<Head<Checkpoint>, Fault> {
        #[derive(Deserialize)]
        struct StorageFields {
            #[serde(default)]
            run: u64,
            chain: Option<Chain>,
            replaces: Option<Chain>,
        }
        let checkpoint = Checkpoint::decode_head(bytes)?;
        let StorageFields { run, chain, replaces } =
            serde_json::from_slice(bytes).map_err(|_| not_a_checkpoint())?;
        if chain.iter().chain(&replaces).any(|chain| chain.parts > Chain::MAX_PARTS) {
            return Err(not_a_checkpoint());
        }
        Ok(Head { checkpoint, run, chain, replaces })
    }
}

/// What a head records about its chain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Chain {
    pub id: String,
    pub parts: u32,
    /// The 64-bit FNV-1a hash of the parts, in order.
    pub digest: u64,
    /// How many records have been written since the chain began. It tells a reader of a topic how far back to go.
    pub records: u64,
}

impl Chain {
    /// The limit for `parts`, which keeps a damaged head from naming billions of keys.
    pub const MAX_PARTS: u32 = 1_000_000;

    pub fn new(id: String) -> Chain {
        Chain { id, parts: 0, digest: FnvHasher::default().finish(), records: 0 }
    }

    pub fn add_part(&mut self, part: &[u8]) {
        let mut hasher = FnvHasher::with_key(self.digest);
        hasher.write(part);
        self.digest = hasher.finish();
        self.parts += 1;
    }

    /// `prefix` is [`CHECKPOINT_KEY`] or [`ERASED_KEY`].
    pub fn part_key(&self, prefix: &str, number: u32) -> String {
        format!("{prefix}{PART_MARK}{}-{number}", self.id)
    }

    pub fn part_keys(&self, prefix: &str) -> impl Iterator<Item = String> {
        (0..self.parts).map(move |number| self.part_key(prefix, number))
    }
}

pub fn is_part_key(key: &str) -> bool {
    let after_prefix = key.strip_prefix(CHECKPOINT_KEY).or_else(|| key.strip_prefix(ERASED_KEY));
    after_prefix.is_some_and(|rest| rest.starts_with(PART_MARK))
}
