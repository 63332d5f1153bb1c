//! Outfall publishes a Postgres outbox to Kafka. `docs/architecture.md` is the map of these modules.
//!
//! The library exists for the `outfall` binary and its tests, and is no stable interface.

pub mod capture;
pub mod cli;
pub mod config;
pub mod contract;
pub mod credentials;
pub mod delivery;
pub mod event;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod http;
pub mod kafka;
pub mod ops;
pub mod postgres;
pub mod registry;
pub mod routes;
pub mod run;
#[cfg(test)]
mod testing;
pub mod worker;
