//! What Postgres's catalog says about the server, its tables, publications and slots.

pub mod columns;
pub mod publication;
pub mod published_operations;
pub mod replica_identity;
pub mod server;
pub mod slot;
pub mod synchronous;
pub mod table;
pub mod table_history;
