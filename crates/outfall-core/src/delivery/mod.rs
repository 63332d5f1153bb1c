//! The decisions that make delivery exactly once: where to start, what to drop, when to commit and
//! when to tell Postgres. No I/O and no clock, so that a simulation can crash it at every step.

mod committer;
mod overlap;
pub mod ownership;
mod resume;
#[cfg(test)]
mod simulation;
pub mod sources;

pub use committer::{Action, Committer, IdlePolicy, Input, Limits};
pub use overlap::Overlap;
pub use resume::{
    Slot, StartFacts, StartPlan, Timeline, check_before_fencing, check_topics, independent_gaps,
    replaced_topics, resume,
};
