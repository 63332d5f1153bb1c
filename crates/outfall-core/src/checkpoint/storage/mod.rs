//! Stores a checkpoint as values under keys, so that a save costs the same however many tables there are.
//!
//! A few fields of a checkpoint grow with the tables, and seldom change. They go into a *chain*, and the other fields
//! go into the *head*. A chain is a text with one JSON object on each line. The first line has those fields in full,
//! and each later line has what one save changed in them. The text is cut into numbered *parts*, each under a key of
//! its own, so no description is too large for a Kafka message.
//!
//! ```text
//! checkpoint.part-5f…-0   {"descriptions":{"16390":{…},"16402":{…    a run's first save
//! checkpoint.part-5f…-1   …}},"tables":[…]}
//! checkpoint.part-5f…-2   {"descriptions":{"16402":{…}}}             a later save, after a migration
//! checkpoint              {"lsn":…,"chain":{"id":"5f…","parts":3,…}}  every save
//! ```
//!
//! A checkpoint with few tables has no chain, and its head holds everything. Versions 1 and 2 are such heads.
//!
//! These rules make the scheme safe without transactions, and under compaction:
//!
//! - A part is never overwritten, and only one run writes to a chain. So a save that is cut short, or a late save by
//!   a frozen run, cannot change what another head refers to.
//! - A save stores its parts, then its head, and only then deletes what the head has replaced.
//! - The head has the number of parts and their digest. A reader gets the whole checkpoint, or a fault.
//!
//! A start reads the topic back to the first part of the chain. To keep that distance short, the writer begins a new
//! chain once the later saves have written twice as much as the first line. That adds at most half to their cost.
//!
//! - `head` has the head's format, and the keys of the parts.
//! - `changes` lists the fields that go into a chain, and finds and applies their changes.
//! - `writer` turns each checkpoint into the entries to write, and `reader` turns entries back into a checkpoint.

mod changes;
mod head;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use head::{CHECKPOINT_KEY, ERASED_KEY, is_part_key};
pub use reader::{Entries, Search, StoredCheckpoints};
pub use writer::{CheckpointWriter, Save};

/// The limit for the first line of a chain. With its later lines, a chain has at most three times this size.
const MAX_FIRST_LINE_BYTES: usize = 128 * 1024 * 1024;
/// The most that a reader holds in memory. It has room for a chain of the largest size, and for its successor.
pub const MAX_STORED_BYTES: usize = 8 * MAX_FIRST_LINE_BYTES;
