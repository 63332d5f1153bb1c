//! `outfall run`: the worker, its listener and its signals.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Exit, Stop};
use crate::config::WorkerSettings;
use crate::event::{Code, Fault};
use crate::run::{Connector, End};
use crate::{http, worker};

/// Within Docker's ten seconds. Leaving early is as safe as a crash, which is to say safe.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(
    connectors: Vec<Connector>,
    settings: &WorkerSettings,
    until_caught_up: bool,
) -> Result<Exit, Stop> {
    let listen_for = |kind| {
        signal(kind).map_err(|error| {
            Fault::new(
                Code::Internal,
                format!("could not catch signals: {error}"),
                "Raise the process's limits.",
            )
        })
    };
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let mut next_signal = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    for connector in &connectors {
        for warning in connector.security_warnings() {
            tracing::warn!(connector = connector.name, "{warning}");
        }
    }
    let (roster, stop) = (worker::roster(connectors), CancellationToken::new());
    if let Some(address) = settings.listen {
        http::serve(address, settings, roster.clone()).await?;
    }
    let give_up = async {
        next_signal().await;
        tracing::info!("stopping");
        stop.cancel();
        let _ = tokio::time::timeout(STOP_TIMEOUT, next_signal()).await;
        tracing::warn!(
            "stopping without waiting for a server. The next start publishes what was not committed."
        );
    };
    let is_done = tokio::select! {
        ends = worker::run(&roster, &stop, until_caught_up) => ends.iter().all(|end| *end == Some(if until_caught_up { End::CaughtUp } else { End::Stopped })),
        () = give_up => !until_caught_up,
    };
    Ok(if is_done { Exit::Done } else { Exit::Failed })
}
