//! Encodes the rows of an outbox table as records.

pub mod config;
pub mod contract;
pub mod encoder;
pub mod expand;
mod payload;
