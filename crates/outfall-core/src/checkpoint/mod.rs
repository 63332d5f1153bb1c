//! The checkpoint: a connector's record of how far it has published. It is stored as JSON.
//!
//! The serializable types here are the stored format, so their field names cannot change. A change that an
//! older release would misread needs a new [`Checkpoint::VERSION`], and every earlier version must still be
//! read. Version 2 only adds fields to version 1, and the next start fills them in. Version 3 adds the
//! descriptions of tables, and stores a large checkpoint under several keys.
//!
//! - `stored` has the checkpoint itself, and its JSON encoding.
//! - `storage` divides a checkpoint between keys, and joins it again.
//! - `identity` has the values that identify a slot, a publication and a transaction.
//! - `tables` has what the checkpoint remembers about each source.
//! - `exclusions` has what it remembers about the tables that the file leaves out.
//! - `backfill` has the progress of backfills and table snapshots, and `resync` has what a resync adds to that.

mod backfill;
mod blocked;
mod exclusions;
mod identity;
mod resync;
pub mod storage;
mod stored;
mod tables;

pub use backfill::{AppliedMasking, Backfill, BackfillPart, TableSnapshot};
pub use exclusions::{ExcludedTable, Exclusions};
pub use identity::{LatePublication, Publication, SlotIdentity, Transaction};
pub use resync::{
    DeleteRefusal, Deletes, Resync, automatic_obstacle, dismiss_staleness, repair_keys, repair_rows,
    resync_for, resync_obstacle,
};
pub use stored::{BlockedFrom, Checkpoint, Cursor, Stage, TopicPin};
pub use tables::{CopiedCommits, Observation, Signing, SkippedTables, TrackedTable};
