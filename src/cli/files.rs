//! Connector files, as each command needs them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};

use super::output::CommandError;
use crate::config::{self, Connector, WorkerSettings};
use crate::pipeline;

pub fn read(paths: &[PathBuf], settings: &WorkerSettings) -> Result<Vec<Connector>, CommandError> {
    let loaded = config::load(paths, &settings.defaults().map_err(CommandError)?);
    let (connectors, problems): (Vec<_>, Vec<_>) =
        loaded.into_iter().map(|loaded| (loaded.connector, loaded.problems)).unzip();
    let problems = problems.concat();
    if problems.is_empty() {
        Ok(connectors.into_iter().flatten().collect())
    } else {
        Err(CommandError(problems))
    }
}

pub fn read_one(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    let one = <[Connector; 1]>::try_from(read(&[path.to_owned()], settings)?).map(|[connector]| connector);
    Ok(one.map_err(|all| {
        Fault::new(
            Code::File,
            format!("this command takes one connector, and the folder holds {}", all.len()),
            "Name one file.",
        )
    })?)
}

/// With the tables that its patterns stand for.
pub async fn load_one(path: &Path, settings: &WorkerSettings) -> Result<Arc<Connector>, CommandError> {
    Ok(pipeline::resolve(&Arc::new(read_one(path, settings)?)).await?)
}

/// For somebody who may lack its secrets, in whose place it then has [`config::MISSING_SECRET`].
pub fn read_offline(path: &Path, settings: &WorkerSettings) -> Result<Connector, CommandError> {
    config::load_without_secrets(path, &settings.defaults().map_err(CommandError)?)
        .map_or_else(|| read_one(path, settings), Ok)
}

/// How many connectors are looked at at once.
pub const PARALLEL: usize = 4;
