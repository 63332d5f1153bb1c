//! Words to a connector's run, sent through the WAL. The run meets each at one place in its stream,
//! so what it does then is ordered with every event, and is done again if it crashes.
//!
//! Any role can write such a message, so one carries no data. It only says "look".

use super::Session;
use super::row::literal;
use crate::event::{Fault, Lsn};

const PREFIX: &str = "outfall.signal";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Publish what is due among the dead letters and replays.
    Sweep,
    /// Save and confirm the position now.
    Ping,
}

impl Signal {
    fn content(self, slot: &str) -> String {
        format!("{} {slot}", if self == Signal::Sweep { "sweep" } else { "ping" })
    }

    /// A statement that returns a position between all earlier commits and its own.
    pub(super) fn sql(self, slot: &str) -> String {
        format!("SELECT pg_logical_emit_message(true, '{PREFIX}', {}::text)", literal(&self.content(slot)))
    }

    pub async fn send(self, session: &Session, slot: &str) -> Result<Lsn, Fault> {
        session.query_one("signal the connector", &self.sql(slot)).await?.get(0)
    }

    /// The signal that a WAL message holds for this slot, if any.
    pub fn read(prefix: &[u8], content: &[u8], slot: &str) -> Option<Signal> {
        [Signal::Sweep, Signal::Ping]
            .into_iter()
            .find(|signal| prefix == PREFIX.as_bytes() && content == signal.content(slot).as_bytes())
    }
}
