//! The chunked snapshot, which publishes the old rows of ordinary tables while the stream keeps flowing.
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
//! the next run resumes exactly there.
//!
//! - `chunk` reads the chunks from Postgres.
//! - `window` reconciles a chunk with the stream, and explains why the result is correct.
//! - `publish` drives the steps above for the reader task.

pub mod chunk;
mod publish;
pub mod window;

pub use publish::Snapshots;
