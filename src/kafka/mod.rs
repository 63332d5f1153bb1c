//! Everything that talks to Kafka. Nothing here knows about Postgres.
//!
//! # Blocking
//!
//! Most of librdkafka's calls block, but no function of this module blocks a worker thread of the async
//! runtime. Any task may call any of them, and needs no thread of its own.
//!
//! Every client is kept inside a `Shared`, which offers two ways to make a blocking call:
//!
//! - `call` runs it on the runtime's blocking pool. Use this for anything that can wait long for a
//!   broker. The caller can stop waiting at any time.
//! - `call_in_place` runs it on the current thread, after tokio's `block_in_place` has moved that thread's
//!   other tasks elsewhere. Use this only for short waits on paths where a switch of threads would cost
//!   latency. The other branches of the caller's `select!` are not polled meanwhile, so a longer wait is cut
//!   into slices with a yield between them.
//!
//! `Shared` gives no other access to rdkafka's clients. It does give direct access to the wrappers in
//! `ffi`, because each of their blocking methods uses `block_in_place` itself.
//!
//! There is one exception to the rule against blocking: a small file that holds a secret is sometimes read directly on
//! a worker thread.
//!
//! `block_in_place` panics on a single-threaded runtime, so an async test of this module needs
//! `#[tokio::test(flavor = "multi_thread")]`.
//!
//! # Files
//!
//! | Job | Files |
//! |---|---|
//! | Writing | `producer/`, and `checkpoint_topic`, which also reads the checkpoint back |
//! | Reading | `consumer` looks up topics and offsets, `scan` reads records, and `codecs` and `codec_log` tell their compression |
//! | Topics and groups | `admin`, `groups`, `membership`, `topics`, `topic_ids`, `topic_limits` |
//! | Settings | `settings`, `properties`, `client_config`, `effective_settings` |
//! | TLS and logins | `security` describes their settings, and `security_check` checks them together. Outfall itself applies those of `java_stores` and `oauth_settings`. `token_source` supplies tokens. |
//! | Clients | `login` connects one, `shared` holds it, and `context` collects its errors |
//! | Errors | `error` classifies errors by their code, and `error_text` by their text if the code is not enough |
//! | Permissions | `permissions` names them, and `permission_probe` tests them |
//! | Unsafe code | `ffi/` |

pub mod admin;
pub mod checkpoint_topic;
mod client_config;
mod codec_log;
mod codecs;
mod consumer;
mod context;
pub mod effective_settings;
mod error;
mod error_text;
#[cfg(test)]
mod error_text_tests;
mod ffi;
pub mod groups;
mod java_stores;
mod login;
mod membership;
pub mod oauth_settings;
pub mod permission_probe;
pub mod permissions;
mod producer;
pub mod properties;
mod scan;
pub mod security;
pub mod security_check;
mod settings;
mod shared;
mod token_source;
mod topic_ids;
mod topic_limits;
mod topics;

pub use client_config::Isolation;
pub use consumer::{Consumer, Range};
pub use ffi::{GroupMember, exit_immediately, tune_allocator};
pub use membership::Membership;
pub use producer::{Failure, Producer, TopicRules, partition};
pub use scan::{Record, SCAN_STALL_TIMEOUT, Scan};
pub use settings::{
    CHECKPOINT_TOPIC_PREFIX, DEFAULT_CONNECTORS_TOPIC, Delivery, NewTopics, Settings, TopicGroup,
};
pub use token_source::TokenSource;
pub use topic_ids::TopicIds;
pub use topics::missing_topic;
