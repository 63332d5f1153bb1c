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
pub use session::{Dialer, LazySession, Session};
pub use settings::Settings;
pub use wire::conninfo::Conninfo;
pub use wire::replication::{Identity, Replication, Snapshot};
pub use wire::reporter::Reporter;
pub use wire::stream::{Message, Stream};
