//! A worker is one `outfall run` process. It keeps connectors running: those in its own files, and those that
//! were created through the Kafka Connect API. Workers share the latter through a Kafka topic, the *config topic*.
//!
//! Every worker runs every connector that is not paused or stopped. Postgres lets only one of them hold the
//! connector's slot. That worker publishes, and the others wait as standby workers. So there is no leader,
//! and nothing to assign.
//!
//! | File | Job |
//! |---|---|
//! | `members` | The [`Worker`], and its list of connectors |
//! | `run` | Starts a reconciler for each connector, including those that are created later |
//! | `reconciler` | Starts, pauses and restarts one connector to match its shared state |
//! | `supervisor` | Starts a new run of one connector after each fault |
//! | `shared_state` | What workers share about a connector, and its stored format |
//! | `config_topic` | Reads and writes the topic that stores the shared state |
//! | `log` | The process's log |

mod config_topic;
pub mod log;
mod members;
mod reconciler;
mod run;
mod shared_state;
mod supervisor;

pub use config_topic::ConfigTopic;
pub use members::{Member, Worker};
pub use shared_state::{SharedState, TargetState, Update};
