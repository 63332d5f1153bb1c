//! Compares a connector file with the database. A start, the watch, `check` and `recover` all use this, so they
//! cannot disagree about what is wrong.
//!
//! - `read`: the [`Catalog`], and how it is read.
//! - `validate_tables`: checks each section's settings against its table.
//! - `resolve`: decides which tables are sources. `patterns` finds those that match, and `exclusions` those that
//!   `except` keeps out.
//! - `publications`: creates and alters the publications that the sources need.
//! - `publication_filters`: checks a user's own publication that sends only a part of a table.
//! - `checkpoints`: builds a first checkpoint from the catalog, and compares a stored one with it.
//! - `start_facts`: gathers what decides how a run starts.

mod checkpoints;
mod exclusions;
pub mod patterns;
mod publication_filters;
mod publications;
mod read;
pub mod resolve;
mod start_facts;
mod validate_filter;
pub mod validate_tables;

pub use read::Catalog;
pub use start_facts::read_topic_ids;
