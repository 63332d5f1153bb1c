//! The gate, which decides whether a record belongs to this version of a consumer.
//!
//! A service has one baseline and any number of sandboxes. Every version reads every record, and its [`Gate`]
//! lets through only the records that it owns. The gate learns the owners from the route map.

// `decide` has the gate itself, and `cache` has its snapshots and the thread that fetches them. `client` makes the
// requests with the helpers in `http`, and `settings` reads the environment.
mod cache;
mod client;
mod decide;
mod http;
mod settings;

#[cfg(all(feature = "kafka", feature = "postgres"))]
pub(crate) use client::RouteMapClient;
pub use decide::{Decision, Gate};
pub use settings::{Settings, SetupError};
