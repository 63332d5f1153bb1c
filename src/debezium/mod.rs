//! Everything that lets Outfall stand in for Debezium.

pub mod config;
pub mod connect_api;
mod handover;
pub mod migrate;
mod offsets;
