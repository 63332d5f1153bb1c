//! The commands with which an operator inspects and repairs a connector.
//!
//! Each command has a folder. Its `command.rs` has the arguments and the output. The other files return values
//! and print nothing. A command that changes something has two steps: `propose` describes the change, and
//! `act` makes it after the user has agreed.
//!
//! The commands are `check`, `drop`, `init`, `policy`, `recover`, `repartition`, `resync`, `sources`, `status`, `tail`,
//! `trace` and `verify`. A command that belongs to one feature, such as `outfall dead-letters`, is in that feature's folder.
//!
//! The commands share these files:
//!
//! - `audit`: the record of who changed something, and why.
//! - `inspection`: reads a connector's slot, catalog and checkpoint.
//! - `repair_session`: changes a slot or a checkpoint, with every worker fenced.
//! - `slot_backlog`: reads the events that wait in a slot, without consuming them.
//! - `table_choice`: the tables that `--table` and `--where` choose.
//! - `outbox_members`: reads members of the JSON in an outbox's rows.
//! - `outbox_rows`: reads an outbox's rows as events.
//! - `outbox_sql`: SQL for the topic and the key that an outbox's row would get.
//! - `schema_variants`: makes rows comparable with records that a contract has encoded.
//! - `record_json`: shows a Kafka record as JSON.
//! - `own_topics`: tells the connector's topics from those of others with the same pattern.
//! - `worker_client`: asks a running worker for its status.

pub mod audit;
pub mod check;
pub mod derived_schemas;
pub mod drop;
pub mod init;
pub mod inspection;
mod outbox_members;
pub mod outbox_rows;
pub mod outbox_sql;
mod own_topics;
pub mod policy;
pub mod record_json;
pub mod recover;
pub mod repair_session;
pub mod repartition;
pub mod resync;
mod schema_variants;
pub mod slot_backlog;
pub mod sources;
pub mod status;
pub mod table_choice;
pub mod tail;
pub mod trace;
pub mod verify;
mod worker_client;

use std::time::{Duration, Instant};

pub use audit::audit_record;
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;
use serde::Serialize;

use crate::config::Connector;
pub use crate::kafka::SCAN_STALL_TIMEOUT;
use crate::postgres::Session;
use crate::postgres::catalog::slot;

/// The most tables or columns that one message names.
pub const MAX_LISTED_NAMES: usize = 30;

const SIGNAL_TIMEOUT: Duration = Duration::from_secs(120);
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A worker that starts a new run releases the slot for less than this.
pub const RESTART_PAUSE: Duration = Duration::from_secs(2);

/// What a command is about to do, for the user to agree to. With no steps, there is nothing to do.
#[derive(Debug, Default, Serialize)]
pub struct Proposal {
    pub steps: Vec<String>,
    pub warnings: Vec<String>,
}

impl Proposal {
    pub fn nothing_to_do(reason: impl Into<String>) -> Proposal {
        Proposal { steps: Vec::new(), warnings: vec![reason.into()] }
    }
}

/// Turns the value of `--where` into SQL that can be combined with other conditions.
pub fn user_condition(condition: Option<&str>) -> String {
    match condition {
        // The line break ends any `--` comment in the condition.
        Some(condition) => format!("({condition}\n)"),
        None => "true".to_owned(),
    }
}

/// Waits for the connector to handle the signal at `lsn`, and returns whether it has.
/// The wait ends early if no worker holds the slot.
pub async fn wait_for_signal(connector: &Connector, session: &Session, lsn: Lsn) -> Result<bool, Fault> {
    let began = Instant::now();
    let mut last_held_at = None;
    while let Some(state) = slot::read(session, &connector.postgres).await? {
        if state.slot.confirmed_lsn > lsn {
            return Ok(true);
        }
        if state.holder.is_some() {
            last_held_at = Some(Instant::now());
        }
        let is_running = last_held_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE);
        if !is_running || began.elapsed() >= SIGNAL_TIMEOUT {
            break;
        }
        tokio::time::sleep(SIGNAL_POLL_INTERVAL).await;
    }
    Ok(false)
}
