//! Everything that talks to Postgres. Nothing here has heard of Kafka.

pub mod catalog;
pub mod error;
pub mod row;
pub mod schema;
pub mod session;
mod settings;
pub mod wire;

pub use catalog::server::Server;
pub use row::literal;
pub use session::{LazySession, Session, SessionFactory};
pub use settings::Settings;
pub use wire::conninfo::Conninfo;
pub use wire::replication::{Replication, ServerIdentity, Snapshot};
pub use wire::reporter::Reporter;
pub use wire::stream::{Message, Stream};
