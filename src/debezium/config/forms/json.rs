//! Reads a config that is a JSON object of options, or `{"name": ..., "config": ...}`.

use serde_json::Value;

use super::error::FormError;
use crate::debezium::config::connect_config::{ConnectConfig, from_json};

pub(super) fn parse(text: &str) -> Result<ConnectConfig, FormError> {
    // serde's own message could quote a password.
    let document: Value = serde_json::from_str(text)
        .map_err(|error| format!("is not JSON, from line {}, column {}", error.line(), error.column()))?;
    Ok(config_of(&document)?)
}

/// The error completes a sentence that starts with the file's name.
pub(super) fn config_of(document: &Value) -> Result<ConnectConfig, String> {
    let options = document.get("config").filter(|config| config.is_object()).unwrap_or(document);
    let mut config = from_json(options)?;
    if let Some(outer_name) = document["name"].as_str() {
        let inner_name = config.entry("name".into()).or_insert_with(|| outer_name.to_owned());
        if inner_name.trim() != outer_name.trim() {
            return Err("has two names that differ".into());
        }
    }
    Ok(config)
}
