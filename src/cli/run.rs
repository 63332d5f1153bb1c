//! `outfall run`: the worker, its listener and its signals.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use tokio_util::sync::CancellationToken;

use super::output::{CommandError, Exit};
use super::signals::Signals;
use crate::config::{Connector, WorkerSettings};
use crate::http;
use crate::pipeline::End;
use crate::worker::{ConfigTopic, Worker};

/// Within Docker's ten seconds. Leaving early is as safe as a crash, which is to say safe.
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
    let (defaults, stop) = (settings.defaults().map_err(CommandError)?, CancellationToken::new());
    if connectors.is_empty() && defaults.cluster.is_none() {
        return Err(Fault::new(
            Code::File,
            "there is nothing to run",
            "Name connector files, or give --brokers to run those of the Kafka Connect API.",
        )
        .into());
    }
    let cluster = defaults.cluster.as_ref().filter(|_| !until_caught_up);
    let board = cluster.map(|cluster| ConfigTopic::open(cluster, &settings.connectors_topic));
    let worker = Worker::new(
        settings.worker_id.clone().unwrap_or_else(|| worker_id(settings)),
        connectors,
        defaults,
        board,
    );
    if let Some(address) = settings.listen {
        let console = http::console::router(worker.clone(), settings);
        http::serve(address, settings, http::worker::router(worker.clone()).merge(console)).await?;
    }
    let work = async {
        if until_caught_up {
            return worker.catch_up(&stop).await.iter().all(|end| *end == Some(End::CaughtUp));
        }
        worker.run(&stop).await;
        true
    };
    let give_up = async {
        signals.next().await;
        tracing::info!("stopping");
        stop.cancel();
        let _ = tokio::time::timeout(STOP_TIMEOUT, signals.next()).await;
        tracing::warn!(
            "stopping without waiting for a server. The next start publishes what was not committed."
        );
    };
    let is_done = tokio::select! {
        is_done = work => is_done,
        () = give_up => !until_caught_up,
    };
    Ok(if is_done { Exit::Done } else { Exit::Failed })
}

fn worker_id(settings: &WorkerSettings) -> String {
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
