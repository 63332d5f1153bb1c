//! Contracts: schemas that a topic's payloads must match, with rules for how those schemas may change.
//!
//! A `[[contract]]` in a connector file ties an Avro, JSON Schema or Protobuf file to a topic. When a run starts,
//! it finds or registers each schema in the registry, and it does so again when a file changes. Each outbox payload
//! is checked against its schema and encoded in Confluent's wire format, with no call to the registry.
//! A payload that does not match is a bad event. Consumers can declare which fields they read,
//! and a schema that removes one is refused.
//!
//! The feature has three parts:
//!
//! - The `outfall-contract` crate has the logic, and does no I/O. It parses schemas, encodes payloads, and
//!   compares versions.
//! - [`crate::registry`] is the registry's client. It reviews a schema against its subject's earlier versions,
//!   registers it, and fetches the schemas of records that are read back.
//! - This module reads the settings and the files, and implements `outfall contracts`.
//!
//! | File | Job |
//! |---|---|
//! | `config` | Parses `[registry]` and `[[contract]]`. |
//! | `schema_files` | Loads a schema, and the files that it refers to. |
//! | `declarations` | Loads the files in which consumers declare the fields that they read. |
//! | `live` | Holds the contracts that are in force, and takes up changed ones. |
//! | `reread` | Reads a running connector's contracts again, and notices when their files change. |
//! | `operations` | Reviews or registers all of a connector's contracts. |
//! | `recent_rows` | Tests the contracts on the newest outbox rows. |
//! | `derived` | Checks and registers the schemas that are derived from tables. |
//! | `asyncapi` | Gathers what the AsyncAPI document needs from a connector. |
//! | `arguments`, `command` | The arguments and the output of `outfall contracts`. |
//! | `diff` | `outfall contracts diff`, which needs no connector file. |
//! | `validate` | `outfall contracts validate`, which checks sample payloads. |
//! | `rename/` | `outfall contracts rename`. |

pub mod arguments;
mod asyncapi;
pub mod command;
pub mod config;
mod declarations;
mod derived;
mod diff;
pub mod live;
pub mod operations;
mod recent_rows;
mod rename;
pub mod reread;
pub mod schema_files;
mod validate;
