//! Tests of the real binary against real servers. `scripts/test` fetches the servers and runs these tests.
//!
//! Each module tests one feature. To write a test, start with the example in `rig/mod.rs`.

mod administrators;
mod backfill;
mod bad_events;
mod bank_example;
mod brokers;
mod changes;
mod churn;
mod cleanup;
mod commands;
mod console;
mod consumers;
mod contracts;
mod dead_letters;
mod debezium;
mod delivery;
mod deploys;
mod failover;
mod formats;
mod frameworks;
mod gaps;
mod getting_started;
mod iam;
mod inbox;
mod kafka_logins;
mod kits;
mod layers;
mod listener;
mod messages;
mod migrations;
mod network;
mod packages;
mod partitions;
mod patterns;
mod policies;
mod postgres_logins;
mod records;
mod registries;
mod repairs;
mod repeats;
#[allow(dead_code, unused_imports, reason = "only the benchmarks use some parts of the rig")]
mod rig;
mod rights;
mod rust_kit;
mod sandboxes;
mod setup;
mod slots;
mod soak;
mod sql;
mod standbys;
mod tables;
mod tagged_records;
mod topics;
mod verify;
mod watching;
