//! The connections to Postgres: connection strings, sockets, TLS, login and the replication protocol.

pub mod connection;
pub mod conninfo;
mod frames;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod login;
mod passfile;
mod read_pacing;
pub mod replication;
pub mod reporter;
pub mod socket;
pub mod stream;
mod tls;
