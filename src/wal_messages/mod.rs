//! Events without a table, which `outfall.emit_message` writes straight to the WAL.

pub mod content;
pub mod guard;
pub mod keys;
pub mod signature;
