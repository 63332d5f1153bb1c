//! Encodes the inserts, updates and deletes of an ordinary table as records.

pub mod bind;
pub mod config;
pub mod encoder;
pub mod facts;
mod form;
