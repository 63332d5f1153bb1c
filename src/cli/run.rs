//! `outfall run`, which starts a worker and its HTTP listener, and stops them on a signal.

use std::path::PathBuf;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_util::sync::CancellationToken;

use super::files;
use super::output::{CommandError, Exit};
use super::signals::{self, Signals};
use crate::config::{self, WorkerDefaults, WorkerSettings};
use crate::http;
use crate::pipeline::End;
use crate::worker::{Files, Reloader, Worker};

/// How long connectors get to stop after a signal. This is less than the ten seconds after which Docker kills
/// a container. Exiting before they have stopped is safe, just as a crash is.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(
    paths: Vec<PathBuf>,
    settings: &WorkerSettings,
    until_caught_up: bool,
) -> Result<Exit, CommandError> {
    raise_open_file_limit();
    let defaults = settings.defaults().map_err(CommandError)?;
    let reloader = Reloader::new(paths.clone());
    let Files { valid: connectors, problems } = load(&paths, &defaults, until_caught_up)?;
    let mut signals = Signals::catch()?;
    let hangups = if until_caught_up { None } else { Some(signals::catch_hangup()?) };
    for connector in &connectors {
        for warning in connector.warnings() {
            tracing::warn!(connector = connector.name, "{warning}");
        }
    }
    if connectors.is_empty() && defaults.cluster.is_none() {
        return Err(Fault::new(
            Code::File,
            "there is nothing to run",
            "Name connector files, or give --brokers to run the connectors that are created through the Kafka Connect API.",
        )
        .into());
    }
    // With `--until-caught-up`, the worker runs only its files, and shares nothing with other workers.
    let shared_topic = Some(settings.connectors_topic.as_str()).filter(|_| !until_caught_up);
    let worker_id = settings.worker_id.clone().unwrap_or_else(|| default_worker_id(settings));
    let worker = Worker::new(worker_id, connectors, defaults, shared_topic);
    worker.report_file_problems(problems.into_iter().map(|(_, problem)| problem));
    if let Some(address) = settings.listen {
        let console = http::console::router(worker.clone(), settings);
        http::serve(address, settings, http::worker::router(worker.clone()).merge(console)).await?;
    }

    if let Some(mut hangups) = hangups {
        let request = reloader.request.clone();
        tokio::spawn(reloader.run(worker.clone()));
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                request.notify_one();
            }
        });
    }

    let stop = CancellationToken::new();
    let work = async {
        if until_caught_up {
            let ends = worker.catch_up(&stop).await;
            let all_caught_up = ends.iter().all(|end| *end == Some(End::CaughtUp));
            return if all_caught_up { Exit::Done } else { Exit::Failed };
        }
        worker.run(&stop).await;
        Exit::Done
    };
    // The first signal asks the connectors to stop. A second signal, or the timeout, ends the wait for them.
    let give_up = async {
        signals.next().await;
        tracing::info!("stopping");
        stop.cancel();
        let _ = tokio::time::timeout(STOP_TIMEOUT, signals.next()).await;
        tracing::warn!(
            "stopping without waiting for a server. The next start publishes what was not committed."
        );
    };
    Ok(tokio::select! {
        exit = work => exit,
        () = give_up => if until_caught_up { Exit::Failed } else { Exit::Done },
    })
}

fn load(paths: &[PathBuf], defaults: &WorkerDefaults, until_caught_up: bool) -> Result<Files, CommandError> {
    if until_caught_up {
        return Ok(Files {
            valid: files::without_problems(config::load(paths, defaults))?,
            problems: Vec::new(),
        });
    }
    let files = Files::load(paths, defaults);
    if !files.problems.is_empty() && !files.can_start_despite_problems() {
        return Err(CommandError(files.problems.into_iter().map(|(_, problem)| problem).collect()));
    }
    // A worker with brokers can get its connectors through the API, or from files that come later.
    if defaults.cluster.is_none() {
        files::without_problems(config::empty_folders(paths))?;
    }
    Ok(files)
}

/// Each connector has some twenty open files, and the usual soft limit is only 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// The listener's address. The host name takes the place of a wildcard address, and port 0 means no listener.
fn default_worker_id(settings: &WorkerSettings) -> String {
    let host = || {
        std::fs::read_to_string("/proc/sys/kernel/hostname")
            .map_or("localhost".into(), |name| name.trim().to_owned())
    };
    match settings.listen {
        Some(address) if address.ip().is_unspecified() => format!("{}:{}", host(), address.port()),
        Some(address) => address.to_string(),
        None => format!("{}:0", host()),
    }
}
