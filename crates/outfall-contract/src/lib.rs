//! Contracts: schemas, the encoding of payloads under them, and what a change of schema breaks. No I/O.

pub mod asyncapi;
mod avro;
pub mod compare;
mod contract;
mod json_schema;
mod model;
mod protobuf;
pub mod readers;
mod schema;
#[cfg(test)]
mod tests;
pub mod wire;

pub use compare::Level;
pub use contract::{Contract, Contracts};
pub use schema::{Document, Format, Schema};
