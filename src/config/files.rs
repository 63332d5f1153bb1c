//! Finds connector files, reads them however an editor saved them, and checks them against each other.

use std::path::{Path, PathBuf};

use super::{Environment, parse};
use crate::credentials::read_text;
use crate::event::text::{printable, quoted};
use crate::event::{Code, Fault};
use crate::kafka::Delivery;
use crate::run::{CheckpointPlace, Connector};

const MAX_FILES: usize = 1000;

pub struct Loaded {
    pub file: String,
    /// As much as could be made out. It may be run only if there are no problems.
    pub connector: Option<Connector>,
    pub problems: Vec<Fault>,
}

/// Each path is a file, or a folder of `.toml` files.
pub fn load(paths: &[PathBuf]) -> Vec<Loaded> {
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
                let mut next = load_file(&file);
                next.problems.extend(next.connector.iter().flat_map(|connector| clash(connector, &loaded)));
                loaded.push(next);
            }
        }
    }
    loaded
}

fn list(path: &Path) -> Result<Vec<PathBuf>, String> {
    Some(toml_files(path)?)
        .filter(|files| !files.is_empty())
        .ok_or("is a folder with no .toml file in it".into())
}

/// A folder's, or else the path itself. The error completes the path.
pub(super) fn toml_files(path: &Path) -> Result<Vec<PathBuf>, String> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    // Hidden names are editors' and Kubernetes's own.
    let is_toml = |path: &PathBuf| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            && !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let entries: Result<Vec<_>, _> =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<_> = entries
        .map_err(|error| format!("cannot be listed ({})", error.kind()))?
        .into_iter()
        .filter(is_toml)
        .collect();
    files.sort();
    if files.len() > MAX_FILES { Err(format!("holds more than {MAX_FILES} .toml files")) } else { Ok(files) }
}

fn load_file(path: &Path) -> Loaded {
    match read_text(path) {
        Ok(text) => parse(&text, path, &Environment::of_file(path)),
        Err(why) => unreadable(path, &why),
    }
}

/// For somebody who has the file but not its secrets. [`STAND_IN`](super::STAND_IN) takes their place.
pub fn load_without_secrets(path: &Path) -> Option<Connector> {
    let [path] = &list(path).ok()?[..] else { return None };
    let environment = Environment { stands_in: true, ..Environment::of_file(path) };
    let loaded = parse(&read_text(path).ok()?, path, &environment);
    loaded.connector.filter(|_| loaded.problems.is_empty())
}

fn unreadable(path: &Path, why: &str) -> Loaded {
    let file = printable(path.as_os_str().as_encoded_bytes());
    let problem = Fault::new(
        Code::File,
        format!("{file} {why}"),
        "Name a connector file or a folder of them. `outfall init` writes one.",
    );
    Loaded { file, connector: None, problems: vec![problem] }
}

/// Two connectors that shared any of these would fence each other, or one would never run.
fn clash(new: &Connector, earlier: &[Loaded]) -> Option<Fault> {
    earlier.iter().filter_map(|loaded| loaded.connector.as_ref()).find_map(|old| {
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
