//! Reads the current and the earlier keys with which `outfall.emit_message` signs WAL messages.

use outfall_core::fault::{Code, Fault};

use super::signature::{Key, Keys};
use crate::postgres::{Session, schema};

const DOING: &str = "read the key of WAL messages";

/// Fails if the database is not set up to sign messages.
pub async fn read(session: &Session) -> Result<Keys, Fault> {
    let mut keys = None;
    if schema::MESSAGES.inspect(session).await? {
        // Applying the `outfall sql` of an older release replaces the function with one that signs nothing, and every
        // message would then be skipped. That version is not SECURITY DEFINER, which is how this query detects it.
        let sql = "SELECT key, replaced_keys, replaced_at::text[] FROM outfall.message_key WHERE NOT EXISTS ( \
                   SELECT FROM pg_proc WHERE pronamespace = 'outfall'::regnamespace AND proname = 'emit_message' AND NOT prosecdef)";
        keys = session.bound_query(DOING, sql, &[]).await?.first().and_then(parse_keys);
    }
    keys.ok_or_else(|| {
        Fault::new(
            Code::MessageTrust,
            "the database does not sign WAL messages: outfall.message_key has no key, or outfall.emit_message is an older one",
            "Apply the output of `outfall sql`, and grant EXECUTE on outfall.emit_message to the roles that may write \
             events. Or set `trust = \"every-role\"` under [[messages]], which lets any role of the database write one. \
             If the connector has run with signatures, run it once with that setting first, or it skips what was written unsigned since.",
        )
    })
}

fn parse_keys(row: &tokio_postgres::Row) -> Option<Keys> {
    let current = Key(row.try_get(0).ok()?);
    let replaced_keys: Vec<Vec<u8>> = row.try_get(1).ok()?;
    let replaced_at: Vec<&str> = row.try_get(2).ok()?;
    let mut replaced = Vec::new();
    for (key, lsn) in replaced_keys.into_iter().zip(replaced_at) {
        replaced.push((Key(key), lsn.parse().ok()?));
    }
    Some(Keys { current, replaced })
}
