//! Stores checkpoints in the table `outfall.checkpoints`, which holds values under keys as a checkpoint topic does.

use outfall_core::checkpoint::storage::{Entries, MAX_STORED_BYTES};
use outfall_core::fault::{Code, Fault};

use crate::postgres::schema::CHECKPOINTS;
use crate::postgres::{Session, literal};

/// Returns the connector's entries whose keys start with `prefix`. There are none if the table does not exist.
///
/// One statement reads them all, so it sees either the whole of a save or none of it.
pub async fn load(session: &Session, slot: &str, prefix: &str) -> Result<Entries, Fault> {
    if !CHECKPOINTS.inspect(session).await? {
        return Ok(Entries::new());
    }
    let sql = format!(
        "SELECT key, CASE WHEN sum(octet_length(key) + octet_length(value)) OVER () <= {MAX_STORED_BYTES} THEN value END \
         FROM outfall.checkpoints WHERE slot = {} AND starts_with(key, {})",
        literal(slot),
        literal(prefix)
    );
    let mut entries = Entries::new();
    for row in &session.query("read the checkpoint", &sql).await? {
        let value = row.optional::<String>(1)?.ok_or_else(too_large)?;
        entries.insert(row.get(0)?, value.into_bytes());
    }
    Ok(entries)
}

fn too_large() -> Fault {
    let cause = format!(
        "the connector's rows in outfall.checkpoints hold more than {} MiB, so something else writes to them",
        MAX_STORED_BYTES >> 20
    );
    Fault::new(Code::UnreadableCheckpoint, cause, "Delete the rows that Outfall did not write.")
}

/// Writes all of `entries` in one transaction. `None` deletes a key.
pub async fn save(session: &Session, slot: &str, entries: &[(String, Option<Vec<u8>>)]) -> Result<(), Fault> {
    let slot = literal(slot);
    let statement = |(key, value): &(String, Option<Vec<u8>>)| match value {
        None => format!("DELETE FROM outfall.checkpoints WHERE slot = {slot} AND key = {};", literal(key)),
        Some(value) => format!(
            "INSERT INTO outfall.checkpoints VALUES ({slot}, {}, {}) ON CONFLICT (slot, key) DO UPDATE SET value = excluded.value;",
            literal(key),
            literal(&String::from_utf8_lossy(value))
        ),
    };
    let sql: String = entries.iter().map(statement).collect();
    session.query("save the checkpoint", &sql).await?;
    Ok(())
}
