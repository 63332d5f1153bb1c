//! Sends records and makes them durable, either with a transaction or by waiting for every acknowledgement.
//!
//! A [`Producer`] must not be used after its first error. The next producer fences it, which settles its open
//! transaction, and the checkpoint then shows what was committed.
//!
//! A run can be stopped during any wait, because each wait is either cut into short slices or made on another
//! thread.
//!
//! The producer itself is in four files:
//!
//! - `state`: the `Producer` type, and how it connects.
//! - `open_topic`: finds or creates an event's topic.
//! - `send`: queues one record.
//! - `commit`: fences, flushes, commits and aborts.
//!
//! The other files support it:
//!
//! - `partitioner` chooses a key's partition.
//! - `send_window` and `first_request` decide when the producer must flush before it queues more.
//! - `failure` says why publishing failed, and `blame` finds the event that a broker refused.
//! - `topic_rules` remembers such refusals, so that similar events need not be sent.

mod blame;
mod commit;
mod failure;
mod first_request;
mod open_topic;
mod partitioner;
mod send;
mod send_window;
mod state;
mod topic_rules;

pub use failure::Failure;
pub use partitioner::partition;
pub use state::Producer;
pub use topic_rules::TopicRules;
