//! Deletes published rows from an outbox.

mod migrated_rows;
pub mod sql;
pub mod task;
