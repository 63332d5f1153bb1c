//! Publishes the rows that a table held before its connector first started.

pub mod batches;
pub mod copy;
pub mod snapshot;
pub mod work_table;
