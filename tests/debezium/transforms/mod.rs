//! Kafka Connect's transforms, and the options that add or change records, give the same bytes as in Debezium.
//!
//! - `setup` writes a config from a short description, and `compare` runs both programs with it.
//! - `alone` has a setup for each transform and option, and `random` has seeded chains.

mod alone;
mod compare;
mod random;
mod setup;
