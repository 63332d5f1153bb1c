//! Reads the key with which `outfall.emit_message` signs WAL messages.

use super::{Session, schema};
use crate::capture::signature::Key;
use crate::event::{Code, Fault};

pub async fn read(session: &Session) -> Result<Key, Fault> {
    let mut key = None;
    if schema::MESSAGES.inspect(session).await? {
        let rows = session
            .bound_query("read the key of WAL messages", "SELECT key FROM outfall.message_key", &[])
            .await?;
        key = rows.first().and_then(|row| row.try_get(0).ok());
    }
    key.map(Key).ok_or_else(|| {
        Fault::new(
            Code::MessageTrust,
            "the database has no key in outfall.message_key, so it does not sign WAL messages",
            "Apply the output of `outfall sql`, and grant EXECUTE on outfall.emit_message to the roles that may write \
             events. Or set `trust = \"every-role\"` under [[messages]], which lets any role of the database write one.",
        )
    })
}
