//! The calls into C that the rdkafka crate lacks. All of Outfall's unsafe code is in this folder, except for the
//! socket options in `src/postgres/wire/read_pacing/tcp.rs`.
//!
//! Everything that this module exports is safe to call with any arguments, from any thread. No caller gets
//! a raw pointer, and whatever is read from librdkafka's memory is copied. Each function that waits does so
//! inside `block_in_place`, so that it cannot hold up the runtime's other tasks.
//!
//! One assumption is shared with rdkafka itself: its bindings declare error codes as a Rust enum, so
//! a broker must send only codes that the linked librdkafka knows.
//!
//! - `client`: the calls that work on any kind of client. `describe` and `group_members` add those that ask about
//!   topics and groups.
//! - `producer`: the producer, and `interceptor`, which watches its requests.
//! - `events`: reads errors, log lines and delivery reports from a client's queue.
//! - `convert`: copies strings and headers from C, and converts timeouts.
//! - `compression`: measures how well a record compresses.
//! - `process`: the settings of the whole process that librdkafka makes necessary.

#![allow(unsafe_code)]

mod client;
mod compression;
mod convert;
mod describe;
mod events;
mod group_members;
mod interceptor;
mod process;
mod producer;

pub use client::{ClientRef, KafkaClient};
pub use compression::Codec;
pub use convert::{Headers, headers};
pub use events::Undelivered;
pub use group_members::GroupMember;
pub use process::{exit_immediately, tune_allocator};
pub use producer::{CallError, Outgoing, RawProducer, Topic};
