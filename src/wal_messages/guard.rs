//! Decides which WAL messages were written by a role that may write events.

use std::time::{Duration, Instant};

use outfall_core::checkpoint::{Signing, Transaction};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};

use super::signature::Keys;
use crate::pipeline::SharedStatus;

/// Anybody can write such messages, so they must not fill the log.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct MessageGuard {
    pub keys: Option<Keys>,
    /// Those that are not reported yet: how many, and the prefix and the transaction of the last.
    unsigned: Option<(u64, String, u32)>,
    logged_at: Option<Instant>,
    /// The keys are known to be right for the commits below this.
    pub checked_below: Lsn,
}

impl MessageGuard {
    pub fn new(keys: Option<Keys>) -> MessageGuard {
        MessageGuard { keys, unsigned: None, logged_at: None, checked_below: Lsn::ZERO }
    }

    pub fn is_genuine(
        &self,
        signing: Option<&Signing>,
        transaction: &Transaction,
        prefix: &[u8],
        content: &[u8],
        is_cut: bool,
    ) -> bool {
        let is_checked = signing.is_some_and(|signing| transaction.commit_lsn >= signing.from);
        let keys = self.keys.as_ref().filter(|_| is_checked);
        keys.is_none_or(|keys| {
            keys.valid_at(transaction.commit_lsn)
                .any(|key| key.has_signed(transaction.xid, prefix, content, is_cut))
        })
    }

    pub fn count_unsigned(&mut self, prefix: &[u8], xid: u32) {
        let earlier = self.unsigned.take().map_or(0, |(count, ..)| count);
        self.unsigned = Some((earlier + 1, quoted(prefix), xid));
    }

    /// Checks that the database still signs with the keys that this run started with. Only then is a message
    /// with a wrong signature known to be forged. `current` must have been read after `wal_end`.
    pub fn confirm_keys(&mut self, current: Keys, wal_end: Lsn) -> Result<(), Fault> {
        self.checked_below = wal_end;
        if self.keys == Some(current) {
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
