//! Collects the keys of `[registry]` from one converter's options.
//!
//! The key's converter and the value's each have their own registry settings, but a connector file has only one set.

use toml_edit::{InlineTable, Value};

use super::super::option_reader::OptionReader;
use super::super::toml_builder::{SectionBuilder, literal};
use super::options::ConverterOptions;

#[derive(Default)]
pub struct RegistryKeys {
    entries: Vec<Entry>,
}

struct Entry {
    file_key: &'static str,
    value: Value,
    /// The option that the key came from.
    origin: String,
}

impl RegistryKeys {
    pub fn set(&mut self, file_key: &'static str, value: impl Into<Value>, origin: &str) {
        self.entries.push(Entry { file_key, value: value.into(), origin: origin.to_owned() });
    }

    /// Sets a key to the value of the option `key`, if that is set. A secret is hidden behind `secret_variable`.
    pub fn copy(
        &mut self,
        reader: &mut OptionReader<'_>,
        file_key: &'static str,
        key: &str,
        secret_variable: Option<&str>,
    ) {
        if let Some(text) = reader.get_for_file(key, secret_variable, str::to_owned) {
            self.set(file_key, text, key);
        }
    }

    pub fn set_login(&mut self, reader: &OptionReader<'_>, user: &str, password: &str, origin: &str) {
        self.set("user", literal(user), origin);
        self.set("password", reader.secret_for_file(password, "REGISTRY_PASSWORD"), origin);
    }

    /// Sets `headers` to the options whose names are `start` and a header's name. `named` has further headers, each
    /// with the key of its option.
    pub fn copy_headers(
        &mut self,
        options: &mut ConverterOptions<'_, '_>,
        start: &str,
        named: Vec<(String, String)>,
    ) {
        let prefix = options.key(start);
        let listed = options
            .reader
            .names_under(&prefix)
            .into_iter()
            .map(|name| (name.clone(), format!("{prefix}{name}")));
        let mut headers = InlineTable::new();
        let mut origin = None;
        for (name, key) in listed.chain(named) {
            let variable = name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            if let Some(text) =
                options.reader.get_for_file(&key, Some(&format!("REGISTRY_HEADER_{variable}")), str::to_owned)
            {
                headers.insert(name, text.into());
                origin = Some(key);
            }
        }
        if let Some(origin) = origin {
            self.set("headers", headers, &origin);
        }
    }

    /// Refuses the first option that gives `other` another value of a key.
    pub fn require_same(&self, other: &RegistryKeys, reader: &mut OptionReader<'_>) {
        let is_in = |entry: &Entry, keys: &RegistryKeys| {
            keys.entries
                .iter()
                .any(|it| it.file_key == entry.file_key && it.value.to_string() == entry.value.to_string())
        };
        let mut all = other.entries.iter().chain(&self.entries);
        // A converter whose own options are refused has not set all its keys.
        if !reader.has_problems()
            && let Some(entry) = all.find(|entry| !is_in(entry, self) || !is_in(entry, other))
        {
            let cause = format!(
                "makes the key's and the value's converter differ in `registry.{}`, of which a connector has only one",
                entry.file_key
            );
            let fix = match entry.file_key {
                "id_place" => {
                    "Give both converters the same `headers.enabled` and `id-handler`. A delegate never writes headers, so \
                     the other converter then needs `headers.enabled=false`. That gives its records other bytes, and new \
                     bytes move a key to another partition."
                }
                _ => {
                    "Give both converters the same class and the same registry options, written in the same way."
                }
            };
            reader.refuse(&entry.origin, &cause, fix);
        }
    }

    pub fn section(&self) -> SectionBuilder {
        let mut section = SectionBuilder::default();
        for Entry { file_key, value, origin } in &self.entries {
            section.set(file_key, value.clone(), origin);
        }
        section
    }
}
