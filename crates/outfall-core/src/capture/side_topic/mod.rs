//! Encodes the records that describe no row. Each kind has a topic of its own, and the form that it has in Debezium.
//!
//! - `encoder` has the settings that all kinds share, and passes a record through its transforms.
//! - `heartbeat` shows that the connector is alive.
//! - `transaction` marks where a Postgres transaction begins and ends.
//! - `message` copies a WAL message.

mod encoder;
mod heartbeat;
mod message;
mod transaction;

pub use encoder::{SideTopic, Stamp};
pub use heartbeat::HeartbeatEncoder;
pub(super) use message::VALUE_NAME as MESSAGE_VALUE_NAME;
pub use message::{MessageEncoder, MessageForm};
pub use transaction::{Boundary, EventCounts, TransactionEncoder};
