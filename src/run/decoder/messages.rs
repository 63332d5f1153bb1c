//! Decides which WAL messages were written by a role that may write events.

use std::time::{Duration, Instant};

use crate::capture::signature::{Key, Verdict};
use crate::event::text::{counted, quoted};
use crate::event::{Code, Fault, Signing, Transaction};
use crate::postgres::{Session, message_key};
use crate::run::SharedStatus;

/// Anybody can write such messages, so they must not fill the log.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct MessageGuard {
    key: Option<Key>,
    /// Those that are not reported yet: how many, and the prefix and the transaction of the last.
    unsigned: Option<(u64, String, u32)>,
    logged_at: Option<Instant>,
}

impl MessageGuard {
    pub fn new(key: Option<Key>) -> MessageGuard {
        MessageGuard { key, unsigned: None, logged_at: None }
    }

    pub fn judge(
        &self,
        signing: Option<&Signing>,
        transaction: &Transaction,
        prefix: &[u8],
        content: &[u8],
        is_cut: bool,
    ) -> Verdict {
        let is_checked = signing.is_some_and(|signing| transaction.commit_lsn >= signing.from);
        let Some(key) = self.key.as_ref().filter(|_| is_checked) else { return Verdict::Genuine };
        key.verify(transaction.xid, prefix, content, is_cut)
    }

    pub fn count_unsigned(&mut self, prefix: &[u8], xid: u32) {
        let earlier = self.unsigned.take().map_or(0, |(count, ..)| count);
        self.unsigned = Some((earlier + 1, quoted(prefix), xid));
    }

    /// A signature that does not match is a forgery only if the database still has the same key.
    pub async fn check_key(&self, session: &Session) -> Result<(), Fault> {
        if self.key == Some(message_key::read(session).await?) {
            return Ok(());
        }
        Err(Fault::new(
            Code::Fenced,
            "outfall.message_key has a new key",
            "The connector starts again with it.",
        ))
    }

    pub fn report_unsigned(&mut self, status: &SharedStatus) {
        let Some((count, prefix, xid)) = self.unsigned.take() else { return };
        let total = status.with(|status| {
            status.unsigned_messages += count;
            status.unsigned_messages
        });
        if self.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            self.logged_at = Some(Instant::now());
            tracing::warn!(
                "passed over {} so far that outfall.emit_message had not signed. The last has the prefix {prefix}, and is of transaction {xid}. \
                 To publish such messages, set `trust = \"every-role\"` under [[messages]].",
                counted(total, "WAL message")
            );
        }
    }
}
