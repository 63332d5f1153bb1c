//! Reads the connector files that a command names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use outfall_core::fault::{Code, Fault, Reason};

use super::output::CommandError;
use crate::config::{self, Connector, Loaded, WorkerSettings};
use crate::pipeline;

/// How many connectors a command such as `check` or `status` inspects at the same time.
pub const MAX_CONCURRENT_CONNECTORS: usize = 4;

/// Reads files, and folders of files. If any file has a problem, this fails with the problems of all of them.
pub fn read(paths: &[PathBuf], settings: &WorkerSettings) -> Result<Vec<Connector>, CommandError> {
    let defaults = settings.defaults().map_err(CommandError)?;
    without_problems(config::load(paths, &defaults))
}

/// Returns the connectors, or else the problems of all of them.
pub fn without_problems(all: impl IntoIterator<Item = Loaded>) -> Result<Vec<Connector>, CommandError> {
    let mut connectors = Vec::new();
    let mut problems = Vec::new();
    for loaded in all {
        connectors.extend(loaded.connector);
        problems.extend(loaded.problems);
    }
    if problems.is_empty() { Ok(connectors) } else { Err(CommandError(problems)) }
}

/// A connector, and the first problem of its contracts.
type WithContractProblem = (Arc<Connector>, Option<Fault>);

/// Like [`read`], for a command that must work while a worker goes on without an invalid file or a broken contract. It
/// also returns the problems of the connectors that it leaves out, and fails only if it leaves out all of them.
pub fn read_usable(
    paths: &[PathBuf],
    settings: &WorkerSettings,
) -> Result<(Vec<WithContractProblem>, Vec<Fault>), CommandError> {
    let mut usable = Vec::new();
    let mut problems = Vec::new();
    for loaded in config::load(paths, &settings.defaults().map_err(CommandError)?) {
        match loaded.connector {
            Some(connector) if loaded.problems.iter().all(|it| it.reason == Reason::InvalidContract) => {
                usable.push((Arc::new(connector), loaded.problems.into_iter().next()));
            }
            _ => problems.extend(loaded.problems),
        }
    }
    if usable.is_empty() && !problems.is_empty() {
        Err(CommandError(problems))
    } else {
        Ok((usable, problems))
    }
}

/// Reads a file, or a folder that holds exactly one connector.
pub fn read_one(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    let mut connectors = read(&[path.to_owned()], settings)?;
    if connectors.len() != 1 {
        let cause = format!("this command takes one connector, and was given {}", connectors.len());
        return Err(Fault::new(Code::File, cause, "Name a file that has only one.").into());
    }
    Ok(connectors.remove(0))
}

/// Reads one connector, and replaces its table patterns with the tables that match them in Postgres.
pub async fn read_and_resolve(
    path: &Path,
    settings: &WorkerSettings,
) -> Result<Arc<Connector>, CommandError> {
    let connector = Arc::new(read_one(path, settings)?);
    Ok(pipeline::resolve(&connector).await?)
}

/// Reads one connector for a user who may not have its secrets. Each secret that cannot be read becomes
/// [`config::MISSING_SECRET`].
pub fn read_without_secrets(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    let defaults = settings.defaults().map_err(CommandError)?;
    match config::load_without_secrets(path, &defaults) {
        Some(connector) => Ok(connector),
        // An ordinary read reports what is wrong with the file.
        None => read_one(path, settings),
    }
}
