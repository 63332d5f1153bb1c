//! Reads the forms in which people save a Debezium config. Each becomes Kafka Connect's flat map of options.
//!
//! - `json`: the map itself, or the body of a request that creates a connector.
//! - `yaml`: the same two in YAML, or the resources that `strimzi` reads.
//! - `properties`: a file for a standalone Connect worker, or the file that `server` reads for Debezium Server.
//!
//! A setting of Strimzi or of Debezium Server that decides whether Outfall may run the connector stays in the map under
//! its own name, such as `spec.state`. The translation then refuses it like any other option.

mod error;
mod expressions;
mod json;
mod properties;
pub(super) mod server;
pub(super) mod strimzi;
#[cfg(test)]
mod tests;
mod yaml;

use std::path::Path;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::printable;

use self::error::FormError;
pub use self::expressions::Variables;
use super::connect_config::ConnectConfig;
use crate::config::files::has_extension;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Json,
    Yaml,
    Properties,
    /// Outfall only says what to do with such a file.
    Terraform,
}

impl Form {
    /// Returns `None` if the file's extension is not that of a Debezium config.
    pub fn of(path: &Path) -> Option<Form> {
        let forms = [
            ("json", Form::Json),
            ("yaml", Form::Yaml),
            ("yml", Form::Yaml),
            ("properties", Form::Properties),
            ("tf", Form::Terraform),
            ("hcl", Form::Terraform),
        ];
        forms.into_iter().find(|(extension, _)| has_extension(path, extension)).map(|(_, form)| form)
    }

    /// Tells a Debezium config from a schema, a secret or a manifest in the same folder. `text` is `None` if the file
    /// cannot be read.
    pub fn is_config(self, text: Option<&str>) -> bool {
        match self {
            // Such a file counts even if it cannot be read, so that the user is told about it.
            Form::Json | Form::Properties => text.is_none_or(|text| text.contains("connector.class")),
            Form::Yaml => text.is_some_and(yaml::looks_like_config),
            Form::Terraform => false,
        }
    }

    /// Returns the configs in the file at `path`, of which there is at least one. A config without a name is named after
    /// the file.
    pub fn parse(self, text: &str, path: &Path, variables: &Variables) -> Result<Vec<ConnectConfig>, Fault> {
        let parsed = match self {
            Form::Json => json::parse(text).map(|config| vec![config]),
            Form::Yaml => yaml::parse(text),
            Form::Properties => properties::parse(text, variables).map(|config| vec![config]),
            Form::Terraform => Err(FormError {
                cause: "is for Terraform, whose variables and functions Outfall cannot evaluate".into(),
                fix: "Save the config that it has created with `curl CONNECT_URL/connectors/NAME/config > NAME.json`, and \
                      give Outfall that file. To go on using Terraform, set the provider's `url` to an Outfall worker.",
            }),
        };
        let mut configs = parsed.map_err(|FormError { cause, fix }| {
            Fault::new(Code::File, format!("{} {cause}", printable(path.as_os_str().as_encoded_bytes())), fix)
        })?;
        let file_stem = path.file_stem().unwrap_or_default().to_string_lossy();
        for config in &mut configs {
            config.entry("name".into()).or_insert_with(|| file_stem.to_string());
        }
        Ok(configs)
    }
}
