//! A config as Kafka Connect takes it: JSON, bare or as `{name, config}`, or Java Properties.

use std::path::Path;

use outfall_core::capture::read_properties;
use outfall_core::text::quoted;
use serde_json::Value;

use super::ConnectConfig;

const MAX_OPTIONS: usize = 2000;

/// The error completes the file's name. Without a name of its own, the connector has the file's stem.
pub fn read(text: &str, path: &Path) -> Result<ConnectConfig, String> {
    let (mut config, name) = if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) {
        // serde's own message could quote a password.
        let whole: Value = serde_json::from_str(text)
            .map_err(|error| format!("is not JSON, from line {}, column {}", error.line(), error.column()))?;
        (
            from_json(whole.get("config").filter(|config| config.is_object()).unwrap_or(&whole))?,
            whole["name"].as_str().map(str::to_owned),
        )
    } else {
        let text_of = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let pairs = read_properties(text.as_bytes()).into_iter();
        (
            limited(
                pairs.map(|(key, value)| (text_of(&key), text_of(&value.unwrap_or_default()))).collect(),
            )?,
            None,
        )
    };
    let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    match (config.get("name"), name) {
        (Some(inner), Some(outer)) if inner.trim() != outer.trim() => {
            return Err("has two names that differ".into());
        }
        (Some(_), _) => {}
        (None, name) => drop(config.insert("name".into(), name.unwrap_or_else(stem))),
    }
    Ok(config)
}

/// Numbers and booleans become text, and nulls are left out.
pub fn from_json(config: &Value) -> Result<ConnectConfig, String> {
    let entry = |(key, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::String(text) => Some(Ok((key.clone(), text.clone()))),
        Value::Bool(_) | Value::Number(_) => Some(Ok((key.clone(), value.to_string()))),
        _ => Some(Err(format!("has a list or an object for {}, where one value is needed", quoted(key)))),
    };
    limited(
        config
            .as_object()
            .ok_or("is not a JSON object")?
            .iter()
            .filter_map(entry)
            .collect::<Result<_, _>>()?,
    )
}

fn limited(config: ConnectConfig) -> Result<ConnectConfig, String> {
    if config.len() > MAX_OPTIONS { Err(format!("has more than {MAX_OPTIONS} options")) } else { Ok(config) }
}
