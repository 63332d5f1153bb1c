//! The test rig: real servers on loopback, the real `outfall` binary, and a checker of what it publishes.
//!
//! # Writing a test
//!
//! ```ignore
//! use crate::rig::*;
//!
//! #[test]
//! fn rows_written_while_the_worker_is_down_are_published_once() {
//!     let rig = Rig::new(); // A new Postgres with an outbox, and a connector file for it.
//!     let bridge = rig.start(); // Starts `outfall run`, and waits until it streams.
//!     rig.insert(10);
//!     rig.wait_for_records(10);
//!
//!     drop(bridge); // Dropping a process is `kill -9`.
//!     rig.insert(5);
//!     rig.catch_up(); // Runs `outfall run --until-caught-up`, which must succeed.
//!
//!     rig.assert_exactly_once(); // Compares the topics with the committed rows.
//! }
//! ```
//!
//! Put the test in the file of its feature under `tests/`, and run it with `scripts/test --test servers NAME`.
//! A new file needs a `mod` line in `tests/main.rs`.
//!
//! - **Configure** the connector through `rig.file`, as in `rig.file.kafka = AT_LEAST_ONCE.into()`. The next
//!   command uses the change.
//! - **Check a command** with a chain, as in `rig.command("check", &[]).succeeds().says(&["slot"])`.
//! - **Inject a fault** with [`Rig::crash_at`], [`Rig::proxy_postgres`], [`Rig::proxy_kafka`] or [`Postgres::crash`].
//! - **Wait** with [`wait_for`], and do not sleep. To show that something did not happen, first wait for a later event.
//! - **Keep a process or proxy in a named variable.** `let _bridge = ..` lives to the end of the test, but
//!   `let _ = ..` stops it at once.
//! - **Name topics with [`Rig::topic`].** Each test has its own Postgres, but tests run in parallel on one Kafka
//!   broker. A test that stops or reconfigures a broker must start its own, with [`Kafka::cluster`].
//!
//! A failing test prints the end of Outfall's log and of Postgres's log. `docs/testing.md` lists the environment
//! variables that help with debugging.
//!
//! # Files
//!
//! | File | What it provides |
//! |---|---|
//! | `connector` | [`Rig`]: one connector, with its servers and its file. Start here. |
//! | `bridge` | A running process, and assertions on a finished one. |
//! | `checker` | The comparison of the committed rows with the topics. |
//! | `writers` | Threads that keep writing to the outbox. |
//! | `postgres`, `kafka`, `registry` | The servers, and clients for them. |
//! | `registry_stand_in` | Stands in for Confluent's registry and for Karapace. |
//! | `proxy` | Network faults. |
//! | `secure`, `certificates`, `aws` | A broker with logins and ACLs, TLS certificates, and mocks of AWS. |
//! | `issuer`, `java_stores` | An OAuth issuer for that broker, and stores that `keytool` makes. |
//! | `connect` | Kafka Connect with Debezium, and a client for the Connect API. |
//! | `drivers`, `routes`, `bank` | Consumers that use the kits, the route map, and a consumer's database. |
//! | `browser` | Chromium, for the console. |
//! | `machine` | Folders, ports, child processes and waiting. |

pub mod aws;
mod bank;
mod bridge;
mod browser;
mod certificates;
mod checker;
mod connect;
mod connector;
mod drivers;
mod fleet;
mod issuer;
mod java_stores;
mod kafka;
mod machine;
mod postgres;
mod proxy;
mod registry;
mod registry_stand_in;
mod routes;
mod secure;
mod writers;

pub use bank::{BANK_SCHEMA, Bank};
pub use bridge::{Bridge, Finished, SECRET_MARKER, outfall, outfall_at};
pub use browser::Browser;
pub use certificates::Certificate;
pub use checker::Findings;
pub use connect::{Connect, DeleteOnDrop, JSON_CONVERTER, RestClient, STRING_CONVERTER, is_streaming};
pub use connector::{AT_LEAST_ONCE, CHECKPOINTS_IN_POSTGRES, ConnectorFile, Rig};
pub use drivers::{Driver, Kit, python};
pub use fleet::{Fleet, FleetWorker};
pub use issuer::{Issuer, new_signing_key};
pub use java_stores::StoreType;
pub use kafka::{Kafka, Record, java_partition};
pub use machine::{command, free_port, new_folder, run, servers, wait_for, wait_within};
pub use postgres::{NEWEST_POSTGRES, OLDEST_POSTGRES, Postgres};
pub use proxy::{Api, NetworkCondition, Proxy, Verdict};
pub use registry::{Registry, peer};
pub use registry_stand_in::{Product, RegistryStandIn};
pub use routes::RouteMap;
pub use secure::{Acl, SecureKafka, password_of};
pub use writers::Writers;

/// Chooses the size of a test's input: `quick` in the normal suite, and `full` under `scripts/soak sizes`.
pub fn sized<T>(quick: T, full: T) -> T {
    if std::env::var_os("SOAK_SIZES").is_some() { full } else { quick }
}
