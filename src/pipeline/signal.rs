//! Signals: requests to a connector's run, sent as WAL messages.
//!
//! A signal has a fixed place in the stream. So whatever the run does for it is ordered with every event, and a run
//! that crashes receives the signal again.
//!
//! Any role can write a WAL message, so a signal carries no data that must be trusted. It only tells the run to
//! look at something, such as the dead-letter tables.

use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use crate::postgres::{Session, literal};

/// The prefix of the WAL messages that are signals.
pub const PREFIX: &str = "outfall.signal";
/// The prefix of the WAL messages that `outfall.set_baggage` writes.
pub const CONTEXT_PREFIX: &str = "outfall.context";
const VISIBLE_TIMEOUT: Duration = Duration::from_secs(10);
const VISIBLE_POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Publish the dead letters and replays that are due.
    Sweep,
    /// Save and confirm the position now.
    Ping,
    /// Publish the snapshot's chunk that has this token, at this place in the stream.
    Chunk(u64),
    /// Take the request for a resync that this signal's transaction has stored.
    Resync,
}

impl Signal {
    fn content(self, slot: &str) -> String {
        match self {
            Signal::Sweep => format!("sweep {slot}"),
            Signal::Ping => format!("ping {slot}"),
            Signal::Resync => format!("resync {slot}"),
            Signal::Chunk(token) => format!("{token} {slot}"),
        }
    }

    /// A statement that sends this signal. It returns an LSN that lies after every earlier commit, and before the
    /// commit of its own transaction.
    pub fn sql(self, slot: &str) -> String {
        format!("SELECT pg_logical_emit_message(true, '{PREFIX}', {}::text)", literal(&self.content(slot)))
    }

    /// Sends this signal to the connector with this slot. See [`Signal::sql`] for the result.
    pub async fn send(self, session: &Session, slot: &str) -> Result<Lsn, Fault> {
        session.query_one("signal the connector", &self.sql(slot)).await?.get(0)
    }

    /// Parses a WAL message. Returns `None` unless it is a signal for this slot.
    pub fn read(prefix: &[u8], content: &[u8], slot: &str) -> Option<Signal> {
        if prefix != PREFIX.as_bytes() {
            return None;
        }
        match str::from_utf8(content).ok()?.strip_suffix(slot)?.strip_suffix(' ')? {
            "sweep" => Some(Signal::Sweep),
            "ping" => Some(Signal::Ping),
            "resync" => Some(Signal::Resync),
            token => token.parse().ok().map(Signal::Chunk),
        }
    }
}

/// Waits until queries can see the transaction `xid`. Returns `false` if that takes too long.
///
/// The stream delivers a commit as soon as it is in the WAL. Queries see it a moment later, or only once a
/// synchronous Postgres replica has it. The transaction releases the lock on its own id after that.
pub async fn wait_until_visible(session: &Session, xid: u32) -> Result<bool, Fault> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM pg_locks WHERE transactionid = '{xid}' AND mode = 'ExclusiveLock' AND granted)"
    );
    let began = Instant::now();
    while session.query_one("wait for a commit to show", &sql).await?.flag(0) {
        if began.elapsed() >= VISIBLE_TIMEOUT {
            return Ok(false);
        }
        tokio::time::sleep(VISIBLE_POLL.max(began.elapsed() / 4)).await;
    }
    Ok(true)
}
