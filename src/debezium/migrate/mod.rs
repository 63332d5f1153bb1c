//! `outfall migrate`: moves a live Debezium connector to Outfall, and back.
//!
//! - `arguments` and `command`: the arguments and the output.
//! - `connect_client`: the client for Kafka Connect's REST API.
//! - `migration`: translates the live connector. Every subcommand starts with this, and `plan` prints it.
//! - `schemas`: compares the derived schemas with their subjects, for a plan and before a cutover.
//! - `fingerprint`: decodes a record for a shadow, and leaves out what always differs.
//! - `worker_converters`: infers the Connect worker's converters from the connector's records.
//! - `shadow`: compares Outfall's records with Debezium's while Debezium runs, using `comparison`.
//! - `cutover`: stops Debezium, and takes over its slot.
//! - `rollback`: hands the slot back, and resumes Debezium.

pub mod arguments;
pub mod command;
mod comparison;
mod connect_client;
mod cutover;
mod fingerprint;
mod migration;
mod rollback;
mod schemas;
mod shadow;
mod worker_converters;
