//! Schema contracts: their settings, their files and `outfall contracts`.

pub mod arguments;
pub mod command;
pub mod config;
pub mod operations;
pub mod schema_files;
