//! Reports how far each replay has come, and which of its rows failed.
//!
//! The `position` of a replay's row is the replay's id, a slash, and the row's number. A row that could not be
//! published stays for up to a week, so that `outfall status` can report it if no `outfall replay` was waiting for
//! the result.

use outfall_core::fault::Fault;
use serde::Serialize;

use crate::postgres::{Session, literal};

const READING: &str = "read the replay's outcome";
/// An SQL condition for a row that could not be published. A failure clears the row's request.
const HAS_FAILED: &str = "NOT requested AND published_as IS NULL";
/// The maximum number of replays, or of causes, that a report lists.
const MAX_LISTED: usize = 20;

/// A replay that has unpublished rows. `outfall status --json` prints these fields under their own names.
#[derive(Debug, Serialize)]
pub struct UnfinishedReplay {
    pub replay_id: String,
    pub rows_to_go: u64,
    pub rows_failed: u64,
}

/// Returns the newest replays that have unpublished rows. Replay ids sort by time.
pub async fn unfinished(session: &Session, slot: &str) -> Result<Vec<UnfinishedReplay>, Fault> {
    let sql = format!(
        "SELECT split_part(position, '/', 1), \
           count(*) FILTER (WHERE requested), count(*) FILTER (WHERE NOT requested) \
         FROM outfall.replays \
         WHERE slot = {} AND published_as IS NULL \
         GROUP BY 1 ORDER BY 1 DESC LIMIT {MAX_LISTED}",
        literal(slot)
    );
    let rows = session.long_query(READING, &sql).await?;
    rows.iter()
        .map(|row| {
            Ok(UnfinishedReplay { replay_id: row.get(0)?, rows_to_go: row.get(1)?, rows_failed: row.get(2)? })
        })
        .collect()
}

/// Returns whether the replay has rows that no run has tried yet.
pub async fn is_waiting(session: &Session, slot: &str, replay_id: &str) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM outfall.replays WHERE {} AND requested AND published_as IS NULL)",
        belongs_to(slot, replay_id)
    );
    Ok(session.query_one(READING, &sql).await?.flag(0))
}

/// Deletes the replay's rows that could not be published. Returns each cause with its number of rows, most common
/// first. The causes after the first [`MAX_LISTED`] are counted together.
pub async fn take_failures(
    session: &Session,
    slot: &str,
    replay_id: &str,
) -> Result<Vec<(String, u64)>, Fault> {
    let sql = format!(
        "WITH gone AS (DELETE FROM outfall.replays WHERE {} AND {HAS_FAILED} RETURNING cause), \
           causes AS (SELECT cause, count(*), row_number() OVER (ORDER BY count(*) DESC) AS rank FROM gone GROUP BY 1) \
         SELECT CASE WHEN rank <= {MAX_LISTED} THEN cause ELSE 'they had other causes' END, sum(count) \
         FROM causes GROUP BY 1 ORDER BY min(rank)",
        belongs_to(slot, replay_id)
    );
    session.long_query(READING, &sql).await?.iter().map(|row| Ok((row.get(0)?, row.get(1)?))).collect()
}

/// Returns an SQL condition for a row that could not be published, and whose replay is more than a week old.
pub fn has_expired() -> String {
    format!("{HAS_FAILED} AND timestamp_ms < extract(epoch FROM now() - interval '7 days') * 1000")
}

fn belongs_to(slot: &str, replay_id: &str) -> String {
    format!("slot = {} AND starts_with(position, {})", literal(slot), literal(replay_id))
}
