//! Stores checkpoints in the table `outfall.checkpoints`, which holds values under keys as a checkpoint topic does.

use outfall_core::fault::Fault;

use crate::postgres::schema::CHECKPOINTS;
use crate::postgres::{Session, literal};

/// The most entries that one read returns.
const MAX_KEYS: usize = 4096;

/// Returns the connector's entries whose keys start with `prefix`. There are none if the table does not exist.
pub async fn load(session: &Session, slot: &str, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, Fault> {
    if !CHECKPOINTS.inspect(session).await? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT key, value FROM outfall.checkpoints WHERE slot = {} AND starts_with(key, {}) LIMIT {MAX_KEYS}",
        literal(slot),
        literal(prefix)
    );
    let rows = session.query("read the checkpoint", &sql).await?;
    rows.iter().map(|row| Ok((row.get(0)?, row.get::<String>(1)?.into_bytes()))).collect()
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
