//! One run of one connector: from the first connection to a stop or a fault.
//!
//! A run is a reader task and a publisher, joined by a queue that is bounded in bytes, with a watch
//! beside them. Whichever fails first ends all three. Nothing is mended in place: the next run starts
//! from the beginning, so there is one way to recover, and every test goes through it.

pub mod catalog;
mod checkpoint_store;
mod context;
mod crash;
pub mod decoder;
mod encoders;
mod publisher;
pub mod queue;
mod reader;
mod runner;
pub mod signal;
pub mod start;
mod status;
pub mod topics;
mod traffic;
pub mod watch;

pub use catalog::patterns::resolve;
pub use catalog::{Catalog, read_topic_ids};
pub use checkpoint_store::{CheckpointStore, peek};
pub use context::RunContext;
pub use crash::step;
pub use decoder::Decoder;
pub use encoders::{change_encoder, column_layout, outbox_encoder, too_large, too_large_a_change, unbound};
pub use publisher::{End, send};
pub use runner::Runner;
pub use start::renamed_file::check_not_renamed;
pub use status::{SharedStatus, State, Status};
pub use traffic::{HotKey, Traffic, skew};
