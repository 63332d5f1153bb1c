//! Everything that lets Outfall replace Debezium's Postgres connector and the Kafka Connect workers it runs on.
//!
//! A user can keep their config, keep the tools that manage it, and move a live connector without losing or
//! repeating an event. These are the parts:
//!
//! - `config/` translates a Debezium config into a connector file, and rejects by name each option that would
//!   change the records.
//! - `connect_api/` serves Kafka Connect's REST API, so that existing tools can create and manage connectors.
//! - `migrate/` is `outfall migrate`. It talks to a running Kafka Connect to plan a move, compare the records
//!   of both connectors, cut over, and roll back.
//! - `handover/` is the core of the cutover. It finds the last event that Debezium published, publishes any
//!   earlier events that are missing, and saves a checkpoint there. It also reads and sets offsets for the API.
//! - `offsets.rs` converts between Outfall's checkpoint and a source offset as Debezium stores it, for the
//!   API and for the migration.
//!
//! The records themselves are encoded in `outfall_core::capture`. A translated config only selects the
//! settings that give Debezium's format.

pub mod config;
pub mod connect_api;
mod handover;
pub mod migrate;
mod offsets;
