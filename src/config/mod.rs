//! Connector files and worker settings. A file is read to its end whatever is wrong with it, so that
//! one pass lists every problem. No message quotes a line, since a line may hold a password.

mod connector;
pub mod connector_file;
pub mod files;
pub mod layout;
mod login;
mod outbox;
pub mod section;
mod servers;
mod substitute;
mod table;
#[cfg(test)]
mod table_tests;
#[cfg(test)]
mod tests;
mod topics;
mod worker;

pub use connector::{CheckpointPlace, Connector, Source};
pub use connector_file::{default_slot, default_table_publication, duration};
pub use files::{Loaded, clash, load, load_without_secrets};
pub use servers::route_map;
pub use substitute::{Environment, STAND_IN};
pub use worker::{Defaults, LogFormat, WorkerFlags, WorkerSettings};
