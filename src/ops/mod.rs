//! What an operator can ask for, one file each. They return values and print nothing.

pub mod check;
pub mod drop;
mod encodings;
pub mod init;
pub mod pending;
pub mod policy;
pub mod recover;
pub mod repair_session;
pub mod repartition;
pub mod rows;
pub mod sources;
pub mod status;
pub mod tail;
pub mod verify;
pub mod views;
mod worker_client;

use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use serde::Serialize;

use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::slot;

const SIGNAL_TIMEOUT: Duration = Duration::from_secs(120);
/// A run that starts again lets go of the slot for less than this.
const RESTART_PAUSE: Duration = Duration::from_secs(2);

/// What a command is about to do, for a person to agree to.
#[derive(Debug, Default, Serialize)]
pub struct Proposal {
    pub steps: Vec<String>,
    pub warnings: Vec<String>,
}

/// The lasting record of a repair.
pub fn audit_record(connector: &Connector, command: &str, details: serde_json::Value) -> serde_json::Value {
    serde_json::json!({
        "version": 1,
        "at": jiff::Timestamp::now().to_string(),
        "command": command,
        "connector": connector.name,
        "role": connector.postgres.conninfo.user,
        "details": details,
    })
}

/// A user's `--where`. The line break ends any comment in it.
pub fn user_condition(condition: Option<&str>) -> String {
    condition.map_or("true".to_owned(), |condition| format!("({condition}\n)"))
}

/// Whether the connector has acted on the signal at `lsn`. It waits only while an instance is running.
pub async fn wait_for_signal(connector: &Connector, session: &Session, lsn: Lsn) -> Result<bool, Fault> {
    let (began, mut held_at) = (Instant::now(), None);
    while let Some(state) = slot::read(session, &connector.postgres).await? {
        held_at = state.holder.map(|_| Instant::now()).or(held_at);
        if state.slot.confirmed_lsn > lsn {
            return Ok(true);
        } else if began.elapsed() >= SIGNAL_TIMEOUT || held_at.is_none_or(|at| at.elapsed() >= RESTART_PAUSE)
        {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(false)
}
