//! Debezium's connector configs. One is translated into the text of a connector file, which is then
//! read like any other, so the two forms cannot come to mean different things.
//!
//! Every option is read, passed over as needless, or refused by name. What is in none of those lists,
//! Kafka Connect would ignore too.

mod chain;
mod changes;
mod converters;
mod database;
mod draft;
mod flat;
mod keys;
pub mod options;
mod producer;
mod router;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use converters::Converter;
use draft::Draft;
pub use flat::{from_json, read};
use keys::Keys;
pub use keys::shown;
use outfall_core::fault::Fault;

use crate::config::{Environment, Loaded, connector_file};

pub const CLASS: &str = "io.debezium.connector.postgresql.PostgresConnector";
/// The release whose options and records these are.
pub const VERSION: &str = "3.7.1.Final";

pub type ConnectConfig = BTreeMap<String, String>;

pub struct Translation {
    /// The connector file.
    pub text: String,
    /// Each with the option that it is about.
    pub problems: Vec<(String, Fault)>,
    /// What its user should hear of at every start.
    pub warnings: Vec<String>,
    /// All that a consumer or an operator could notice.
    pub differences: Vec<String>,
    /// For each offset in `text` at which a setting starts, the option that it came from.
    origins: Vec<(usize, String)>,
}

/// With `hides_secrets`, variables stand in for the secrets that the config spells out.
pub fn translate(
    config: &ConnectConfig,
    source: &str,
    environment: &Environment<'_>,
    hides_secrets: bool,
) -> Translation {
    let (mut keys, mut draft) = (Keys::new(config, source, environment, hides_secrets), Draft::default());
    if !keys.require("connector.class").is_none_or(|class| is_class(&class)) {
        keys.refuse(
            "connector.class",
            "is not Debezium's connector for Postgres",
            &format!("Outfall stands in for {CLASS} alone."),
        );
    }
    if let Some(name) = keys.require("name") {
        draft.text("name", &name, "name");
    }
    database::write(&mut keys, &mut draft);
    producer::write(&mut keys, &mut draft);
    converters::write_types(&mut keys, &mut draft);
    tables::write(&mut keys, &mut draft);
    let (problems, warnings, differences) = keys.finish();
    Translation { text: draft.text, origins: draft.origins, problems, warnings, differences }
}

/// Kafka Connect also takes a class by its short name.
pub fn is_class(name: &str) -> bool {
    [CLASS, "PostgresConnector", "Postgres"].contains(&name.trim())
}

/// `source` says where the config came from, for messages.
pub fn load(config: &ConnectConfig, source: &str, environment: &Environment<'_>) -> Loaded {
    let Translation { text, problems, warnings, origins, .. } = translate(config, source, environment, false);
    if !problems.is_empty() {
        let (options, problems) = problems.into_iter().unzip();
        return Loaded { file: source.to_owned(), connector: None, problems, options };
    }
    let mut loaded = connector_file::parse_as(&text, source, None, &origins, environment);
    if let Some(connector) = &mut loaded.connector {
        connector.remarks = warnings;
        connector.shown = config.iter().map(|(key, value)| (key.clone(), shown(key, value))).collect();
    }
    loaded
}

/// What names the connector's offsets in Kafka Connect.
pub fn server_name(config: &ConnectConfig) -> Option<&str> {
    config.get("topic.prefix").or_else(|| config.get("database.server.name")).map(|name| name.trim())
}

/// Whether Debezium drops its slot when it is stopped. A value that cannot be told counts as yes.
pub fn drops_slot(config: &ConnectConfig) -> bool {
    config.get("slot.drop.on.stop").is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
}
