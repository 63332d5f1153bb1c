//! Chooses the checkpoint that counts among the stored entries, and joins its head and its parts.

use std::collections::BTreeMap;

use super::changes::apply_lines;
use super::head::{CHECKPOINT_KEY, Chain, ERASED_KEY, Head, is_part_key};
use crate::checkpoint::stored::Checkpoint;
use crate::event::Lsn;
use crate::fault::{Code, Fault};
use crate::text::quoted;

/// The start of the keys that hold no current checkpoint.
const AUDIT_PREFIX: &str = "audit";

/// Keys with their latest values.
pub type Entries = BTreeMap<String, Vec<u8>>;

/// Whether a reader that goes backwards through a topic has read enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    Done,
    /// `records` is how many records at the end of the topic are likely to be enough. It is zero if that is unknown.
    Continue {
        records: u64,
    },
}

/// The heads and parts of either the current checkpoint or the erased one.
pub struct StoredCheckpoints<'a> {
    entries: &'a Entries,
    pub(super) prefix: &'static str,
    /// The heads with their keys. The highest checkpoint comes first.
    pub(super) heads: Vec<(&'a String, Head<Checkpoint>)>,
}

impl<'a> StoredCheckpoints<'a> {
    /// Fails if an entry is not Outfall's, so that a connector stops on a topic that another program writes to.
    pub fn current(entries: &'a Entries) -> Result<StoredCheckpoints<'a>, Fault> {
        Self::new(entries, CHECKPOINT_KEY, |key| !key.starts_with(AUDIT_PREFIX) && !is_part_key(key))
    }

    pub fn erased(entries: &'a Entries) -> Result<StoredCheckpoints<'a>, Fault> {
        Self::new(entries, ERASED_KEY, |key| key == ERASED_KEY)
    }

    fn new(
        entries: &'a Entries,
        prefix: &'static str,
        is_head: impl Fn(&str) -> bool,
    ) -> Result<StoredCheckpoints<'a>, Fault> {
        let mut heads = Vec::new();
        for (key, value) in entries.iter().filter(|(key, _)| is_head(key)) {
            heads.push((key, Head::decode(value)?));
        }
        heads.sort_by_key(|(_, head)| std::cmp::Reverse((head.checkpoint.rank(), head.run)));
        Ok(StoredCheckpoints { entries, prefix, heads })
    }

    /// `slot_lsn` is the slot's confirmed position, if it is known.
    pub fn search(&self, slot_lsn: Option<Lsn>) -> Search {
        let Some((_, highest)) = self.heads.first() else { return Search::Continue { records: 0 } };
        if let Some(chain) = &highest.chain
            && !chain.part_keys(self.prefix).all(|key| self.entries.contains_key(&key))
        {
            return Search::Continue { records: chain.records };
        }
        // Without fencing, the topic's last record may be a late write from a run that was frozen. So the search
        // continues until it finds a checkpoint that is at or above the slot.
        let is_current = |(key, head): &(&String, Head<Checkpoint>)| {
            *key == self.prefix || Some(head.checkpoint.lsn) >= slot_lsn
        };
        if self.heads.iter().any(is_current) { Search::Done } else { Search::Continue { records: 0 } }
    }

    /// Returns the highest checkpoint, and fails if a part of it is missing or has been altered.
    ///
    /// There is one exception. A frozen run may write a head after a later run has deleted its chain. The later run
    /// has not relied on that head, so the later run's checkpoint counts.
    pub fn highest(&self) -> Result<Option<Checkpoint>, Fault> {
        let mut broken: Option<(u64, Fault)> = None;
        for (key, head) in &self.heads {
            if broken.as_ref().is_some_and(|(broken_run, _)| head.run < *broken_run) {
                continue;
            }
            match self.join(head) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(damage) => broken = Some((head.run, damaged(key, &damage))),
            }
        }
        broken.map_or(Ok(None), |(_, fault)| Err(fault))
    }

    pub(super) fn part_keys(&self) -> impl Iterator<Item = &String> {
        self.entries.keys().filter(|key| key.starts_with(self.prefix) && is_part_key(key))
    }

    /// The error says what is wrong with the chain.
    fn join(&self, head: &Head<Checkpoint>) -> Result<Checkpoint, String> {
        let mut checkpoint = head.checkpoint.clone();
        let Some(chain) = &head.chain else { return Ok(checkpoint) };
        let mut found = Chain::new(chain.id.clone());
        let mut text = Vec::new();
        for key in chain.part_keys(self.prefix) {
            let part =
                self.entries.get(&key).ok_or_else(|| format!("its part {} is missing", quoted(&key)))?;
            found.add_part(part);
            text.extend_from_slice(part);
        }
        if found.digest != chain.digest {
            return Err("one of its parts has been altered".into());
        }
        // serde's error is dropped because it can quote the stored text.
        apply_lines(&mut checkpoint, &text).map_err(|_| "its parts are not ones that this release wrote")?;
        Ok(checkpoint)
    }
}

fn damaged(head_key: &str, damage: &str) -> Fault {
    Fault::new(
        Code::UnreadableCheckpoint,
        format!("the checkpoint under the key {} cannot be used, because {damage}", quoted(head_key)),
        "Restore the checkpoint topic, or the connector's rows in outfall.checkpoints, from a backup. \
         If there is none, delete that topic or those rows, check that the connector file has the present name of \
         every excluded column, and start the connector. It then says how to recover.",
    )
}
