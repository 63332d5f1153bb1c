//! Moves a slot between Debezium and Outfall at the exact event.
//!
//! - `settle`: finds the last event that the slot's previous user (Debezium or Outfall) published, and publishes any
//!   earlier ones that it left out.
//! - `search`: looks for events at the ends of their topics.
//! - `stored_offset`: reads and sets a checkpoint as a Debezium offset.

mod search;
mod settle;
pub(super) mod stored_offset;

pub use settle::Reach;
