//! Puts a connector's contracts in force, and keeps them up to date with their files while it runs.
//! [`LiveContracts`] makes the decisions. Its calls block, so this module makes them on the blocking pool.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::Fault;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::status::SharedStatus;
use crate::config::Connector;
use crate::contracts::live::LiveContracts;

/// How often the files are looked at.
const INTERVAL: Duration = Duration::from_secs(1);

/// Checks and registers the contracts, unless an earlier run of this process has. A later run therefore starts
/// without the registry.
pub async fn start(connector: &Connector, status: &SharedStatus) -> Result<(), Fault> {
    if connector.live_contracts.is_started() { Ok(()) } else { refresh(connector, status).await }
}

/// Takes up the contracts' files as they are now. This fails only while the contracts have never been in force.
pub async fn refresh(connector: &Connector, status: &SharedStatus) -> Result<(), Fault> {
    update(&connector.live_contracts, status, LiveContracts::refresh).await
}

/// Takes up changes in the background, until the result is dropped.
pub fn follow(connector: &Connector, status: &SharedStatus) -> AbortOnDropHandle<()> {
    let contracts = connector.live_contracts.clone();
    let status = status.clone();
    let task = async move {
        while !contracts.is_empty() {
            if let Err(fault) = update(&contracts, &status, LiveContracts::refresh_if_due).await {
                tracing::warn!("{fault}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    };
    AbortOnDropHandle::new(tokio::spawn(task.in_current_span()))
}

async fn update(
    contracts: &Arc<LiveContracts>,
    status: &SharedStatus,
    operation: fn(&LiveContracts) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let contracts = contracts.clone();
    let status = status.clone();
    let span = tracing::Span::current();
    let task = tokio::task::spawn_blocking(move || {
        let outcome = span.in_scope(|| operation(&contracts));
        status.with(|status| status.contract_problems = contracts.problems());
        outcome
    });
    task.await.map_err(|_| Fault::internal("the update of the contracts"))?
}
