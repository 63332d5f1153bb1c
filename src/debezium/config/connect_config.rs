//! A connector's config as Kafka Connect has it, which is a flat map of strings.

use std::collections::BTreeMap;

use outfall_core::text::quoted;
use serde_json::Value;

use super::providers::is_single_reference;
use super::{older_spellings, options};

pub const CONNECTOR_CLASS: &str = "io.debezium.connector.postgresql.PostgresConnector";
/// The Debezium release whose options and records Outfall follows.
pub const VERSION: &str = "3.7.1.Final";

const MAX_OPTIONS: usize = 2000;
/// An option counts as a secret if its name contains one of these.
const SECRET_WORDS: [&str; 9] =
    ["pass", "secret", "jaas", "keystore.key", "user.info", "token", "credential", "salt", "request.header"];

pub type ConnectConfig = BTreeMap<String, String>;

/// Converts a JSON object of options. Numbers and booleans become text, and nulls are left out.
///
/// The error completes a sentence that starts with "the config".
pub fn from_json(options: &Value) -> Result<ConnectConfig, String> {
    let mut config = ConnectConfig::new();
    for (key, value) in options.as_object().ok_or("is not a JSON object")? {
        let text = match value {
            Value::Null => continue,
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Number(_) => value.to_string(),
            Value::Array(_) | Value::Object(_) => {
                return Err(format!(
                    "has a list or an object for {}, where one value is needed",
                    quoted(without_salt(key))
                ));
            }
        };
        config.insert(key.clone(), text);
    }
    check_size(config)
}

pub(super) fn check_size(config: ConnectConfig) -> Result<ConnectConfig, String> {
    if config.len() > MAX_OPTIONS { Err(format!("has more than {MAX_OPTIONS} options")) } else { Ok(config) }
}

/// The name of an option that hashes columns ends with its salt, which is a secret.
pub(super) fn without_salt(key: &str) -> &str {
    key.split_once(".with.salt.").map_or(key, |(start, _)| start)
}

/// Returns whether `name` is Debezium's Postgres connector. Kafka Connect also accepts a class's short names.
pub fn is_connector_class(name: &str) -> bool {
    [CONNECTOR_CLASS, "PostgresConnector", "Postgres"].contains(&name.trim())
}

/// Returns the name under which Kafka Connect stores the connector's offsets.
pub fn server_name(config: &ConnectConfig) -> Option<&str> {
    older_spellings::all_names("topic.prefix").find_map(|key| config.get(key)).map(|name| name.trim())
}

/// Returns whether Debezium drops its slot when it is stopped.
/// Any value but `false` counts as yes, because a reference could resolve to `true`.
pub fn drops_slot(config: &ConnectConfig) -> bool {
    config.get("slot.drop.on.stop").is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
}

/// Returns an option's value as the API may show it.
///
/// A secret is masked, and so is an unknown option, which could be one. A plain reference is safe to show.
pub fn mask_secret(key: &str, value: &str) -> String {
    let key = key.to_ascii_lowercase();
    let has_login = key.contains("url") && value.contains('@');
    let is_secret = has_login || SECRET_WORDS.iter().any(|word| key.contains(word));
    let is_known =
        options::find(&key).is_some() || key.starts_with("transforms.") || key.starts_with("predicates.");
    if (is_secret || !is_known) && !is_single_reference(value) { "********".into() } else { value.to_owned() }
}

/// The parts of a record that have a converter.
pub const PARTS: [&str; 3] = ["key", "value", "header"];
