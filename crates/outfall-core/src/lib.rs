//! Outfall's core: events, positions and checkpoints, the pgoutput format, the encoding of rows as records, and the
//! decisions that make delivery exactly once. Nothing in this crate does I/O.
//!
//! | Module | Job |
//! |---|---|
//! | `event` | The basic types: positions, rows, batches of events and dead letters |
//! | `pgoutput` | Parses the messages of the replication stream |
//! | `capture` | Encodes rows as Kafka records |
//! | `description` | What each ordinary table looked like when a change was written |
//! | `checkpoint` | The record of how far a connector has published |
//! | `delivery` | Decides where to start, what to skip and when to commit |
//! | `fault` | The error type that users see |
//! | `json`, `decimal` | Read and convert payload values without rounding them |
//! | `secret`, `text` | Keep secrets out of messages, and format values for messages |
//! | `testing` | Fixtures for unit tests |

#![forbid(unsafe_code)]

pub mod capture;
pub mod checkpoint;
pub mod decimal;
pub mod delivery;
pub mod description;
pub mod event;
pub mod fault;
pub mod json;
pub mod pgoutput;
pub mod secret;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
