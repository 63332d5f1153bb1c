//! The `[postgres]` section of a connector file.

use super::wire::conninfo::Conninfo;

#[derive(Clone, Debug)]
pub struct Settings {
    pub conninfo: Conninfo,
    pub slot: String,
    /// The publication of the outboxes.
    pub publication: String,
    /// The publication of the ordinary tables. It may be the same as `publication`.
    pub table_publication: String,
    /// Whether the slot is a failover slot. With `None`, it is one if the server supports that.
    pub failover_slot: Option<bool>,
    /// Whether to take over an existing slot that has no checkpoint, and stream from its current position.
    pub adopts_slot: bool,
    /// Whether Outfall may create and alter the publication. With `None`, Outfall creates a missing
    /// publication, and alters only one that it created.
    pub manages_publication: Option<bool>,
    /// Whether a new publication should also send updates, because an outbox is set to stop at one.
    pub wants_updates: bool,
}

impl Settings {
    /// Postgres allows 63 bytes. This leaves room for the suffix of [`Settings::temporary_slot`].
    pub const MAX_SLOT_BYTES: usize = 59;

    /// The name under which a new slot is first created. Slot names are unique, so this name is also the lock
    /// between workers that try to create the slot at the same time.
    pub fn temporary_slot(&self) -> String {
        format!("{}_new", self.slot)
    }
}
