//! Sandboxes: test versions of a consumer that share a Kafka cluster with the version that normally runs.
//!
//! A *service* is a consumer application. Its *baseline* is the version that normally runs, and a *sandbox* is a
//! test version with its own consumer group. A test request carries a *routing key*, such as `k7`, into the
//! headers of its records. A sandbox *claims* routing keys, and the baseline owns all the other records.
//!
//! Every version reads every record. The *gate*, a filter in the consumer kits (`clients/`), lets through only the
//! records that its version owns. Gates learn the claims from the *route map*, the server that this folder implements
//! together with its commands. `docs/sandboxes.md` is the manual.
//!
//! # Why each record has exactly one owner
//!
//! A list of the current claims would not be enough. A lagging baseline and a sandbox look at the same record at
//! different times. If a claim starts or ends in between, both handle the record, or neither does. So a claim is
//! a range of offsets:
//!
//! 1. For each partition, the route map stores the highest end offset that it has seen. This is the *seal*.
//! 2. A claim starts and ends only at the current seal, and a key has at most one open claim. The owner of a record
//!    below the seal can therefore never change.
//! 3. A gate decides on a record with a routing key only from a *snapshot* of the seals and claims whose seal is
//!    above the record's offset. The route map commits a seal to Postgres before any gate sees it.
//! 4. A sandbox's group gets its offsets before its claims start, so it reads every record that it owns.
//!
//! For example, `pr-12` claims `k7` when a partition's seal is 100, and is released when the seal is 150. The
//! records with `k7` at offsets 100 to 149 belong to `pr-12`, whenever a consumer reads them.
//!
//! # The end of a sandbox
//!
//! A release, or an expiry, ends the claims. The sandbox then *drains*: it gets some time to commit the records
//! that it still owns. Those that it does not commit are *abandoned*. They are reported, and never go back to the
//! baseline, which may already be past them. Finally, the route map deletes the sandbox's group.
//!
//! # Files
//!
//! | File | Job |
//! |---|---|
//! | `ledger/` | One service's seals, sandboxes and claims, and the rules above. No I/O. Read this first |
//! | `route_map` | Reads end offsets from Kafka, and commits changes of a ledger |
//! | `store` | The route map's tables in Postgres |
//! | `lifecycle` | Creates, renews and releases a sandbox on request |
//! | `members` | Checks that the baseline's consumers have gates, and that a sandbox's consumers are reading |
//! | `reaper` | Background tasks: expiry, the drain, and deleting groups and old claims |
//! | `abandoned` | Finds the records that a sandbox owns and has not committed |
//! | `explain` | Says who owns one record, and why |
//! | `signadot` | Mirrors Signadot's routing rules as sandboxes |
//! | `api`, `request` | The HTTP API, and the validation of its requests |
//! | `metrics`, `fault_log` | The counters, and the log of background faults |
//! | `remote` | The HTTP client for a route map or for Signadot |
//! | `command/` | `outfall routes serve` and `outfall sandbox` |

mod abandoned;
mod api;
pub mod command;
pub mod explain;
mod fault_log;
pub mod ledger;
mod lifecycle;
mod members;
mod metrics;
mod reaper;
pub mod remote;
mod request;
mod route_map;
mod signadot;
mod store;
