//! Reads a config in Java's Properties format.

use outfall_core::capture::read_properties;

use super::error::FormError;
use super::expressions::Variables;
use super::server;
use crate::debezium::config::connect_config::{ConnectConfig, check_size};

pub(super) fn parse(text: &str, variables: &Variables) -> Result<ConnectConfig, FormError> {
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut properties = ConnectConfig::new();
    for (key, value) in read_properties(text.as_bytes()) {
        properties.insert(to_text(&key), to_text(&value.unwrap_or_default()));
    }
    let properties = check_size(properties)?;
    if server::is_for_server(&properties) { server::config_of(properties, variables) } else { Ok(properties) }
}
