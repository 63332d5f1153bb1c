//! Finds connector files, reads them however an editor saved them, and checks them against each other.

use std::path::{Path, PathBuf};

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{printable, quoted};

use super::connector::{CheckpointPlace, Connector};
use super::connector_file::parse;
use super::substitute::Environment;
use super::worker::Defaults;
use crate::debezium;
use crate::kafka::Delivery;
use crate::support::files::read_text;

const MAX_FILES: usize = 1000;

pub struct Loaded {
    pub file: String,
    /// As much as could be made out. It may be run only if there are no problems.
    pub connector: Option<Connector>,
    pub problems: Vec<Fault>,
    /// For a config in Debezium's form, the option that each problem is about.
    pub options: Vec<String>,
}

/// Each path is a file, or a folder of them.
pub fn load(paths: &[PathBuf], defaults: &Defaults) -> Vec<Loaded> {
    let (mut loaded, mut seen) = (Vec::<Loaded>::new(), Vec::new());
    for path in paths {
        let files = match list(path) {
            Ok(files) => files,
            Err(why) => {
                loaded.push(unreadable(path, &why));
                continue;
            }
        };
        for file in files {
            let identity = file.canonicalize().unwrap_or_else(|_| file.clone());
            if !seen.contains(&identity) {
                seen.push(identity);
                let mut next = load_file(&file, &Environment::of_file(&file, defaults));
                let earlier = || loaded.iter().filter_map(|loaded| loaded.connector.as_ref());
                next.problems.extend(next.connector.iter().flat_map(|connector| clash(connector, earlier())));
                loaded.push(next);
            }
        }
    }
    loaded
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn is_debeziums(path: &Path) -> bool {
    has_extension(path, "json") || has_extension(path, "properties")
}

fn list(path: &Path) -> Result<Vec<PathBuf>, String> {
    // Schemas and secrets may lie beside the connectors, under the same extensions.
    let is_config = |path: &Path| {
        is_debeziums(path) && read_text(path).ok().is_none_or(|text| text.contains("connector.class"))
    };
    Some(files(path, |path| has_extension(path, "toml") || is_config(path))?)
        .filter(|files| !files.is_empty())
        .ok_or("is a folder with no .toml file in it, and no config of Debezium's".into())
}

pub fn toml_files(path: &Path) -> Result<Vec<PathBuf>, String> {
    files(path, |path| has_extension(path, "toml"))
}

/// A folder's, or else the path itself. The error completes the path.
fn files(path: &Path, is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>, String> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    // Hidden names are editors' and Kubernetes's own.
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let entries: Result<Vec<_>, _> =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> = entries
        .map_err(|error| format!("cannot be listed ({})", error.kind()))?
        .into_iter()
        .filter(|path| !is_hidden(path) && is_wanted(path))
        .collect();
    files.sort();
    if files.len() > MAX_FILES { Err(format!("holds more than {MAX_FILES} such files")) } else { Ok(files) }
}

fn load_file(path: &Path, environment: &Environment<'_>) -> Loaded {
    let loaded = read_text(path).and_then(|text| match is_debeziums(path) {
        true => Ok(debezium::config::load(
            &debezium::config::read(&text, path)?,
            &printable(path.as_os_str().as_encoded_bytes()),
            environment,
        )),
        false => Ok(parse(&text, path, environment)),
    });
    loaded.unwrap_or_else(|why| unreadable(path, &why))
}

/// For somebody who has the file but not its secrets. [`STAND_IN`](super::STAND_IN) takes their place.
pub fn load_without_secrets(path: &Path, defaults: &Defaults) -> Option<Connector> {
    let [path] = &list(path).ok()?[..] else { return None };
    let loaded = load_file(path, &Environment { stands_in: true, ..Environment::of_file(path, defaults) });
    loaded.connector.filter(|_| loaded.problems.is_empty())
}

fn unreadable(path: &Path, why: &str) -> Loaded {
    let fix = match path.is_file() && is_debeziums(path) {
        true => "Correct the file. It holds one connector's config, as Kafka Connect takes it.",
        false => "Name a connector file or a folder of them. `outfall init` writes one.",
    };
    let file = printable(path.as_os_str().as_encoded_bytes());
    let problem = Fault::new(Code::File, format!("{file} {why}"), fix);
    Loaded { file, connector: None, problems: vec![problem], options: Vec::new() }
}

/// Two connectors that shared any of these would fence each other, or one would never run.
pub fn clash<'a>(new: &Connector, mut earlier: impl Iterator<Item = &'a Connector>) -> Option<Fault> {
    earlier.find_map(|old| {
        let both =
            |test: fn(&Connector) -> bool| old.kafka.brokers == new.kafka.brokers && test(old) && test(new);
        let (key, value) = if old.name == new.name {
            ("name", &new.name)
        } else if old.postgres.conninfo.hosts == new.postgres.conninfo.hosts
            && old.postgres.slot == new.postgres.slot
        {
            ("postgres.slot", &new.postgres.slot)
        } else if both(|one| one.checkpoints == CheckpointPlace::Kafka)
            && old.kafka.checkpoint_topic == new.kafka.checkpoint_topic
        {
            ("kafka.checkpoint_topic", &new.kafka.checkpoint_topic)
        } else if both(|one| one.kafka.delivery == Delivery::ExactlyOnce)
            && old.kafka.transactional_id == new.kafka.transactional_id
        {
            ("kafka.transactional_id", &new.kafka.transactional_id)
        } else {
            return None;
        };
        Some(Fault::new(
            Code::File,
            format!("{} and {} both have the `{key}` {}", old.file, new.file, quoted(value)),
            format!("Give each its own `{key}`."),
        ))
    })
}
