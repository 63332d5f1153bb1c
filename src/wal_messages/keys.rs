//! Reads the keys with which `outfall.emit_message` signs WAL messages, and has signed them.

use outfall_core::fault::{Code, Fault};

use super::signature::{Key, Keys};
use crate::postgres::{Session, schema};

const DOING: &str = "read the key of WAL messages";

pub async fn read(session: &Session) -> Result<Keys, Fault> {
    let mut keys = None;
    if schema::MESSAGES.inspect(session).await? {
        // An older copy of `outfall sql` replaces the function with one that runs as its caller, and signs nothing.
        let sql = "SELECT key, replaced_keys, replaced_at::text[] FROM outfall.message_key WHERE NOT EXISTS ( \
                   SELECT FROM pg_proc WHERE pronamespace = 'outfall'::regnamespace AND proname = 'emit_message' AND NOT prosecdef)";
        keys = session.bound_query(DOING, sql, &[]).await?.first().and_then(keys_of);
    }
    keys.ok_or_else(|| {
        Fault::new(
            Code::MessageTrust,
            "the database does not sign WAL messages: outfall.message_key has no key, or outfall.emit_message is an older one",
            "Apply the output of `outfall sql`, and grant EXECUTE on outfall.emit_message to the roles that may write \
             events. Or set `trust = \"every-role\"` under [[messages]], which lets any role of the database write one. \
             If the connector has run with signatures, run it once with that setting first, or it passes over what was written unsigned since.",
        )
    })
}

fn keys_of(row: &tokio_postgres::Row) -> Option<Keys> {
    let (keys, positions): (Vec<Vec<u8>>, Vec<&str>) = (row.try_get(1).ok()?, row.try_get(2).ok()?);
    let replaced = keys.into_iter().zip(positions).map(|(key, until)| Some((Key(key), until.parse().ok()?)));
    Some(Keys { current: Key(row.try_get(0).ok()?), replaced: replaced.collect::<Option<_>>()? })
}
