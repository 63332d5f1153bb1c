//! Tells a command's pause of the connector from an outage. A command such as `outfall repartition` takes the repair
//! lock and ends the worker's replication connection, which looks like a failure of Postgres to the worker.

use std::time::Duration;

use outfall_core::fault::{Code, Fault};

use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::slot;

/// The report of a real outage is delayed by at most this.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Whether a repair accounts for the fault that has ended a run. The next start then waits for the end of that repair.
pub async fn explains(connector: &Connector, fault: &Fault) -> bool {
    if fault.code != Code::PostgresUnavailable {
        return false;
    }
    let settings = &connector.postgres;
    let check = async { slot::is_under_repair(&Session::connect(&settings.conninfo).await?, settings).await };
    let is_paused = matches!(tokio::time::timeout(TIMEOUT, check).await, Ok(Ok(true)));
    if is_paused {
        tracing::info!("a command has paused the connector, which resumes when that command ends");
    }
    is_paused
}
