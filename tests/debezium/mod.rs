//! Outfall in Debezium's place, and beside the real one.

mod api;
mod changes;
mod files;
mod migration;
mod records;
