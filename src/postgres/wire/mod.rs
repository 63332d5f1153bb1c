//! The connections to Postgres, from the connection string to the replication stream.
//!
//! Opening a connection:
//!
//! - `conninfo/` parses the connection string, and `passfile` reads `.pgpass`.
//! - `socket` opens the socket, `tls/` encrypts it, and `login` answers the server's authentication requests.
//! - `connection` does those steps in order. `frames` splits the server's bytes into messages.
//! - `logged_in_socket` hands the result to tokio-postgres, for an SQL session.
//! - `cancel` cancels an abandoned command on the server.
//!
//! Replication:
//!
//! - `replication` runs the commands that come before streaming, such as creating a slot.
//! - `stream` reads the stream, at the pace that `read_pacing` sets.
//! - `large_row` leaves the largest values out of a change that is too large to keep.
//! - `reporter` tells Postgres which position has been published.

pub(super) mod cancel;
pub(super) mod connection;
pub mod conninfo;
mod frames;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod large_row;
pub(super) mod logged_in_socket;
pub(super) mod login;
mod passfile;
mod read_pacing;
pub mod replication;
pub mod reporter;
pub(super) mod socket;
pub mod stream;
mod tls;
