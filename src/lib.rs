//! Outfall publishes a Postgres outbox to Kafka. `docs/architecture.md` is the map of these modules.
//!
//! The library exists for the `outfall` binary and its tests, and is no stable interface.

#![deny(unsafe_code)]

mod backfill;
mod cleanup;
pub mod cli;
pub mod config;
pub mod contracts;
pub mod dead_letters;
pub mod debezium;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod http;
mod inbox;
pub mod kafka;
pub mod ops;
pub mod pipeline;
pub mod postgres;
pub mod registry;
mod sandboxes;
mod support;
mod wal_messages;
pub mod worker;
