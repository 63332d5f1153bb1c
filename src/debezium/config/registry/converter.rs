//! What the options of a converter with a registry come down to.

use super::super::toml_builder::SectionBuilder;
use super::section::RegistryKeys;

pub struct RegistryConverter {
    pub registry: RegistryKeys,
    /// The name of the subject strategy in a connector file, and the option that chooses it.
    pub subject: (&'static str, String),
    /// The option that removes the `connect.*` properties from the schemas, if one does.
    pub plain_option: Option<String>,
    /// The option that has the converter repair illegal names, if one does.
    pub scrubbing_option: Option<String>,
}

impl RegistryConverter {
    /// Writes the keys of a source that belong to this converter. For a record's key, their `prefix` is `key_`.
    pub fn write_schema_keys(&self, section: &mut SectionBuilder, prefix: &str) {
        let (strategy, option) = &self.subject;
        if *strategy != "topic" {
            section.set_literal(&format!("{prefix}subject"), strategy, option);
        }
        if let Some(option) = &self.plain_option {
            section.set(&format!("{prefix}connect_properties"), false, option);
        }
    }
}
