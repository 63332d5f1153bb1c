//! Words to a connector's run, sent through the WAL. The run meets each at one place in its stream,
//! so what it does then is ordered with every event, and is done again if it crashes.
//!
//! Any role can write such a message, so one carries no data. It only says "look".

use std::time::{Duration, Instant};

use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use crate::postgres::{Session, literal};

pub const PREFIX: &str = "outfall.signal";
/// Of the messages in which `outfall.set_baggage` gives a transaction's context.
pub const CONTEXT_PREFIX: &str = "outfall.context";
const VISIBLE_TIMEOUT: Duration = Duration::from_secs(10);
const VISIBLE_POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Publish what is due among the dead letters and replays.
    Sweep,
    /// Save and confirm the position now.
    Ping,
    /// The chunk of a snapshot that was read under this token goes here.
    Chunk(u64),
}

impl Signal {
    fn content(self, slot: &str) -> String {
        match self {
            Signal::Sweep => format!("sweep {slot}"),
            Signal::Ping => format!("ping {slot}"),
            Signal::Chunk(token) => format!("{token} {slot}"),
        }
    }

    /// A statement that returns a position between all earlier commits and its own.
    pub fn sql(self, slot: &str) -> String {
        format!("SELECT pg_logical_emit_message(true, '{PREFIX}', {}::text)", literal(&self.content(slot)))
    }

    pub async fn send(self, session: &Session, slot: &str) -> Result<Lsn, Fault> {
        session.query_one("signal the connector", &self.sql(slot)).await?.get(0)
    }

    /// The signal that a WAL message holds for this slot, if any.
    pub fn read(prefix: &[u8], content: &[u8], slot: &str) -> Option<Signal> {
        if prefix != PREFIX.as_bytes() {
            return None;
        }
        match str::from_utf8(content).ok()?.strip_suffix(slot)?.strip_suffix(' ')? {
            "sweep" => Some(Signal::Sweep),
            "ping" => Some(Signal::Ping),
            token => token.parse().ok().map(Signal::Chunk),
        }
    }
}

/// The stream brings a commit once it is in the WAL, and queries see it a moment later, or once a
/// synchronous standby has it. Its lock on its own id goes after that. False: the wait was given up.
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
