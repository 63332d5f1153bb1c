//! Translates a Debezium connector config into the text of a connector file.
//!
//! That text is then parsed like any other connector file, so the two forms cannot come to mean different
//! things. Every known option is translated, ignored because it is not needed, or rejected by name. An
//! unknown option causes only a warning, because Kafka Connect ignores it too.
//!
//! The input:
//! - `connect_config.rs` has the config as a flat map, and `forms/` reads that map from JSON, YAML or Java Properties.
//! - `release.rs` decides which release's defaults apply, and `release_checks.rs` refuses to guess one.
//! - `server_names.rs` has the names that Debezium Server gives the options.
//! - `options.rs` lists every option, its default and how Outfall treats it.
//! - `older_spellings.rs` lists the names that earlier Debezium releases used.
//! - `option_reader.rs` reads single options, and collects problems, warnings and differences.
//! - `providers.rs` handles references to Kafka Connect's config providers, such as `${env:NAME}`.
//!
//! The output, which `translate.rs` assembles with `toml_builder.rs`:
//! - `postgres.rs` writes `[postgres]`.
//! - `kafka.rs` writes `[kafka]`, and `producer_overrides.rs` writes `[kafka.properties]`.
//!   `producer_login.rs` writes the login in both, and `jaas.rs` parses its JAAS entry.
//! - `converters.rs` writes `[types]` and each section's formats. `registry/` reads the converters that need a
//!   schema registry, and `name_adjustment.rs` the options that rename schemas and fields.
//! - `sources.rs` decides which `[[outbox]]` and `[[table]]` sections there are, from the table lists in `targets.rs` and from
//!   the chain that `transforms.rs` reads. `outbox_router.rs` and `ordinary_tables.rs` fill them in.
//!   `before_router.rs` has the transforms that precede the router, `masks.rs` the masks, and `snapshots.rs` the backfill.
//! - `messages.rs` writes `[[messages]]`, and `side_topics.rs` writes `[heartbeat]` and `[transactions]`.
//! - `common_keys.rs` writes the keys that all of those sections have.
//!
//! For a migration, `waivers.rs` lists all refused options, and takes out those that the user waives.

mod before_router;
mod common_keys;
mod connect_config;
mod converters;
mod forms;
mod jaas;
mod kafka;
mod masks;
mod messages;
mod name_adjustment;
mod older_spellings;
mod option_reader;
pub mod options;
mod ordinary_tables;
mod outbox_router;
mod postgres;
mod producer_login;
#[cfg(test)]
mod producer_login_tests;
mod producer_overrides;
mod providers;
mod registry;
mod release;
mod release_checks;
mod server_names;
mod side_topics;
mod snapshots;
mod sources;
mod targets;
#[cfg(test)]
mod tests;
mod toml_builder;
mod transforms;
mod translate;
pub mod waivers;

pub use connect_config::{
    CONNECTOR_CLASS, ConnectConfig, VERSION, drops_slot, from_json, is_connector_class, mask_secret,
    server_name,
};
pub use forms::Form;
pub use kafka::{BROKERS, COMPRESSION};
pub use translate::{load, translate};

pub use crate::config::Converter;
