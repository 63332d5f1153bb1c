//! Loads connector files and Debezium configs from disk, and checks the connectors against each other.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::text::{printable, quoted};

use super::connector::{CheckpointLocation, Connector};
use super::connector_file::{self, Loaded};
use super::edition::Edition;
use super::environment::Environment;
use super::files::{self, has_extension};
use super::worker_defaults::WorkerDefaults;
use crate::debezium;
use crate::debezium::config::{ConnectConfig, Form};
use crate::kafka::Delivery;
use crate::support::files::read_text;

/// Loads each path, which is a file or a folder of files. A file that is named twice is loaded once.
pub fn load(paths: &[PathBuf], defaults: &WorkerDefaults) -> Vec<Loaded> {
    let files = load_files(paths, defaults).into_iter().map(|(_, loaded)| loaded);
    empty_folders(paths).chain(files).collect()
}

/// Returns a problem for each folder that has no connector's file.
pub fn empty_folders(paths: &[PathBuf]) -> impl Iterator<Item = Loaded> {
    let is_empty = |path: &&PathBuf| config_files(path).is_ok_and(|files| files.is_empty());
    let why = "is a folder with no .toml file and no Debezium config in it";
    paths.iter().filter(is_empty).map(move |path| failed(path, unreadable(path, why)))
}

/// Like [`load`], but a folder may be empty. Each result comes with its file, or with the folder that cannot be listed.
pub fn load_files(paths: &[PathBuf], defaults: &WorkerDefaults) -> Vec<(PathBuf, Loaded)> {
    let mut all: Vec<(PathBuf, Loaded)> = Vec::new();
    let mut seen_paths = Vec::new();
    for path in paths {
        let files = match config_files(path) {
            Ok(files) => files,
            Err(why) => {
                all.push((path.clone(), failed(path, unreadable(path, &why))));
                continue;
            }
        };
        for file in files {
            let real_path = file.canonicalize().unwrap_or_else(|_| file.clone());
            if seen_paths.contains(&real_path) {
                continue;
            }
            seen_paths.push(real_path);
            for mut loaded in load_file(&file, &Environment::for_file(&file, defaults)) {
                if let Some(connector) = &loaded.connector {
                    let earlier = all.iter().filter_map(|(_, earlier)| earlier.connector.as_ref());
                    loaded.problems.extend(find_conflict(connector, earlier));
                }
                all.push((file.clone(), loaded));
            }
        }
    }
    all
}

/// Loads one connector for a user who has its file but not its secrets.
///
/// Each missing secret is replaced with [`MISSING_SECRET`](super::MISSING_SECRET). Returns `None` if there is any
/// other problem, or if the path has several connectors.
pub fn load_without_secrets(path: &Path, defaults: &WorkerDefaults) -> Option<Connector> {
    let [file] = &config_files(path).ok()?[..] else { return None };
    let environment = Environment { allows_missing_secrets: true, ..Environment::for_file(file, defaults) };
    let [loaded] = <[Loaded; 1]>::try_from(load_file(file, &environment)).ok()?;
    if loaded.problems.is_empty() { loaded.connector } else { None }
}

/// Returns the connectors' files in a folder. Any other path is returned as it is.
fn config_files(path: &Path) -> Result<Vec<PathBuf>, String> {
    files::list(path, |file| has_extension(file, "toml") || is_debezium_config(file))
}

/// Returns the files in a folder that may be configs, without reading any. Any other path is returned as it is.
pub fn possible_configs(path: &Path) -> Vec<PathBuf> {
    let may_be_config = |file: &Path| has_extension(file, "toml") || Form::of(file).is_some();
    files::list(path, may_be_config).unwrap_or_else(|_| vec![path.to_owned()])
}

fn is_debezium_config(path: &Path) -> bool {
    Form::of(path).is_some_and(|form| form.is_config(read_text(path).ok().as_deref()))
}

/// Returns an entry for each connector in the file, or one for the file's problem.
fn load_file(path: &Path, environment: &Environment<'_>) -> Vec<Loaded> {
    let with_edition = |mut loaded: Loaded, text: &str| {
        if let Some(connector) = &mut loaded.connector {
            connector.edition = Edition::new(path, text);
        }
        loaded
    };
    if Form::of(path).is_none() {
        return vec![match read_text(path) {
            Ok(text) => {
                with_edition(connector_file::parse(&text, path, environment), &without_contracts(&text))
            }
            Err(why) => failed(path, unreadable(path, &why)),
        }];
    }
    let configs = match read_debezium_configs(path) {
        Ok(configs) => configs,
        Err(problem) => return vec![failed(path, problem)],
    };
    let file = printable(path.as_os_str().as_encoded_bytes());
    let load = |config: &ConnectConfig| {
        let source =
            if configs.len() > 1 { format!("{file} ({})", quoted(&config["name"])) } else { file.clone() };
        with_edition(
            debezium::config::load(config, &source, environment),
            &serde_json::json!(config).to_string(),
        )
    };
    configs.iter().map(load).collect()
}

/// A running connector takes up a change to `[[contract]]` by itself, and keeps its earlier contract if the change is
/// refused. So such a change must not restart it.
fn without_contracts(text: &str) -> String {
    let mut document = text.parse::<toml_edit::DocumentMut>().unwrap_or_default();
    document.remove("contract");
    document.to_string().trim_end().to_owned()
}

/// Returns the Debezium configs in a file. There is at least one, and each has a name.
pub fn read_debezium_configs(path: &Path) -> Result<Vec<ConnectConfig>, Fault> {
    let text = read_text(path).map_err(|why| unreadable(path, &why))?;
    let form = Form::of(path).ok_or_else(|| {
        let cause = format!("{} is not a Debezium config", printable(path.as_os_str().as_encoded_bytes()));
        Fault::new(Code::File, cause, "Name a file that ends in .json, .yaml or .properties.")
    })?;
    let as_text =
        |(name, value): (OsString, OsString)| Some((name.into_string().ok()?, value.into_string().ok()?));
    form.parse(&text, path, &std::env::vars_os().filter_map(as_text).collect())
}

fn unreadable(path: &Path, why: &str) -> Fault {
    let fix = if path.is_file() && Form::of(path).is_some() {
        "Give Outfall a readable text file of at most 1 MiB."
    } else {
        "Name a connector file or a folder of them. `outfall init` writes one."
    };
    Fault::new(Code::File, format!("{} {why}", printable(path.as_os_str().as_encoded_bytes())), fix)
}

fn failed(path: &Path, problem: Fault) -> Loaded {
    let file = printable(path.as_os_str().as_encoded_bytes());
    Loaded { file, connector: None, problems: vec![problem], problem_options: Vec::new() }
}

/// Returns a fault if `new` has the name, slot, checkpoint topic or transactional id of an earlier connector.
///
/// Two such connectors would fence each other, or one of them would never run.
pub fn find_conflict<'a>(new: &Connector, mut earlier: impl Iterator<Item = &'a Connector>) -> Option<Fault> {
    earlier.find_map(|old| {
        let (key, value) = shared_setting(old, new)?;
        Some(
            Fault::new(
                Code::File,
                format!("{} and {} both have the `{key}` {}", old.file, new.file, quoted(value)),
                format!("Give each its own `{key}`."),
            )
            .with_reason(Reason::Conflict),
        )
    })
}

/// Returns the key and the value of the first setting that must be unique and is not.
fn shared_setting<'a>(old: &Connector, new: &'a Connector) -> Option<(&'static str, &'a str)> {
    if old.name == new.name {
        return Some(("name", &new.name));
    }
    if old.postgres.conninfo.hosts == new.postgres.conninfo.hosts && old.postgres.slot == new.postgres.slot {
        return Some(("postgres.slot", &new.postgres.slot));
    }
    if old.kafka.brokers != new.kafka.brokers {
        return None;
    }
    let both_checkpoint_in_kafka = [old.checkpoints, new.checkpoints] == [CheckpointLocation::Kafka; 2];
    if both_checkpoint_in_kafka && old.kafka.checkpoint_topic == new.kafka.checkpoint_topic {
        return Some(("kafka.checkpoint_topic", &new.kafka.checkpoint_topic));
    }
    let both_use_transactions = [old.kafka.delivery, new.kafka.delivery] == [Delivery::ExactlyOnce; 2];
    if both_use_transactions && old.kafka.transactional_id == new.kafka.transactional_id {
        return Some(("kafka.transactional_id", &new.kafka.transactional_id));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_read_alike_in_every_encoding_and_two_may_not_share_a_name() {
        let dir = tempfile::tempdir().unwrap();
        let text = "[postgres]\r\nurl = \"postgres://outfall:${file:secret}@db/shop\"\r\n\
                    [kafka]\r\nbrokers = \"kafka:9092\"\r\n[[outbox]]\r\ntable = \"public.outbox\"\r\n";
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let files = [
            ("secret", b"s3cret\r\n".to_vec()),
            ("a.toml", format!("\u{feff}{text}").into()),
            ("b.TOML", utf16),
            (".c.toml", vec![0]),
        ];
        for (name, bytes) in files {
            std::fs::write(dir.path().join(name), bytes).unwrap();
        }
        let loaded = load(&[dir.path().into(), dir.path().join("a.toml")], &WorkerDefaults::default());
        let passwords: Vec<_> = loaded
            .iter()
            .map(|one| one.connector.as_ref().unwrap().postgres.conninfo.password.as_ref().unwrap().expose())
            .collect();
        assert_eq!(passwords, ["s3cret", "s3cret"]);

        std::fs::write(dir.path().join("d.toml"), format!("name = 'a'\n{text}")).unwrap();
        let loaded = load(&[dir.path().into()], &WorkerDefaults::default());
        assert!(loaded[2].problems[0].cause.contains("both have the `name` \"a\""));
    }
}
