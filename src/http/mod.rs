//! The HTTP listener. A worker and the route map each serve their own routes through it.
//!
//! - `listener`: binds the address, and puts the guard in front of the routes.
//! - `server`: accepts connections, and limits their number and lifetime.
//! - `tls`: the listener's certificate.
//! - `guard`: decides which requests are allowed.
//! - `peer`: finds the local user who opened a loopback connection.
//! - `api`: the JSON replies and errors that handlers share.
//! - `worker`: a worker's routes.
//! - `resyncs`: a worker's routes for resyncs of tables.
//! - `metrics`: a worker's Prometheus metrics.
//! - `console`: the web console.

pub mod api;
pub mod console;
mod guard;
mod listener;
pub mod metrics;
mod peer;
mod resyncs;
mod server;
mod tls;
pub mod worker;

pub use listener::{serve, serve_with};
