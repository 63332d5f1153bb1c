//! Kafka Connect's REST API, with the same routes, status codes and JSON, so that tools for Connect work with a
//! worker.
//!
//! - `router`: the table of routes, and the handlers that describe the worker itself.
//! - `connector_view`: a connector in Connect's terms.
//! - `request`: the steps with which several handlers start.
//! - `reads`: the handlers that show connectors.
//! - `changes`: the handlers that create, change, pause, restart and delete connectors.
//! - `offsets`: the handlers that read and change a connector's checkpoint.
//! - `plugins`: the list of options, and the validation of a config.
//! - `loggers`: the log level.

mod changes;
mod connector_view;
mod loggers;
mod offsets;
mod plugins;
mod reads;
mod request;
mod router;

pub use router::routes;
