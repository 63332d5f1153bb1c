//! Turns each checkpoint of one run into the entries that must be written and deleted.

use std::collections::BTreeSet;

use super::MAX_FIRST_LINE_BYTES;
use super::changes::{catch_up, clear_chained_fields, swap_chained_fields};
use super::head::{CHECKPOINT_KEY, Chain, Head};
use super::reader::StoredCheckpoints;
use crate::checkpoint::stored::Checkpoint;
use crate::fault::{Code, Fault};

/// The chained fields stay in the head while they are no larger than this.
const MAX_UNCHAINED_BYTES: usize = 1024;
const MAX_PART_BYTES: usize = 64 * 1024;
/// The room that a Kafka message needs beside a part, for its key and the headers of its batch.
const MESSAGE_OVERHEAD_BYTES: usize = 256;
/// A chain is replaced once the later saves have written this many times the size of its first line.
const GROWTH_FACTOR: usize = 2;
/// A chain is never replaced before the later saves have written this much.
const MIN_GROWTH_BYTES: usize = 64 * 1024;

/// The writes of one save. Without a transaction, each field must be stored before the next one is begun.
#[derive(Debug)]
pub struct Save {
    pub parts: Vec<(String, Vec<u8>)>,
    /// The key of the head, and its value. `None` deletes the key.
    pub head: (String, Option<Vec<u8>>),
    /// The keys of other runs' heads, which are to be deleted.
    pub obsolete_heads: Vec<String>,
    /// The keys of parts that no head needs any more, which are to be deleted.
    pub obsolete_parts: Vec<String>,
}

/// Assumes that every [`Save`] is carried out. After one has failed, the writer must not be used again.
pub struct CheckpointWriter {
    head_key: String,
    part_prefix: &'static str,
    part_bytes: usize,
    run: u64,
    next_chain_id: u64,
    /// `None` before the first save, and while the head holds everything.
    open: Option<OpenChain>,
    /// The keys that the next save deletes.
    obsolete_heads: Vec<String>,
    obsolete_parts: Vec<String>,
}

struct OpenChain {
    chain: Chain,
    /// Its chained fields are what a reader of the chain gets.
    stored: Checkpoint,
    /// How much more may be written before the chain is replaced.
    bytes_left: usize,
}

impl CheckpointWriter {
    /// `random` keeps this writer's chains apart from those of other runs.
    pub fn new(head_key: String, max_message_bytes: usize, random: u64) -> CheckpointWriter {
        let part_bytes = max_message_bytes.saturating_sub(MESSAGE_OVERHEAD_BYTES);
        CheckpointWriter {
            head_key,
            part_prefix: CHECKPOINT_KEY,
            part_bytes: part_bytes.clamp(MESSAGE_OVERHEAD_BYTES, MAX_PART_BYTES),
            run: 1,
            next_chain_id: random,
            open: None,
            obsolete_heads: Vec::new(),
            obsolete_parts: Vec::new(),
        }
    }

    /// Makes the next save replace everything in `stored`. No run that wrote to it may still hold the slot.
    pub fn take_over(&mut self, stored: &StoredCheckpoints) {
        self.part_prefix = stored.prefix;
        self.run = stored.heads.iter().map(|(_, head)| head.run).max().unwrap_or(0).saturating_add(1);
        self.open = None;
        let other_heads = stored.heads.iter().map(|(key, _)| *key).filter(|key| **key != self.head_key);
        // The reader may not have gone back far enough to see every part that a head names.
        let chains = stored.heads.iter().flat_map(|(_, head)| head.chain.iter().chain(&head.replaces));
        let mut parts: BTreeSet<String> = chains.flat_map(|chain| chain.part_keys(stored.prefix)).collect();
        parts.extend(stored.part_keys().cloned());
        self.obsolete_heads = other_heads.cloned().collect();
        self.obsolete_parts = parts.into_iter().collect();
    }

    /// Returns the writes that store `checkpoint`, which is left as it was.
    pub fn save(&mut self, checkpoint: &mut Checkpoint) -> Result<Save, Fault> {
        let mut replaced = None;
        if let Some(mut open) = self.open.take() {
            let line = catch_up(&mut open.stored, checkpoint);
            if line.len() < open.bytes_left && self.has_room(&open.chain, &line) {
                open.bytes_left -= line.len();
                return Ok(self.append(open, &line, checkpoint, None));
            }
            self.obsolete_parts.extend(open.chain.part_keys(self.part_prefix));
            replaced = Some(open.chain);
        }

        let mut stored = checkpoint.clone();
        clear_chained_fields(&mut stored);
        let line = catch_up(&mut stored, checkpoint);
        if line.len() <= MAX_UNCHAINED_BYTES.min(self.part_bytes / 2) {
            let head = encode(&Head { checkpoint, run: self.run, chain: None, replaces: replaced });
            return Ok(self.finish(Vec::new(), Some(head)));
        }
        let chain = Chain::new(format!("{:016x}", self.next_chain_id));
        self.next_chain_id = self.next_chain_id.wrapping_add(1);
        if line.len() > MAX_FIRST_LINE_BYTES || !self.has_room(&chain, &line) {
            return Err(too_large(line.len()));
        }
        let bytes_left = MIN_GROWTH_BYTES.max(GROWTH_FACTOR * line.len());
        Ok(self.append(OpenChain { chain, stored, bytes_left }, &line, checkpoint, replaced))
    }

    /// Returns the writes that delete the checkpoint.
    pub fn delete(&mut self) -> Save {
        if let Some(open) = self.open.take() {
            self.obsolete_parts.extend(open.chain.part_keys(self.part_prefix));
        }
        self.finish(Vec::new(), None)
    }

    fn has_room(&self, chain: &Chain, line: &str) -> bool {
        // A part ends between two characters, so it may be up to three bytes short.
        chain.parts as usize + line.len().div_ceil(self.part_bytes - 3) <= Chain::MAX_PARTS as usize
    }

    /// Adds `line` to the chain, and keeps the chain open for the next save.
    fn append(
        &mut self,
        mut open: OpenChain,
        line: &str,
        checkpoint: &mut Checkpoint,
        replaces: Option<Chain>,
    ) -> Save {
        let mut parts = Vec::new();
        let mut rest = line;
        while !rest.is_empty() {
            // Postgres stores a part as text, so each must be valid UTF-8.
            let (part, after) = rest.split_at(rest.floor_char_boundary(self.part_bytes));
            parts.push((open.chain.part_key(self.part_prefix, open.chain.parts), part.as_bytes().to_vec()));
            open.chain.add_part(part.as_bytes());
            rest = after;
        }
        open.chain.records +=
            (parts.len() + 1 + self.obsolete_heads.len() + self.obsolete_parts.len()) as u64;

        // The chained fields are set aside while the head is encoded, because a copy without them would cost more.
        let mut aside = Checkpoint::first(
            checkpoint.lsn,
            checkpoint.source.clone(),
            checkpoint.publication.clone(),
            vec![],
        );
        swap_chained_fields(checkpoint, &mut aside);
        let chain = Some(open.chain.clone());
        let head = encode(&Head { checkpoint: &*checkpoint, run: self.run, chain, replaces });
        swap_chained_fields(checkpoint, &mut aside);

        open.bytes_left = open.bytes_left.saturating_sub(head.len());
        self.open = Some(open);
        self.finish(parts, Some(head))
    }

    fn finish(&mut self, parts: Vec<(String, Vec<u8>)>, head: Option<Vec<u8>>) -> Save {
        let obsolete_heads = std::mem::take(&mut self.obsolete_heads);
        let obsolete_parts = std::mem::take(&mut self.obsolete_parts);
        Save { parts, head: (self.head_key.clone(), head), obsolete_heads, obsolete_parts }
    }
}

fn encode(head: &Head<impl serde::Serialize>) -> Vec<u8> {
    serde_json::to_vec(head).expect("a checkpoint has only string keys")
}

fn too_large(bytes: usize) -> Fault {
    let cause = format!(
        "the checkpoint needs {} MiB to describe the connector's tables, and the limit is {} MiB",
        bytes.div_ceil(1 << 20),
        MAX_FIRST_LINE_BYTES >> 20
    );
    Fault::new(Code::File, cause, "Divide the tables between several connectors.")
}
