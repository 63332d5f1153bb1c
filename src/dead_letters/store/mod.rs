//! The SQL for the tables of dead letters and replays, which `sql/005_dead_letters.sql` defines.
//!
//! A run writes to these tables before it commits to Kafka. So the tables can be ahead of the checkpoint, but never
//! behind it.
//!
//! A *refusal* is a row of `outfall.refusals`. It tells the next run to keep the event at one position as a dead
//! letter, because Kafka rejected that event or an operator set it aside.
//!
//! - `writer` has a run's writes, and the fence that keeps earlier runs from writing.
//! - `waiting` reads the waiting rows for a run, a page at a time.
//! - `reconcile` brings the tables in line with a checkpoint. It decides what happens to the rows that are ahead.
//! - `queries` answers small questions about the tables, for starts, repairs and clean-up.
//! - `admin` has an operator's reads and changes.
//! - `replays` reports how far each replay has come.
//! - `cast` has Postgres check a corrected value against its column's type.
//! - `tables` has the names, SQL fragments and row parsing that these files share.

pub mod admin;
pub mod cast;
mod queries;
mod reconcile;
pub mod replays;
mod tables;
mod waiting;
mod writer;

pub use queries::{
    has_dead_letter_sql, has_requests, held_record_keys, newest_generation, positions_beyond, write_count,
};
pub use reconcile::{clean_up_published, close_generation, hand_back_to_backfill};
pub use tables::RowTable;
pub use waiting::{WaitingRow, waiting_page};
pub use writer::{DeadLetterWriter, KafkaRejection, PublishOutcome};
