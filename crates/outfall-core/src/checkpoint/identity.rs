//! The values with which a run checks that it reads the same database, publication and WAL as earlier runs.

use serde::{Deserialize, Serialize};

use crate::event::Lsn;

/// The cluster, database and slot that a checkpoint's LSNs refer to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotIdentity {
    pub system_id: String,
    pub timeline: u32,
    pub database_oid: u32,
    /// The database's name. It is used only in messages, because a database can be renamed.
    pub database: String,
    pub slot: String,
}

impl SlotIdentity {
    /// Whether both are the same slot in the same database. The timeline may differ, as it does after a
    /// failover.
    pub fn is_same_database(&self, other: &SlotIdentity) -> bool {
        self.system_id == other.system_id
            && self.database_oid == other.database_oid
            && self.slot == other.slot
    }
}

/// A publication. One that is dropped and created again has the same name, but a different OID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub name: String,
    pub oid: u32,
}

/// A publication that may have been created after the slot.
///
/// Postgres fails if the stream asks for a publication, and a change to be decoded is older than that publication. So
/// the stream asks for this publication only once no older change is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatePublication {
    pub oid: u32,
    /// The LSN from which the stream may ask for the publication.
    pub from: Lsn,
}

/// A committed Postgres transaction, as pgoutput's `Begin` message describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub commit_lsn: Lsn,
    pub xid: u32,
    /// Microseconds since 1970.
    pub commit_time_us: i64,
}
