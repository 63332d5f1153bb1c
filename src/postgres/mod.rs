//! Everything that talks to Postgres. Nothing here has heard of Kafka.

pub mod backfill;
pub mod checkpoints;
pub mod chunk;
pub mod cleanup;
pub mod columns;
mod conninfo;
pub mod digests;
pub mod doubt;
mod error;
mod frames;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
pub mod identity;
pub mod inbox;
pub mod letters;
mod link;
mod login;
pub mod message_key;
mod pace;
mod passfile;
pub mod past;
pub mod pgoutput;
pub mod publication;
mod replication;
mod reporter;
pub mod routes;
mod row;
pub mod schema;
mod server;
mod session;
pub mod signal;
pub mod slot;
mod socket;
mod stream;
mod synchronous;
pub mod table;
mod tls;
pub mod waiting;
pub mod widen;

pub use conninfo::Conninfo;
pub use replication::{Identity, Replication, Snapshot};
pub use reporter::Reporter;
pub use row::literal;
pub use server::Server;
pub use session::{Dialer, LazySession, Session};
pub use stream::{Message, Stream};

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
