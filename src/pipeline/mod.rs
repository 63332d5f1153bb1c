//! One run of one connector, from its first connection until it is stopped or a fault ends it.
//!
//! ```text
//! Postgres ──▶ reader ──▶ queue ──▶ publisher ──▶ checkpoint store ──▶ Kafka
//!    ▲        (decoder)                 │
//!    └───── confirms the slot, once the checkpoint is saved
//! ```
//!
//! A run begins with the start protocol, which takes the slot and loads the checkpoint. The reader, the
//! publisher and the watch then run side by side, and a failure of one ends all three. Nothing is repaired in
//! place. The next run goes through the start protocol again, so there is only one way to recover, and every
//! test uses it. [`outfall_core::delivery`] explains why this delivers each event exactly once.
//!
//! # How an event travels
//!
//! 1. `reader` takes the insert from the replication stream, and passes it to the decoder.
//! 2. `decoder/` gives the row its position, skips it if the checkpoint covers it, and otherwise encodes it
//!    into a batch.
//! 3. `queue` carries the batch to the publisher. It is bounded in bytes, so a slow Kafka slows the reader.
//! 4. `publisher` hands the event to the Kafka producer, and asks the `Committer` whether to commit.
//! 5. `checkpoint_store/` commits the events together with the checkpoint that covers them.
//! 6. Only then does `publisher` confirm that checkpoint's LSN to Postgres, which may now discard the WAL.
//!
//! # The other files
//!
//! | File | Job |
//! |---|---|
//! | `runner` | Puts a run together, and starts another at once where that can get past a failure |
//! | `start/` | The start protocol, the first start, and adding sources |
//! | `context` | What a run knows about its connector and about earlier runs |
//! | `catalog/` | Compares the connector file with the database |
//! | `encoders` | Builds the encoder for one version of a table |
//! | `signal` | Sends requests to a run through the WAL |
//! | `watch` | Checks regularly for changes that the stream does not show |
//! | `maintenance` | Deletes rows that are no longer needed, in the background |
//! | `status` | The connector's state and counters, for health checks, metrics and `outfall status` |
//! | `progress` | Updates that status as the publisher works |
//! | `traffic` | Finds hot keys and uneven partitions |
//! | `topics` | Finds the topics that hold a connector's events |
//! | `crash` | The crash points, at which tests kill or freeze the process |

pub mod catalog;
mod checkpoint_store;
mod context;
mod crash;
pub mod decoder;
mod encoders;
mod maintenance;
mod progress;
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
pub use checkpoint_store::{CheckpointStore, peek_checkpoint};
pub use context::RunContext;
pub use crash::step;
pub use decoder::Decoder;
pub use encoders::{
    change_encoder, change_too_large, column_layout, no_encoder_fault, outbox_encoder, row_too_large,
};
pub use publisher::send;
pub use runner::{End, Runner};
pub use start::renamed_file::check_not_renamed;
pub use status::{SharedStatus, State, Status};
pub use traffic::{HotKey, Traffic, skew};
