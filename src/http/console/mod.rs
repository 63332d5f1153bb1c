//! The web console: a page that is built into the binary, and the JSON routes under `/console/api` that the page
//! calls. Those routes are not a stable interface. The page pauses, resumes and restarts a connector through the
//! Kafka Connect API.
//!
//! - `routes`: the router, and the handlers for connectors, traces, contracts and sandboxes.
//! - `dead_letters`: the handlers that list, retry and discard dead letters.
//! - `tails`: live tails of a connector's topics.
//! - `verifications`: runs `outfall verify`, and keeps its results.
//! - `history`: recent samples for the charts.
//! - `operations`: runs the work for a request that needs Postgres, Kafka or the registry.
//! - `page`: serves the HTML, CSS and JavaScript in `page/`.

mod dead_letters;
mod history;
pub mod operations;
mod page;
mod routes;
mod tails;
mod verifications;

pub use routes::router;
