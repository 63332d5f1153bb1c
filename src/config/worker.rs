//! The settings of the process itself: from flags, then `OUTFALL_*` variables, then a settings file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use config::{Config, File, FileFormat};
use outfall_core::capture::check_topic_name;
use outfall_core::fault::{Code, Fault};
use outfall_core::secret::Secret;
use outfall_core::text::{nearest, quoted};
use tracing::level_filters::LevelFilter;

use super::servers;
use crate::debezium::config::Converter;
use crate::kafka;
use crate::support::credentials::ReloadingSecret;
use crate::support::credentials::tls::about;
use crate::support::files::read_text;

const KEYS: [&str; 15] = [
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
    "connectors_topic",
    "worker_id",
    "allow_env",
    "allow_files",
    "routes_url",
];
const MAX_TOKEN_BYTES: usize = 4096;

/// What the command line gave.
#[derive(Clone, Debug, Default)]
pub struct WorkerFlags {
    pub settings: Option<PathBuf>,
    /// By the setting's key.
    pub values: Vec<(&'static str, Option<String>)>,
    /// It has a port of its own, so that it can run beside a worker.
    pub is_route_map: bool,
}

#[derive(Clone, Debug)]
pub struct WorkerSettings {
    /// `None`: no listener.
    pub listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub log_level: LevelFilter,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    api_token: Option<Secret>,
    api_token_file: Option<PathBuf>,
    pub brokers: Option<String>,
    /// A file with the `[kafka]` and `[aws]` of a connector file.
    pub logins: Option<PathBuf>,
    /// Where workers share their connectors.
    pub connectors_topic: String,
    /// What other workers call this one.
    pub worker_id: Option<String>,
    /// The route map whose sandboxes the console shows.
    pub routes_url: Option<String>,
    /// Without its cluster.
    defaults: Defaults,
}

/// What a connector takes from its worker.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub cluster: Option<kafka::Settings>,
    pub connectors_topic: Option<String>,
    pub key_converter: Option<Converter>,
    pub value_converter: Option<Converter>,
    /// These two are what a config that comes through the API may read.
    pub allowed_variables: Vec<String>,
    pub allowed_folders: Vec<PathBuf>,
    /// `migrate` takes the slot over at the exact event, so a start must not adopt it.
    pub is_cut_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl WorkerSettings {
    pub fn load(
        flags: &WorkerFlags,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<WorkerSettings, Fault> {
        let mut layers = Config::builder();
        for (key, value) in flags.settings.as_deref().map(read_file).transpose()?.unwrap_or_default() {
            layers = layers.set_default(key, value).map_err(|_| invalid(key, "text"))?;
        }
        for key in KEYS {
            let flag =
                flags.values.iter().find(|(known, _)| *known == key).and_then(|(_, value)| value.clone());
            let value = flag.or_else(|| {
                variable(&format!("OUTFALL_{}", key.to_uppercase())).filter(|value| !value.is_empty())
            });
            layers = layers.set_override_option(key, value).map_err(|_| invalid(key, "text"))?;
        }
        let layers = layers.build().unwrap_or_default();
        let get = |key, default: &str| {
            layers.get_string(key).map_or(default.to_owned(), |value| value.trim().to_lowercase())
        };
        let text = |key| {
            layers.get_string(key).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let path = |key| text(key).map(PathBuf::from);
        let list = |key| {
            Vec::from_iter(
                text(key)
                    .unwrap_or_default()
                    .split(',')
                    .map(|item| item.trim().to_owned())
                    .filter(|item| !item.is_empty()),
            )
        };
        let converter = |key| {
            text(key)
                .map(|name| {
                    Converter::parse(&name)
                        .ok_or_else(|| invalid(key, "string, bytes, json or json-with-schema"))
                })
                .transpose()
        };
        let connectors_topic = text("connectors_topic").unwrap_or(kafka::DEFAULT_CONNECTORS_TOPIC.into());
        check_topic_name(connectors_topic.as_bytes())
            .map_err(|_| invalid("connectors_topic", "a topic's name"))?;
        Ok(WorkerSettings {
            brokers: text("brokers"),
            logins: path("logins"),
            worker_id: text("worker_id"),
            routes_url: text("routes_url"),
            connectors_topic: connectors_topic.clone(),
            defaults: Defaults {
                connectors_topic: Some(connectors_topic),
                key_converter: converter("key_converter")?,
                value_converter: converter("value_converter")?,
                allowed_variables: list("allow_env"),
                allowed_folders: list("allow_files").into_iter().map(PathBuf::from).collect(),
                ..Defaults::default()
            },
            tls_cert: path("tls_cert"),
            tls_key: path("tls_key"),
            api_token: variable("OUTFALL_API_TOKEN").filter(|token| !token.is_empty()).map(Secret::new),
            api_token_file: path("api_token_file"),
            listen: match &*get(
                "listen",
                if flags.is_route_map { "127.0.0.1:8084" } else { "127.0.0.1:8083" },
            ) {
                "off" => None,
                address => Some(
                    resolve(address)
                        .ok_or_else(|| invalid("listen", "an address such as 127.0.0.1:8083, or off"))?,
                ),
            },
            log_format: match &*get("log_format", "text") {
                "text" => LogFormat::Text,
                "json" => LogFormat::Json,
                _ => return Err(invalid("log_format", "text or json")),
            },
            log_level: get("log_level", "info")
                .parse()
                .map_err(|_| invalid("log_level", "error, warn, info or debug"))?,
        })
    }

    pub fn defaults(&self) -> Result<Defaults, Vec<Fault>> {
        let has_cluster = self.brokers.is_some() || self.logins.is_some();
        let cluster = has_cluster
            .then(|| servers::cluster(self.brokers.as_deref(), self.logins.as_deref()))
            .transpose()?;
        Ok(Defaults { cluster, ..self.defaults.clone() })
    }

    /// The listener's token. It is read only by the commands that use it.
    pub fn api_token(&self) -> Result<Option<ReloadingSecret>, Fault> {
        let token = match (&self.api_token, self.api_token_file.clone()) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => Err("both OUTFALL_API_TOKEN and `api_token_file` are set".into()),
            (Some(text), None) => token(text.expose())
                .map(ReloadingSecret::fixed)
                .map_err(|why| format!("OUTFALL_API_TOKEN {why}")),
            (None, Some(path)) => {
                let is_plain_file = path.is_file();
                let read = move || {
                    read_text(&path)
                        .and_then(|text| token(&text))
                        .map(Secret::new)
                        .map_err(|why| about("token", &path, &why))
                };
                read().map(|first| {
                    if is_plain_file {
                        ReloadingSecret::new(first, read)
                    } else {
                        ReloadingSecret::fixed(first.expose())
                    }
                })
            }
        };
        token.map(Some).map_err(|cause| {
            Fault::new(Code::File, cause, "Give one token, such as the output of `openssl rand -hex 32`.")
        })
    }
}

fn token(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("is empty".into()),
        text if text.len() <= MAX_TOKEN_BYTES && text.bytes().all(|b| b.is_ascii_graphic()) => {
            Ok(text.to_owned())
        }
        _ => Err(format!("is not one word of at most {MAX_TOKEN_BYTES} ASCII characters")),
    }
}

fn resolve(address: &str) -> Option<SocketAddr> {
    address.to_socket_addrs().ok()?.next()
}

fn read_file(path: &Path) -> Result<Vec<(&'static str, String)>, Fault> {
    let problem = |why: String, fix: String| {
        Fault::new(
            Code::File,
            format!("the settings file {} {why}", quoted(path.as_os_str().as_encoded_bytes())),
            fix,
        )
    };
    let form =
        || format!("It holds lines like listen = \"127.0.0.1:8083\". The keys are {}.", KEYS.join(", "));
    let text = read_text(path).map_err(|why| problem(why, form()))?;
    let table = Config::builder()
        .add_source(File::from_str(&text, FileFormat::Toml))
        .build()
        .and_then(Config::try_deserialize);
    let table: config::Map<String, config::Value> =
        table.map_err(|_| problem("is not TOML".into(), form()))?;
    let entry = |(typed, value): (String, config::Value)| {
        let key = KEYS
            .into_iter()
            .find(|key| key.eq_ignore_ascii_case(&typed.trim().replace('-', "_")))
            .ok_or_else(|| {
                problem(
                    format!("has the unknown key {}", quoted(&typed)),
                    nearest(&typed, KEYS).map_or_else(form, |near| format!("Did you mean `{near}`?")),
                )
            })?;
        let items =
            value.clone().into_array().unwrap_or(vec![value]).into_iter().map(config::Value::into_string);
        Ok((key, items.collect::<Result<Vec<_>, _>>().map_err(|_| invalid(key, "text"))?.join(",")))
    };
    table.into_iter().map(entry).collect()
}

fn invalid(key: &str, wanted: &str) -> Fault {
    let places =
        format!("Correct --{}, OUTFALL_{} or the settings file.", key.replace('_', "-"), key.to_uppercase());
    Fault::new(Code::File, format!("the setting `{key}` must be {wanted}"), places)
}
