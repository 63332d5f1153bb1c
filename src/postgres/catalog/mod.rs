//! What Postgres's catalog says about the server, its tables, publications and slots, and the statements that
//! change the last two.
//!
//! - `server` checks the server's settings and the role's attributes. `synchronous` checks `synchronous_standby_names`.
//! - `table_lookup` finds tables, and `table` describes them. `definitions` reads their columns and keys, and
//!   `replica_identity` has the rules for their replica identities.
//! - `table_history` finds out what happened to a table before it was published, and `open_transactions` who is
//!   writing to it.
//! - `publication/` reads and creates publications. `published_operations` widens the outboxes' publication.
//! - `slot` reads, advances and drops the replication slot, and has the lock for repairs.

pub mod definitions;
pub mod holder_lock;
pub mod open_transactions;
pub mod publication;
pub mod published_operations;
pub mod replica_identity;
pub mod server;
pub mod slot;
pub mod synchronous;
pub mod table;
pub mod table_history;
pub mod table_lookup;
