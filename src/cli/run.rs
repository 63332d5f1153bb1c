//! `outfall run`, which starts a worker and its HTTP listener, and stops them on a signal.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use tokio_util::sync::CancellationToken;

use super::output::{CommandError, Exit};
use super::signals::Signals;
use crate::config::{Connector, WorkerSettings};
use crate::http;
use crate::pipeline::End;
use crate::worker::{ConfigTopic, Worker};

/// How long connectors get to stop after a signal. This is less than the ten seconds after which Docker kills
/// a container. Exiting before they have stopped is safe, just as a crash is.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(
    connectors: Vec<Connector>,
    settings: &WorkerSettings,
    until_caught_up: bool,
) -> Result<Exit, CommandError> {
    let mut signals = Signals::catch()?;
    for connector in &connectors {
        for warning in connector.warnings() {
            tracing::warn!(connector = connector.name, "{warning}");
        }
    }
    let defaults = settings.defaults().map_err(CommandError)?;
    if connectors.is_empty() && defaults.cluster.is_none() {
        return Err(Fault::new(
            Code::File,
            "there is nothing to run",
            "Name connector files, or give --brokers to run the connectors that are created through the Kafka Connect API.",
        )
        .into());
    }
    // With `--until-caught-up`, the worker runs only its files, and shares nothing with other workers.
    let cluster = defaults.cluster.as_ref().filter(|_| !until_caught_up);
    let config_topic = cluster.map(|cluster| ConfigTopic::open(cluster, &settings.connectors_topic));
    let worker_id = settings.worker_id.clone().unwrap_or_else(|| default_worker_id(settings));
    let worker = Worker::new(worker_id, connectors, defaults, config_topic);
    if let Some(address) = settings.listen {
        let console = http::console::router(worker.clone(), settings);
        http::serve(address, settings, http::worker::router(worker.clone()).merge(console)).await?;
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
