//! Encodes each row of an outbox table as one record.
//!
//! - `config` has an outbox's settings.
//! - `encoder` builds the record, with the help of `topic`, `payload` and `headers` for those parts.
//! - `transformed` keeps what is known about the outbox's transforms.
//! - `expand` turns a JSON payload into a typed value, as Debezium does.
//! - `contract` has the trait through which a payload is checked against a schema.

pub mod config;
pub mod contract;
pub mod encoder;
pub mod expand;
mod headers;
mod payload;
#[cfg(test)]
mod tests;
mod topic;
mod transformed;
