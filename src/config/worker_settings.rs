//! The settings of the process itself. A flag wins over an `OUTFALL_*` variable, and a variable wins over
//! the settings file.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use outfall_core::capture::{check_topic_name, read_properties};
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::{closest_match, quoted, shell_word};
use toml::de::{DeTable, DeValue};
use tracing::level_filters::LevelFilter;

use super::defaults::{DEFAULT_LISTEN, DEFAULT_LOG_FORMAT, DEFAULT_LOG_LEVEL, DEFAULT_ROUTE_MAP_LISTEN};
use super::logins_file;
use super::section::is_same_key;
use super::worker_defaults::{Converter, DebeziumRelease, WorkerDefaults};
use crate::kafka;
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::tls::file_problem;
use crate::support::files::read_text;

/// The keys of the settings file. The key `log_level` is also `--log-level` and `OUTFALL_LOG_LEVEL`.
const KEYS: [&str; 18] = [
    "listen",
    "log_format",
    "log_level",
    "tls_cert",
    "tls_key",
    "api_token_file",
    "brokers",
    "logins",
    "key_converter",
    "value_converter",
    "connect_properties",
    "debezium_version",
    "secrets_folder",
    "connectors_topic",
    "worker_id",
    "allow_env",
    "allow_files",
    "routes_url",
];
const MAX_TOKEN_BYTES: usize = 4096;

/// The worker settings that were given on the command line.
#[derive(Clone, Debug, Default)]
pub struct WorkerFlags {
    /// The path of the settings file.
    pub settings: Option<PathBuf>,
    /// The value of each flag, with the flag's key in the settings file.
    pub values: Vec<(&'static str, Option<String>)>,
    /// Whether the command is about the route map, which has a different default port.
    pub is_route_map: bool,
}

#[derive(Clone, Debug)]
pub struct WorkerSettings {
    /// The address of the HTTP listener, or `None` if the listener is off.
    pub listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub log_level: LevelFilter,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    api_token: Option<Secret>,
    api_token_file: Option<PathBuf>,
    pub brokers: Option<String>,
    /// A file with the `[kafka]` and `[aws]` sections that the worker uses to log in to its brokers.
    pub logins: Option<PathBuf>,
    /// The properties file of a Kafka Connect worker, whose converters Debezium configs inherit.
    connect_properties: Option<PathBuf>,
    /// The topic in which workers share their connectors.
    pub connectors_topic: String,
    /// The name by which other workers know this one.
    pub worker_id: Option<String>,
    /// The URL of the route map whose sandboxes the console shows.
    pub routes_url: Option<String>,
    /// What connectors inherit, except for the cluster, which [`WorkerSettings::defaults`] reads on demand.
    defaults: WorkerDefaults,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl WorkerSettings {
    /// Merges and checks the settings. `variable` looks up an environment variable.
    pub fn load(
        flags: &WorkerFlags,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<WorkerSettings, Fault> {
        let values = MergedValues::read(flags, &variable)?;
        let connectors_topic =
            values.text("connectors_topic").unwrap_or(kafka::DEFAULT_CONNECTORS_TOPIC.into());
        check_topic_name(connectors_topic.as_bytes())
            .map_err(|_| invalid("connectors_topic", "a topic's name"))?;
        let flag = |key: &&'static str| {
            Some(format!(" --{} {}", key.replace('_', "-"), shell_word(&values.text(key)?)))
        };
        let defaults = WorkerDefaults {
            command_flags: INHERITED_KEYS.iter().filter_map(flag).collect(),
            connectors_topic: Some(connectors_topic.clone()),
            key_converter: values.converter("key_converter")?,
            value_converter: values.converter("value_converter")?,
            debezium_release: values.debezium_release()?,
            // A config's references are relative to its own folder, and this setting is not.
            chosen_secrets_folder: values
                .path("secrets_folder")
                .and_then(|path| std::path::absolute(path).ok()),
            allowed_variables: values.list("allow_env"),
            allowed_folders: values.list("allow_files").into_iter().map(PathBuf::from).collect(),
            ..WorkerDefaults::default()
        };
        let default_listen = if flags.is_route_map { DEFAULT_ROUTE_MAP_LISTEN } else { DEFAULT_LISTEN };
        let listen = resolve_listen(&values.lowercase_or("listen", default_listen))?;
        let log_format = match &*values.lowercase_or("log_format", DEFAULT_LOG_FORMAT) {
            "text" => LogFormat::Text,
            "json" => LogFormat::Json,
            _ => return Err(invalid("log_format", "text or json")),
        };
        let log_level = values
            .lowercase_or("log_level", DEFAULT_LOG_LEVEL)
            .parse()
            .map_err(|_| invalid("log_level", "error, warn, info or debug"))?;
        Ok(WorkerSettings {
            listen,
            log_format,
            log_level,
            tls_cert: values.path("tls_cert"),
            tls_key: values.path("tls_key"),
            api_token: variable("OUTFALL_API_TOKEN").filter(|token| !token.is_empty()).map(Secret::new),
            api_token_file: values.path("api_token_file"),
            brokers: values.text("brokers"),
            logins: values.path("logins"),
            connect_properties: values.path("connect_properties"),
            connectors_topic,
            worker_id: values.text("worker_id"),
            routes_url: values.text("routes_url"),
            defaults,
        })
    }

    /// See [`WorkerDefaults::command_flags`].
    pub fn command_flags(&self) -> &str {
        &self.defaults.command_flags
    }

    /// Returns what connectors inherit from this worker. This reads the files that the settings name.
    pub fn defaults(&self) -> Result<WorkerDefaults, Vec<Fault>> {
        let mut defaults = self.defaults.clone();
        if self.brokers.is_some() || self.logins.is_some() {
            defaults.cluster =
                Some(logins_file::worker_cluster(self.brokers.as_deref(), self.logins.as_deref())?);
        }
        if let Some(path) = &self.connect_properties {
            read_connect_properties(path, &mut defaults).map_err(|fault| vec![fault])?;
        }
        Ok(defaults)
    }

    /// Returns the listener's token, if one is set.
    ///
    /// The token is read here and not in [`WorkerSettings::load`], so that a command that does not use it
    /// does not need access to its file.
    pub fn api_token(&self) -> Result<Option<ReloadingSecret>, Fault> {
        let token = match (&self.api_token, &self.api_token_file) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => Err("both OUTFALL_API_TOKEN and `api_token_file` are set".into()),
            (Some(text), None) => parse_token(text.expose())
                .map(ReloadingSecret::fixed)
                .map_err(|why| format!("OUTFALL_API_TOKEN {why}")),
            (None, Some(path)) => token_from_file(path.clone()),
        };
        token.map(Some).map_err(|cause| {
            Fault::new(Code::File, cause, "Give one token, such as the output of `openssl rand -hex 32`.")
        })
    }
}

/// The settings that connector files inherit.
const INHERITED_KEYS: [&str; 7] = [
    "brokers",
    "logins",
    "key_converter",
    "value_converter",
    "connect_properties",
    "debezium_version",
    "secrets_folder",
];

/// The text of each setting, taken from the flag, the variable or the file, whichever wins.
struct MergedValues(BTreeMap<&'static str, String>);

impl MergedValues {
    fn read(flags: &WorkerFlags, variable: impl Fn(&str) -> Option<String>) -> Result<MergedValues, Fault> {
        let mut values = match &flags.settings {
            Some(path) => read_settings_file(path)?,
            None => BTreeMap::new(),
        };
        for key in KEYS {
            if let Some((_, Some(value))) = flags.values.iter().find(|(flag, _)| *flag == key) {
                values.insert(key, value.clone());
            } else if let Some(value) = variable(&variable_name(key)).filter(|value| !value.is_empty()) {
                values.insert(key, value);
            }
        }
        Ok(MergedValues(values))
    }

    /// Returns a value without the spaces around it. An empty value counts as not set.
    fn text(&self, key: &str) -> Option<String> {
        let text = self.0.get(key)?.trim();
        if text.is_empty() { None } else { Some(text.to_owned()) }
    }

    fn lowercase_or(&self, key: &str, default: &str) -> String {
        self.0.get(key).map_or(default, |value| value.trim()).to_lowercase()
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        self.text(key).map(PathBuf::from)
    }

    fn list(&self, key: &str) -> Vec<String> {
        let text = self.text(key).unwrap_or_default();
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    fn debezium_release(&self) -> Result<Option<DebeziumRelease>, Fault> {
        let key = "debezium_version";
        let parse = |version: String| {
            DebeziumRelease::parse(&version)
                .ok_or_else(|| invalid(key, "a version in quotes, such as \"2.7\""))
        };
        self.text(key).map(parse).transpose()
    }

    fn converter(&self, key: &str) -> Result<Option<Converter>, Fault> {
        let Some(name) = self.text(key) else { return Ok(None) };
        match Converter::parse(&name) {
            Some(converter) => Ok(Some(converter)),
            None => {
                let mut fault = invalid(key, "string, bytes, json or json-with-schema");
                fault.fix +=
                    " For a converter that needs a schema registry, give --connect-properties instead.";
                Err(fault)
            }
        }
    }
}

/// Returns each setting in the file as the text that its flag would have. An array is joined with commas.
fn read_settings_file(path: &Path) -> Result<BTreeMap<&'static str, String>, Fault> {
    let problem = |why: &str, fix: &str| {
        let cause = format!("the settings file {} {why}", quoted(path.as_os_str().as_encoded_bytes()));
        Fault::new(Code::File, cause, fix)
    };
    let general_fix =
        format!("Write lines like listen = \"{DEFAULT_LISTEN}\". The keys are {}.", KEYS.join(", "));
    let text = read_text(path).map_err(|why| problem(&why, &general_fix))?;
    let table = DeTable::parse(&text).map_err(|_| problem("is not TOML", &general_fix))?;

    let mut values = BTreeMap::new();
    for (typed_key, value) in table.get_ref() {
        let typed_key: &str = typed_key.get_ref();
        let Some(key) = KEYS.into_iter().find(|key| is_same_key(typed_key, key)) else {
            let fix =
                closest_match(typed_key, KEYS).map_or(general_fix, |key| format!("Did you mean `{key}`?"));
            return Err(problem(&format!("has the unknown key {}", quoted(typed_key)), &fix));
        };
        let items: Option<Vec<String>> = match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| scalar_text(item.get_ref())).collect(),
            single => scalar_text(single).map(|text| vec![text]),
        };
        let value = items.ok_or_else(|| invalid(key, "text"))?.join(",");
        if values.insert(key, value).is_some() {
            return Err(problem(&format!("sets `{key}` twice"), "Remove one of the two lines."));
        }
    }
    Ok(values)
}

/// Adds the converters and the compression in a Kafka Connect worker's properties file to `defaults`.
fn read_connect_properties(path: &Path, defaults: &mut WorkerDefaults) -> Result<(), Fault> {
    let problem = |why: &str| {
        let cause = format!("the properties file {} {why}", quoted(path.as_os_str().as_encoded_bytes()));
        let fix = "Give --connect-properties a UTF-8 file with the Connect worker's `key.converter` and `value.converter` lines.";
        Fault::new(Code::File, cause, fix)
    };
    let text = read_text(path).map_err(|why| problem(&why))?;
    let options = &mut defaults.converter_options;
    for (key, value) in read_properties(text.as_bytes()) {
        let key = String::from_utf8_lossy(&key);
        let value = String::from_utf8_lossy(&value.unwrap_or_default()).into_owned();
        if ["key.converter", "value.converter", "header.converter"].iter().any(|start| key.starts_with(start))
        {
            options.insert(key.into_owned(), Secret::new(value));
        } else if key == "producer.compression.type" && !value.trim().is_empty() {
            defaults.connect_compression = Some(value.trim().to_owned());
        }
    }
    if !options.contains_key("key.converter") && !options.contains_key("value.converter") {
        return Err(problem("names no converter"));
    }
    Ok(())
}

fn scalar_text(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().parse::<f64>().ok()?.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

/// Resolves the `listen` setting to an address, or to `None` if it is `off`.
fn resolve_listen(setting: &str) -> Result<Option<SocketAddr>, Fault> {
    if setting == "off" {
        return Ok(None);
    }
    match setting.to_socket_addrs().ok().and_then(|mut addresses| addresses.next()) {
        Some(address) => Ok(Some(address)),
        None => Err(invalid("listen", &format!("an address such as {DEFAULT_LISTEN}, or off"))),
    }
}

/// Reads a token from a file. A regular file is read again at each use, but a pipe can be read only once.
fn token_from_file(path: PathBuf) -> Result<ReloadingSecret, String> {
    let is_regular_file = path.is_file();
    let read = move || {
        let token = read_text(&path).and_then(|text| parse_token(&text));
        token.map(Secret::new).map_err(|why| file_problem("token", &path, &why))
    };
    let first = read()?;
    Ok(if is_regular_file {
        ReloadingSecret::new(first, read)
    } else {
        ReloadingSecret::fixed(first.expose())
    })
}

/// Trims and checks a token. The error completes a sentence that starts with where the token came from.
fn parse_token(text: &str) -> Result<String, String> {
    let token = text.trim();
    if token.is_empty() {
        return Err("is empty".into());
    }
    if token.len() > MAX_TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(format!("is not one word of at most {MAX_TOKEN_BYTES} ASCII characters"));
    }
    Ok(token.to_owned())
}

fn variable_name(key: &str) -> String {
    format!("OUTFALL_{}", key.to_uppercase())
}

fn invalid(key: &str, expected: &str) -> Fault {
    let fix = format!("Correct --{}, {} or the settings file.", key.replace('_', "-"), variable_name(key));
    Fault::new(Code::File, format!("the setting `{key}` must be {expected}"), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_win_over_variables_and_variables_over_the_settings_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "Listen = 'off'\nlog_format = 'json'\nlog-level = 'debug'").unwrap();
        let flags = WorkerFlags {
            settings: Some(file.path().into()),
            values: vec![("log_level", Some("warn".into()))],
            ..WorkerFlags::default()
        };
        let variable = |name: &str| match name {
            "OUTFALL_LOG_FORMAT" => Some("text".to_owned()),
            "OUTFALL_LOG_LEVEL" => Some("error".to_owned()),
            _ => None,
        };
        let settings = WorkerSettings::load(&flags, variable).unwrap();
        assert_eq!(settings.listen, None);
        assert_eq!(settings.log_format, LogFormat::Text);
        assert_eq!(settings.log_level.to_string(), "warn");

        std::fs::write(&file, "lisen = 'off'").unwrap();
        assert_eq!(WorkerSettings::load(&flags, variable).unwrap_err().fix, "Did you mean `listen`?");
    }

    #[test]
    fn a_key_that_is_set_in_two_spellings_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "log_level = 'debug'\nLOG_LEVEL = 'warn'").unwrap();
        let fault = read_settings_file(file.path()).unwrap_err();
        assert!(fault.cause.ends_with("sets `log_level` twice"), "{fault}");
    }

    #[test]
    fn the_settings_file_takes_arrays_and_numbers_but_not_tables() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let flags = WorkerFlags { settings: Some(file.path().into()), ..WorkerFlags::default() };
        std::fs::write(&file, "ALLOW_ENV = ['A', 'B, C*']\nworker_id = 7").unwrap();
        let settings = WorkerSettings::load(&flags, |_| None).unwrap();
        assert_eq!(settings.defaults.allowed_variables, ["A", "B", "C*"]);
        assert_eq!(settings.worker_id.as_deref(), Some("7"));

        std::fs::write(&file, "[listen]\nport = 1").unwrap();
        let fault = WorkerSettings::load(&flags, |_| None).unwrap_err();
        assert_eq!(fault.cause, "the setting `listen` must be text");
    }
}
