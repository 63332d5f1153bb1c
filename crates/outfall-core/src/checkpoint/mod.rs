//! The checkpoint: a connector's record of how far it has published. It is stored as one JSON object.
//!
//! The serializable types here are the stored format, so their field names cannot change. A change that an
//! older release would misread needs a new [`Checkpoint::VERSION`], and every earlier version must still be
//! read. Version 2 only adds fields to version 1, and the next start fills them in.
//!
//! - `stored` has the checkpoint itself, and its JSON encoding.
//! - `identity` has the values that identify a slot, a publication and a transaction.
//! - `tables` has what the checkpoint remembers about each source.
//! - `backfill` has the progress of backfills and table snapshots.

mod backfill;
mod identity;
mod stored;
mod tables;

pub use backfill::{Backfill, BackfillPart, TableSnapshot};
pub use identity::{LatePublication, Publication, SlotIdentity, Transaction};
pub use stored::{Checkpoint, Cursor, Stage, TopicPin};
pub use tables::{Observation, Signing, SkippedTables, TrackedTable};
