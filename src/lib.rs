//! Outfall publishes a Postgres outbox to Kafka. `docs/architecture.md` explains how.
//!
//! | Folder | What it holds |
//! |---|---|
//! | `pipeline/` | One run of a connector, from the replication slot to a Kafka commit |
//! | `backfill/` | Publishing the rows that a table already had |
//! | `table_topic/` | Folding a table's topic, and comparing it with the table |
//! | `wal_messages/` | Events that are written to the WAL without a table row |
//! | `contracts/` | Checking payloads against schemas |
//! | `dead_letters/` | Storing, retrying and replaying events that could not be published |
//! | `cleanup/` | Deleting outbox rows after they are published |
//! | `sandboxes/` | Test versions of a consumer, and the server that assigns records to them |
//! | `inbox/` | Commands for the tables that the consumer kits write |
//! | `debezium/` | Translating Debezium's configs, the Kafka Connect API, and migration |
//! | `ops/` | Commands that inspect or repair a connector |
//! | `config/` | Connector files and worker settings |
//! | `worker/` | Keeping connectors running, and sharing them between workers |
//! | `http/` | The HTTP listener, metrics and the console |
//! | `cli/` | Parsing the command line, and dispatching to a feature |
//! | `postgres/`, `kafka/`, `registry/` | Clients for Postgres, Kafka and the schema registry |
//! | `support/` | Credentials, the HTTP client, files and URLs |
//!
//! Two crates in `crates/` hold logic that needs no I/O. `outfall-core` has events, checkpoints, the encoding of rows
//! and the exactly-once decisions. `outfall-contract` has the schema formats.
//!
//! To follow one event from Postgres to Kafka, start at `pipeline/mod.rs`. These terms are used everywhere:
//!
//! - A *connector* publishes the events of one replication slot. One *connector file* configures it.
//! - A *source* is an outbox table, an *ordinary table* (any other table), or a prefix of WAL messages.
//! - A *run* is one attempt to publish, from connecting until a stop or a failure.
//! - A *position* is an event's place in the connector's stream.
//! - The *checkpoint* records how far the connector has published. It *covers* the positions up to that point.
//! - A *fault* is an error with a code, a cause and a fix.
//! - The *kits* are the libraries for consumers, in `clients/`.
//!
//! This library exists for the `outfall` binary and its tests, and is not a stable interface. It exports only
//! what they use, so that the compiler can report dead code.

#![deny(unsafe_code)]

mod backfill;
mod cleanup;
mod cli;
mod config;
mod contracts;
mod dead_letters;
mod debezium;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod http;
mod inbox;
mod kafka;
mod ops;
mod pipeline;
mod postgres;
mod registry;
mod sandboxes;
mod support;
mod table_topic;
mod wal_messages;
mod worker;

pub use cli::main;
pub use kafka::{exit_immediately, tune_allocator};

/// The internals that the tests in `tests/` call directly.
pub mod testing {
    pub use crate::contracts::schema_files::load_schema;
    pub use crate::debezium::config::options::find as find_debezium_option;
}
