//! The `[postgres]` section of a connector file.

use super::wire::conninfo::Conninfo;

#[derive(Clone, Debug)]
pub struct Settings {
    pub conninfo: Conninfo,
    pub slot: String,
    pub publication: String,
    /// That of the ordinary tables, which may be the same one.
    pub table_publication: String,
    /// `None`: wherever the server has failover slots.
    pub failover_slot: Option<bool>,
    /// A slot that has no checkpoint is taken over from where it stands.
    pub adopts_slot: bool,
    /// `None`: Outfall makes one that is absent, and changes only its own.
    pub manages_publication: Option<bool>,
    pub wants_updates: bool,
}

impl Settings {
    /// Leaves room for the suffix of [`Settings::temporary_slot`] in Postgres's 63 bytes.
    pub const MAX_SLOT_BYTES: usize = 59;

    /// A new slot is made under this name, which is the lock between two that would make it.
    pub fn temporary_slot(&self) -> String {
        format!("{}_new", self.slot)
    }
}
