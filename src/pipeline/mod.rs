//! One run of one connector, from its first connection until it is stopped or a fault ends it.
//!
//! ```text
//! Postgres ──▶ reader ──▶ queue ──▶ publisher ──▶ checkpoint store ──▶ Kafka
//!    ▲        (decoder)                 │
//!    └───── confirms the slot, once the checkpoint is saved
//! ```
//!
//! A run begins with the start protocol, which takes the slot and loads the checkpoint. Three parts then work side by
//! side: the *reader* reads from Postgres, the *publisher* writes to Kafka, and the *watch* checks regularly for
//! changes that the stream does not show. A failure of one ends all three.
//!
//! Nothing is repaired in place. The next run goes through the start protocol again, so there is only one way to
//! recover, and every test uses it. [`outfall_core::delivery`] explains why this delivers each event exactly once.
//!
//! # How an event travels
//!
//! 1. `reader` takes the insert from the replication stream, and passes it to the decoder. The stream is
//!    `src/postgres/wire/stream.rs`, which reads the socket and parses each message with [`outfall_core::pgoutput`].
//! 2. `decoder/` gives the row its position, and skips it if the checkpoint covers that position.
//! 3. `src/dead_letters/filter.rs` calls the `OutboxEncoder`, which adds the row's event to a batch. If the event is
//!    bad or must wait for an earlier one, the filter can keep the row as a dead letter instead.
//! 4. `queue` carries the batch to the publisher. It is bounded in bytes, so a slow Kafka slows the reader.
//! 5. `publisher` hands the event to the producer (`src/kafka/producer/send.rs`), and asks the `Committer` whether to
//!    commit.
//! 6. `checkpoint_store/` commits the events together with the checkpoint that covers them.
//! 7. Only then does `publisher` confirm that checkpoint's LSN to Postgres, through `src/postgres/wire/reporter.rs`.
//!    Postgres may now discard the WAL.
//!
//! Besides events, a batch holds *marks*. A mark tells the publisher how far the stream has got, for example that a
//! Postgres transaction has ended.
//!
//! # The other files
//!
//! | File | Job |
//! |---|---|
//! | `runner` | Starts a run's parts, and retries at once after the failures that a new run can handle |
//! | `snapshot_barrier` | Recognises a repeated failure at a row of a table snapshot |
//! | `repair_pause` | Tells a command's pause of the connector from an outage |
//! | `start/` | The start protocol, the first start, and adding sources |
//! | `commit_limits` | How large and how old a Kafka transaction may grow |
//! | `context` | What a run knows about its connector and about earlier runs |
//! | `catalog/` | Compares the connector file with the database |
//! | `describe` | Reads the catalog for the descriptions of ordinary tables |
//! | `encoders` | Builds the encoder for one version of a table |
//! | `signal` | Sends requests to a run through the WAL |
//! | `watch` | Checks regularly for changes that the stream does not show |
//! | `contracts` | Puts the contracts in force, and takes up changes to their files |
//! | `heartbeat` | Writes the records of `[heartbeat]` while the run is healthy |
//! | `maintenance` | Deletes rows that are no longer needed, in the background |
//! | `status` | The connector's state and counters, for health checks, metrics and `outfall status` |
//! | `progress` | Updates that status as the publisher works |
//! | `traffic` | Finds hot keys and uneven partitions |
//! | `topics` | Finds the topics that hold a connector's events |
//! | `crash` | The crash points, at which tests kill or freeze the process |

pub mod blocked_tables;
pub mod catalog;
mod checkpoint_store;
mod commit_limits;
mod context;
mod contracts;
mod crash;
pub mod decoder;
pub mod describe;
mod encoders;
pub mod event_counts;
mod heartbeat;
mod maintenance;
mod progress;
mod publisher;
pub mod queue;
mod reader;
mod repair_pause;
mod runner;
mod schema_changes;
pub mod signal;
mod snapshot_barrier;
pub mod start;
mod status;
pub mod topics;
mod traffic;
pub mod watch;

pub use catalog::resolve::resolve;
pub use catalog::{Catalog, read_topic_ids};
pub use checkpoint_store::{CheckpointStore, peek_checkpoint};
pub use context::RunContext;
pub use crash::crash_point;
pub use decoder::Decoder;
pub use encoders::{
    change_encoder, change_too_large, column_layout, no_encoder_fault, outbox_encoder, present_encoder,
    present_version, row_too_large,
};
pub use publisher::send;
pub use runner::{End, Runner};
pub use start::renamed_file::check_not_renamed;
pub use status::{SharedStatus, State, Status};
pub use traffic::{HotKey, Traffic, skew};
