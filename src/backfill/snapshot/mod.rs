//! The chunked snapshot, which publishes the present rows of ordinary tables while the stream keeps flowing. A table's
//! first snapshot and a *resync* are both of this kind.
//!
//! Tables are read one at a time, in key order. Each chunk goes through these steps:
//!
//! 1. A background task reads the chunk in one short transaction. That transaction ends by writing a WAL message, the
//!    *signal*.
//! 2. Meanwhile the reader keeps publishing live changes, and records those of this table in a buffer, the *window*.
//! 3. When the reader meets the signal, it publishes the chunk at positions that it derives from the signal's position.
//!    It uses the window to drop or update the rows that have changed since the chunk was read.
//!
//! Each batch carries the last key that it covers. That key goes into the checkpoint in the same Kafka transaction, so
//! the next run resumes exactly there. A protected key is never stored, so such a table starts over in the next run.
//!
//! A resync may read only some rows, and may end with deletes for the keys that the topic has and the table lacks.
//!
//! - `schedule` decides which snapshots are due, and `requests` stores those that an operator has asked for.
//! - `signal_table` reads the requests in Debezium's signal table.
//! - `stale` decides what a stale table needs, and explains it to the operator.
//! - `driver` takes the current snapshot through the steps above, for the reader task.
//! - `table_session` locks a table and sends the signal, and `writers` waits for transactions that write to it.
//! - `chunk` reads the chunks, and `key_order` has the SQL that orders them.
//! - `window` reconciles a chunk with the stream, and explains why the result is correct.
//! - `deletes` finds the keys to delete, and explains why no good row is lost. `touched` is its record of the stream.
//! - `moves` takes keys to their new partitions after a repartition. `strays` is its record of those keys.
//! - `publish` turns chunks and keys into batches.
//! - `rereads` takes single rows through the same steps, beside any snapshot. `reread_read` reads and encodes them.

mod chunk;
mod deletes;
mod driver;
pub mod key_order;
mod moves;
mod publish;
pub mod requests;
mod reread_read;
mod rereads;
mod schedule;
pub mod signal_table;
mod stale;
mod strays;
mod table_session;
mod touched;
pub mod window;
mod writers;

pub use driver::Snapshots;
pub use stale::{StaleTable, source_of};
