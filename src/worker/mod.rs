//! A worker is one `outfall run` process. It keeps connectors running: those in its own files, and those that
//! were created through the Kafka Connect API. Workers share the latter through a Kafka topic, the *config topic*.
//!
//! Postgres lets only one worker hold a connector's slot. That worker publishes, and the others are standby workers. The
//! [`fleet`] decides which workers try to get the slot. Without a fleet, they all do.
//!
//! | File | Job |
//! |---|---|
//! | `members` | The [`Worker`], and its list of connectors |
//! | `run` | Starts a reconciler for each connector, including those that are created later |
//! | `reload` | Follows the connectors' files |
//! | `fleet/` | Spreads the connectors over the workers |
//! | `reports` | Says what a connector is doing, whichever worker runs it |
//! | `reconciler` | Starts, pauses and restarts one connector to match its file, its duty and its shared state |
//! | `supervisor` | Starts a new run of one connector after each fault |
//! | `shared_state` | What workers share about a connector, and its stored format |
//! | `config_topic` | Reads and writes the topic that stores the shared state |
//! | `log` | The process's log |

mod config_topic;
mod fleet;
pub mod log;
mod members;
mod reconciler;
mod reload;
mod reports;
mod run;
mod shared_state;
mod supervisor;

pub use config_topic::ConfigTopic;
pub use members::{Member, Worker};
pub use reload::{Files, Reloader};
pub use shared_state::{SharedState, TargetState, Update};
