//! `outfall run`: the worker, its listener and its signals.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::signals::Signals;
use super::{Exit, Stop};
use crate::config::WorkerSettings;
use crate::run::{Connector, End};
use crate::{http, worker};

/// Within Docker's ten seconds. Leaving early is as safe as a crash, which is to say safe.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(
    connectors: Vec<Connector>,
    settings: &WorkerSettings,
    until_caught_up: bool,
) -> Result<Exit, Stop> {
    let mut signals = Signals::catch()?;
    for connector in &connectors {
        for warning in connector.security_warnings() {
            tracing::warn!(connector = connector.name, "{warning}");
        }
    }
    let (roster, stop) = (worker::roster(connectors), CancellationToken::new());
    if let Some(address) = settings.listen {
        http::serve(address, settings, http::worker::router(roster.clone())).await?;
    }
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
        ends = worker::run(&roster, &stop, until_caught_up) => ends.iter().all(|end| *end == Some(if until_caught_up { End::CaughtUp } else { End::Stopped })),
        () = give_up => !until_caught_up,
    };
    Ok(if is_done { Exit::Done } else { Exit::Failed })
}
