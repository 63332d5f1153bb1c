//! Publishes old rows: the rows that a table already has when it is added to a connector.
//!
//! The stream does not carry these rows, so they must be read from the table. There are two ways to do that.
//!
//! # The copy into the work table
//!
//! An outbox's old events must be published in order, and before any new event. When Postgres creates a slot, it
//! exports a snapshot that sees exactly the commits that the slot will not deliver. In that snapshot, the rows are
//! sorted, numbered and copied to the work table `outfall.backfill`. A run publishes the copies before it reads the
//! stream. The checkpoint records the last number that was published, so a crash neither loses nor repeats a row.
//!
//! A repair uses the work table too, to publish the rows of a gap. At a first start under at-least-once delivery, a
//! role that may not use the work table publishes the rows straight from the snapshot, and starts over after a crash.
//!
//! # The chunked snapshot
//!
//! For an ordinary table, only the latest version of each row matters, so nothing needs to be copied. A run reads the
//! table in key order, a chunk at a time, and publishes the chunks between the live changes. The checkpoint records the
//! last key that was published. A table that cannot be read by its key is copied like an outbox.
//!
//! # Files
//!
//! - `copy` decides whether a table's old rows are published, and starts the copy or the snapshot.
//! - `conditions` checks the SQL conditions that choose rows, and `select_statement` finds one in a query.
//! - `work_table` has the SQL that fills, reads and empties the work table.
//! - `table_copy` copies an ordinary table's rows, with its masks and its row filter applied.
//! - `batches` chooses the order of an outbox's rows, and turns numbered rows into batches of events.
//! - `snapshot` is the chunked snapshot. A resync is one too.

pub mod batches;
pub mod conditions;
pub mod copy;
pub mod select_statement;
pub mod snapshot;
mod table_copy;
pub mod work_table;
