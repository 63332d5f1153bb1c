//! A connector's config as Kafka Connect has it, which is a flat map of strings.
//!
//! A config file is Java Properties or JSON. The JSON is the map itself, or `{"name": ..., "config": ...}`.

use std::collections::BTreeMap;
use std::path::Path;

use outfall_core::capture::read_properties;
use outfall_core::text::quoted;
use serde_json::Value;

use super::providers::is_single_reference;
use super::{older_spellings, options};
use crate::config::files::has_extension;

pub const CONNECTOR_CLASS: &str = "io.debezium.connector.postgresql.PostgresConnector";
/// The Debezium release whose options and records Outfall follows.
pub const VERSION: &str = "3.7.1.Final";

const MAX_OPTIONS: usize = 2000;
/// An option counts as a secret if its name contains one of these.
const SECRET_WORDS: [&str; 9] =
    ["pass", "secret", "jaas", "keystore.key", "user.info", "token", "credential", "salt", "request.header"];

pub type ConnectConfig = BTreeMap<String, String>;

/// Parses the text of the file at `path`. A config without a name is named after the file.
///
/// The error completes a sentence that starts with the file's name.
pub fn parse(text: &str, path: &Path) -> Result<ConnectConfig, String> {
    let mut config = if has_extension(path, "json") { parse_json(text)? } else { parse_properties(text)? };
    let file_stem = path.file_stem().unwrap_or_default().to_string_lossy();
    config.entry("name".into()).or_insert_with(|| file_stem.into_owned());
    Ok(config)
}

fn parse_json(text: &str) -> Result<ConnectConfig, String> {
    // serde's own message could quote a password.
    let document: Value = serde_json::from_str(text)
        .map_err(|error| format!("is not JSON, from line {}, column {}", error.line(), error.column()))?;
    let options = document.get("config").filter(|config| config.is_object()).unwrap_or(&document);
    let mut config = from_json(options)?;
    if let Some(outer_name) = document["name"].as_str() {
        let inner_name = config.entry("name".into()).or_insert_with(|| outer_name.to_owned());
        if inner_name.trim() != outer_name.trim() {
            return Err("has two names that differ".into());
        }
    }
    Ok(config)
}

fn parse_properties(text: &str) -> Result<ConnectConfig, String> {
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut config = ConnectConfig::new();
    for (key, value) in read_properties(text.as_bytes()) {
        config.insert(to_text(&key), to_text(&value.unwrap_or_default()));
    }
    check_size(config)
}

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
                    quoted(key)
                ));
            }
        };
        config.insert(key.clone(), text);
    }
    check_size(config)
}

fn check_size(config: ConnectConfig) -> Result<ConnectConfig, String> {
    if config.len() > MAX_OPTIONS { Err(format!("has more than {MAX_OPTIONS} options")) } else { Ok(config) }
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
