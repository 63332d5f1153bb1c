//! Connector files and worker settings. A file is read to its end whatever is wrong with it, so that
//! one pass lists every problem. No message quotes a line, since a line may hold a password.

mod connector;
mod contracts;
pub mod debezium;
mod files;
mod layout;
mod login;
mod outbox;
mod schemas;
mod section;
mod servers;
mod substitute;
mod table;
#[cfg(test)]
mod tests;
mod topics;
mod worker;

pub use connector::{default_slot, default_table_publication, duration, parse};
pub use files::{Loaded, clash, load, load_without_secrets};
pub use schemas::schema;
pub use servers::route_map;
pub use substitute::{Environment, STAND_IN};
pub use worker::{Defaults, LogFormat, WorkerFlags, WorkerSettings};
