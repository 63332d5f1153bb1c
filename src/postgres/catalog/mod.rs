//! What Postgres's catalog says about the server, its tables, publications and slots, and the statements that
//! change the last two.
//!
//! - `server` checks the server's settings and the role's attributes. `synchronous` checks `synchronous_standby_names`.
//! - `table` finds a table, `definitions` reads its columns and keys, and `replica_identity` its replica identity.
//! - `table_history` finds out what happened to a table before it was published.
//! - `publication/` reads and creates publications. `published_operations` widens the outboxes' publication.
//! - `slot` reads, advances and drops the replication slot, and has the lock for repairs.

pub mod definitions;
pub mod publication;
pub mod published_operations;
pub mod replica_identity;
pub mod server;
pub mod slot;
pub mod synchronous;
pub mod table;
pub mod table_history;
