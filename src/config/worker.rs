//! The settings of the process itself: from flags, then `OUTFALL_*` variables, then a settings file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use config::{Config, File, FileFormat};
use tracing::level_filters::LevelFilter;

use super::files::read_text;
use crate::event::text::{nearest, quoted};
use crate::event::{Code, Fault};

const KEYS: [&str; 3] = ["listen", "log_format", "log_level"];

/// What the command line gave.
#[derive(Clone, Debug, Default)]
pub struct WorkerFlags {
    pub settings: Option<PathBuf>,
    pub listen: Option<String>,
    pub log_format: Option<String>,
    pub log_level: Option<String>,
}

#[derive(Clone, Debug)]
pub struct WorkerSettings {
    /// `None`: no listener.
    pub listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub log_level: LevelFilter,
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
        for (key, flag) in KEYS.into_iter().zip([&flags.listen, &flags.log_format, &flags.log_level]) {
            let value = flag.clone().or_else(|| {
                variable(&format!("OUTFALL_{}", key.to_uppercase())).filter(|value| !value.is_empty())
            });
            layers = layers.set_override_option(key, value).map_err(|_| invalid(key, "text"))?;
        }
        let layers = layers.build().unwrap_or_default();
        let get = |key, default: &str| {
            layers.get_string(key).map_or(default.to_owned(), |value| value.trim().to_lowercase())
        };
        Ok(WorkerSettings {
            listen: match &*get("listen", "127.0.0.1:8083") {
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
        Ok((key, value.into_string().map_err(|_| invalid(key, "text"))?))
    };
    table.into_iter().map(entry).collect()
}

fn invalid(key: &str, wanted: &str) -> Fault {
    let places =
        format!("Correct --{}, OUTFALL_{} or the settings file.", key.replace('_', "-"), key.to_uppercase());
    Fault::new(Code::File, format!("the setting `{key}` must be {wanted}"), places)
}
