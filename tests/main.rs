//! Tests of the real binary on real servers. `scripts/test` fetches the servers and runs these.

mod backfill;
mod bad_events;
mod changes;
mod churn;
mod cleanup;
mod commands;
mod consumers;
mod contracts;
mod dead_letters;
mod debezium;
mod delivery;
mod failover;
mod gaps;
mod iam;
mod inbox;
mod kafka_logins;
mod kits;
mod listener;
mod network;
mod partitions;
mod policies;
mod postgres_logins;
mod records;
mod repeats;
#[allow(dead_code, unused_imports, reason = "the benchmarks use the rest")]
mod rig;
mod rights;
mod sandboxes;
mod setup;
mod soak;
mod sql;
mod standbys;
mod tables;
mod verify;
mod watching;
