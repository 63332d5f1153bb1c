//! The logic of Outfall's contracts: it parses schemas, encodes payloads with them, and finds what a schema
//! change breaks. This crate does no I/O, so the caller supplies the text of each schema file.
//!
//! | Module | Job |
//! |---|---|
//! | `contract` | Ties a schema to a topic and an event type. The outbox encoder calls it for each event. |
//! | `history` | Finds the earlier version with which an old row can safely be published. |
//! | `schema` | One interface over the three schema formats. |
//! | `avro`, `json_schema`, `protobuf` | Each parses one format, and encodes or validates payloads in it. |
//! | `documents` | Collects the files that a schema refers to. |
//! | `model` | Describes a schema's types in the same way for every format. |
//! | `compare` | Compares the models of two versions of a schema. |
//! | `readers` | Checks that a schema keeps the fields that consumers have declared that they read. |
//! | `rename` | Says what a schema, a reader or an event shows about a field that is being renamed. |
//! | `edit` | Adds, relaxes or removes one field in the text of a schema file. |
//! | `wire` | Confluent's wire format. |
//! | `asyncapi` | Describes a connector's topics as an AsyncAPI document. |

#![forbid(unsafe_code)]

pub mod asyncapi;
mod avro;
pub mod compare;
mod contract;
mod documents;
pub mod edit;
mod history;
mod json_schema;
mod model;
mod protobuf;
pub mod readers;
pub mod rename;
mod schema;
#[cfg(test)]
mod tests;
pub mod wire;

pub use compare::Level;
pub use contract::{Contract, Contracts, Registration};
pub use documents::{Document, References};
pub use history::{History, Version};
pub use json_schema::resolve_address;
pub use schema::{Format, Schema};
