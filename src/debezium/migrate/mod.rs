//! `outfall migrate`: moves a live Debezium connector to Outfall, and back.
//!
//! - `arguments` and `command`: the arguments and the output.
//! - `connect_client`: the client for Kafka Connect's REST API.
//! - `migration`: reads the live connector. Every subcommand but the `plan` of a file starts with this.
//! - `draft`: translates a config, and builds the plan.
//! - `schemas`: compares the derived schemas with their subjects, for a plan and before a cutover.
//! - `fingerprint`: decodes a record for a shadow, and leaves out what always differs.
//! - `worker_settings`: infers the Connect worker's converters and compression from the connector's records.
//! - `shadow`: compares Outfall's records with Debezium's while Debezium runs, using `comparison`.
//! - `cutover`: stops Debezium, and takes over its slot.
//! - `rollback`: hands the slot back, and resumes Debezium.

pub mod arguments;
pub mod command;
mod comparison;
mod connect_client;
mod cutover;
mod draft;
mod fingerprint;
mod migration;
mod rollback;
mod schemas;
mod shadow;
mod worker_settings;
