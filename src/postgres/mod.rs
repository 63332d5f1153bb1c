//! Connections to Postgres, and what Outfall reads from its catalog. This module does not know about Kafka.
//!
//! - `wire/` opens sockets, negotiates TLS, logs in, and speaks the replication protocol.
//! - `session` runs SQL. Features use it to run their own statements.
//! - `row` reads the results of queries.
//! - `catalog/` describes the server, its tables, publications and slots.
//! - `schema` embeds the files of `sql/`, and creates Outfall's working tables when they are first needed.
//! - `settings` is the `[postgres]` section of a connector file.
//! - `error` turns failures into faults. It tells them apart by the codes in `sqlstate`, and by `server_text`
//!   in the few cases that have no code.

pub mod blockers;
pub mod catalog;
pub mod error;
pub mod row;
pub mod schema;
mod server_text;
pub mod session;
mod settings;
pub mod sqlstate;
mod visibility;
pub mod wire;

pub use catalog::server::Server;
pub use row::literal;
pub use session::{LazySession, Session, SessionFactory};
pub use settings::Settings;
pub use visibility::Visibility;
pub use wire::cancel::wait_for_cancel_requests;
pub use wire::conninfo::Conninfo;
pub use wire::replication::{Replication, ServerIdentity, Snapshot};
pub use wire::reporter::Reporter;
pub use wire::stream::{Message, Stream};
