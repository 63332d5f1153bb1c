//! Sandboxes: test versions of a consumer that share a Kafka cluster.

mod api;
pub mod command;
mod explain;
pub mod ledger;
mod leftovers;
mod lifecycle;
mod reaper;
pub mod remote;
mod request;
mod route_map;
mod signadot;
mod store;
