//! The decisions that make delivery exactly once: where to start, what to skip, when to commit to Kafka, and
//! when to confirm progress to Postgres.
//!
//! # Why delivery is exactly once
//!
//! Postgres and Kafka cannot share a transaction, so a crash can always happen between a write to one and a
//! write to the other. Outfall therefore treats only one of them as the record of its progress: the
//! checkpoint in Kafka. The replication slot just makes Postgres keep the WAL, and is allowed to lag behind.
//!
//! ```text
//!           slot                      checkpoint                    end of WAL
//! WAL  ------|----------------------------|-----------------------------|
//!              published, but sent again    not yet published
//! ```
//!
//! 1. **Events and their checkpoint commit together,** in one Kafka transaction. After any crash, the saved
//!    checkpoint covers exactly the events that a `read_committed` consumer can see.
//! 2. **The slot is confirmed only up to a saved checkpoint.** So Postgres can still send every event that
//!    the checkpoint does not cover, and no event is lost.
//! 3. **A run skips the events that the checkpoint covers.** An event has the same position every time that
//!    Postgres sends it, so no event is published twice.
//! 4. **A run fences the previous producer before it relies on the checkpoint.** Fencing settles that
//!    producer's open transaction, and makes Kafka reject its later commits. So a worker that froze and wakes
//!    up cannot publish anything once the new run has started.
//! 5. **A run checks what it cannot control.** Someone can drop or advance the slot, alter the publication, or
//!    restore the database. If events may be missing, the connector stops with a fault.
//!
//! With at-least-once delivery there is no Kafka transaction and no fencing, so rules 1 and 4 do not hold. No
//! event is lost, but a crash can repeat some.
//!
//! # Files
//!
//! - `committer` decides when to commit and when to confirm (rules 1 and 2).
//! - `overlap` skips the events that Postgres sends again, and checks that they are the same (rules 3 and 5).
//! - `resume` decides how a run starts (rule 5), from the facts that `start_facts` defines. It uses `ownership` to
//!   check that the checkpoint is this connector's, and `source_checks` to check the sources and the publication.
//! - `simulation` tests all of these together. Nothing here does I/O or reads a clock, so the simulation can
//!   inject a crash at every step.
//!
//! The caller does the fencing and all other I/O.

mod committer;
mod overlap;
pub mod ownership;
mod resume;
#[cfg(test)]
mod simulation;
pub mod source_checks;
mod start_facts;

pub use committer::{CommitLimits, Committer, CommitterAction, CommitterInput, IdlePolicy};
pub use overlap::Overlap;
pub use resume::{StartPlan, check_before_fencing, check_topics, independent_gaps, replaced_topics, resume};
pub use start_facts::{Slot, StartFacts, Timeline};
