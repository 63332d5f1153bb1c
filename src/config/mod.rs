//! Connector files and worker settings. A file is read to its end whatever is wrong with it, so that
//! one pass lists every problem. No message quotes a line, since a line may hold a password.

mod connector;
mod contracts;
mod files;
mod login;
mod route_map;
mod schemas;
mod section;
mod substitute;
#[cfg(test)]
mod tests;
mod worker;

pub use connector::{default_slot, duration, parse};
pub use files::{Loaded, load, load_without_secrets};
pub use route_map::route_map;
pub use schemas::schema;
pub use substitute::{Environment, STAND_IN};
pub use worker::{LogFormat, WorkerFlags, WorkerSettings};
