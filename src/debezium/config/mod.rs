//! Translates a Debezium connector config into the text of a connector file.
//!
//! That text is then parsed like any other connector file, so the two forms cannot come to mean different
//! things. Every known option is translated, ignored because it is not needed, or rejected by name. An
//! unknown option causes only a warning, because Kafka Connect ignores it too.
//!
//! The input:
//! - `connect_config.rs` has the config as a flat map, and `forms/` reads that map from JSON, YAML or Java Properties.
//! - `release.rs` decides which release's defaults apply.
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
//! - `sources.rs` decides which `[[outbox]]` and `[[table]]` sections there are, from the table lists and from
//!   the chain that `transforms.rs` reads. `outbox_router.rs` and `ordinary_tables.rs` fill them in, and both use
//!   `topic_replacement.rs`. `masks.rs` adds the masks of ordinary tables.
//!
//! For a migration, `waivers.rs` lists all refused options, and takes out those that the user waives.

mod connect_config;
mod converters;
mod forms;
mod jaas;
mod kafka;
mod masks;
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
mod sources;
#[cfg(test)]
mod tests;
mod toml_builder;
mod topic_replacement;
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
