//! Outfall as a replacement for Debezium. Many of these tests compare it with a real Debezium.
//!
//! - `api`: the Kafka Connect REST API.
//! - `files`: running Debezium's config files unchanged.
//! - `forms`: the files of Strimzi and of Debezium Server, and the plan of a file.
//! - `records`: an outbox's records, compared with Debezium's.
//! - `changes`: an ordinary table's records, compared with Debezium's.
//! - `transforms`: the records after transforms, and those of the other topics, compared with Debezium's.
//! - `apicurio`: the options of Apicurio's Avro converter, which the other comparisons use.
//! - `migration`: `outfall migrate`.
//! - `strimzi`: a whole migration of a config that combines many features.
//!
//! In the options that these tests give to `Rig::debezium`, `~` is short for `transforms.outbox.`, and null
//! removes an option. "Ours" means Outfall's, and "theirs" means Debezium's or Kafka Connect's.

mod api;
mod apicurio;
mod changes;
mod files;
mod forms;
pub mod migration;
mod records;
mod strimzi;
mod transforms;
