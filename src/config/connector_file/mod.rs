//! Reads the text of one connector file into a [`Connector`](super::Connector).
//!
//! `parse.rs` reads the top of the file and assembles the connector. The other files each read one part:
//! - `postgres.rs`, `kafka.rs`, `aws.rs` and `routing.rs`: the sections of those names.
//! - `kafka_login.rs`: `auth` and `[kafka.properties]`. `inherited_login.rs`: what those inherit from the worker.
//! - `new_topics.rs`: `create_topics` and `topic_groups` in `[kafka]`.
//! - `outbox.rs`, `messages.rs` and `table.rs`: the sections of those names. `masks.rs`: a table's masks.
//! - `source_keys.rs`: the keys that those three sections have in common. `transforms.rs`: their chain of transforms.
//! - `side_topics.rs`: `[heartbeat]` and `[transactions]`.
//! - `record_format.rs`: `[types]`, and the keys that set a record's format.
//!
//! `[registry]` and `[[contract]]` are read in `src/contracts/`.

mod aws;
mod inherited_login;
mod kafka;
mod kafka_login;
mod masks;
mod messages;
mod new_topics;
mod outbox;
mod parse;
mod postgres;
mod record_format;
mod routing;
mod side_topics;
mod source_keys;
mod table;
#[cfg(test)]
mod table_tests;
#[cfg(test)]
mod tests;
mod transforms;

pub(super) use aws::read_aws;
pub(super) use kafka::read_kafka;
pub use parse::{Loaded, parse, parse_translated};
pub(super) use postgres::read_conninfo;
pub use record_format::RUN_ID_PLACEHOLDER;
