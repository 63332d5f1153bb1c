//! Connector files and worker settings.
//!
//! Outfall reads a connector file to its end whatever is wrong with it, so that one pass lists every
//! problem. No message quotes a line of the file, because a line may contain a password.
//!
//! What the rest of Outfall works with:
//! - `connector.rs`: [`Connector`], the checked settings of one connector.
//! - `table_selection.rs`: [`TableSelection`], the ordinary tables that a connector has found in its database.
//! - `worker_settings.rs`: [`WorkerSettings`], from flags, variables and the settings file.
//! - `worker_defaults.rs`: the part of those settings that connectors inherit.
//! - `defaults.rs`: the default names and limits. `duration.rs`: lengths of time such as `7d`.
//!
//! How a file becomes a connector, from the bottom up. Each step uses only the steps before it.
//! 1. `environment.rs` and `references.rs` resolve `${env:NAME}` and `${file:PATH}` in a string.
//! 2. `section.rs` reads typed values from a TOML table, and records each problem with its line.
//! 3. `connector_file/` reads the keys of one TOML file. `logins_file.rs` reads only its server sections.
//! 4. [`crate::debezium::config`] translates a Debezium config into such a file.
//! 5. `loader.rs` loads files of both kinds, which `files.rs` lists, and checks them against each other.

mod connector;
pub mod connector_file;
pub mod defaults;
mod duration;
mod edition;
mod environment;
pub mod files;
mod loader;
mod logins_file;
pub mod references;
pub mod section;
mod table_selection;
mod worker_defaults;
mod worker_settings;

pub use connector::{CheckpointLocation, Connector, Source};
pub use connector_file::Loaded;
#[cfg(test)]
pub use connector_file::parse;
pub use defaults::{default_slot, default_table_publication};
pub use duration::parse_duration;
pub use environment::{Environment, MISSING_SECRET};
pub use loader::{
    empty_folders, find_conflict, load, load_files, load_without_secrets, possible_configs,
    read_debezium_configs,
};
pub use logins_file::route_map_servers;
pub use table_selection::{TableMemory, TableSelection, WaitingTable};
pub use worker_defaults::{Converter, DebeziumRelease, WorkerDefaults};
pub use worker_settings::{LogFormat, WorkerFlags, WorkerSettings};
