//! Decides which WAL messages were written by a role that may write events, and reports the others.
//!
//! A signature that does not verify is not yet proof of a forgery, because the key may have been replaced since the
//! run started. So the reader then reads the keys again, and calls [`MessageGuard::confirm_keys`] before it continues.

use std::time::{Duration, Instant};

use outfall_core::checkpoint::{Signing, Transaction};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};

use super::signature::Keys;
use crate::pipeline::SharedStatus;

/// The shortest time between two warnings. Any role can write unsigned messages, so they must not fill the log.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub struct MessageGuard {
    /// The keys that the run started with. `None` if no section needs signatures.
    pub keys: Option<Keys>,
    unsigned: Option<UnsignedMessages>,
    logged_at: Option<Instant>,
    /// `keys` is known to be complete for the commits below this LSN.
    pub checked_below: Lsn,
}

/// The messages that were skipped since the last report.
struct UnsignedMessages {
    count: u64,
    /// Already quoted for the log.
    last_prefix: String,
    last_xid: u32,
}

impl MessageGuard {
    pub fn new(keys: Option<Keys>) -> MessageGuard {
        MessageGuard { keys, unsigned: None, logged_at: None, checked_below: Lsn::ZERO }
    }

    /// Whether the message has a valid signature, or needs none.
    ///
    /// `signing` says from which commit on the prefix needs signatures. `is_cut` means that the message was too
    /// large, and that `content` is only its start.
    pub fn is_genuine(
        &self,
        signing: Option<&Signing>,
        transaction: &Transaction,
        prefix: &[u8],
        content: &[u8],
        is_cut: bool,
    ) -> bool {
        let needs_signature = signing.is_some_and(|signing| transaction.commit_lsn >= signing.from);
        match &self.keys {
            Some(keys) if needs_signature => keys
                .valid_at(transaction.commit_lsn)
                .any(|key| key.has_signed(transaction.xid, prefix, content, is_cut)),
            _ => true,
        }
    }

    /// Records a skipped message for [`MessageGuard::report_unsigned`].
    pub fn count_unsigned(&mut self, prefix: &[u8], xid: u32) {
        let earlier = self.unsigned.as_ref().map_or(0, |unsigned| unsigned.count);
        self.unsigned =
            Some(UnsignedMessages { count: earlier + 1, last_prefix: quoted(prefix), last_xid: xid });
    }

    /// Checks that the database still has the keys that this run started with. If not, the fault ends the run, and
    /// the next run verifies the message with the new keys. `current` must have been read after `wal_end`.
    pub fn confirm_keys(&mut self, current: Keys, wal_end: Lsn) -> Result<(), Fault> {
        self.checked_below = wal_end;
        if self.keys == Some(current) {
            return Ok(());
        }
        Err(new_key_fault())
    }

    /// Adds the skipped messages to the connector's status, and logs a warning at most once in [`LOG_INTERVAL`].
    pub fn report_unsigned(&mut self, status: &SharedStatus) {
        let Some(UnsignedMessages { count, last_prefix, last_xid }) = self.unsigned.take() else { return };
        let total = status.with(|status| {
            status.unsigned_messages += count;
            status.unsigned_messages
        });
        if self.logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            self.logged_at = Some(Instant::now());
            tracing::warn!(
                "skipped {} so far that outfall.emit_message had not signed. The last has the prefix {last_prefix}, and is from transaction {last_xid}. \
                 To publish such messages, set `trust = \"every-role\"` under [[messages]].",
                counted(total, "WAL message")
            );
        }
    }
}

/// The fault that ends a run when the database's keys have changed. The next run reads the new keys.
pub fn new_key_fault() -> Fault {
    Fault::new(Code::Fenced, "outfall.message_key has a new key", "The connector starts again with it.")
}
