//! The basic types that the rest of Outfall shares.
//!
//! - `lsn` and `position` say where something is in the WAL and in a connector's stream.
//! - `names` has the names of tables and columns, with SQL's quoting rules.
//! - `row` has columns, values and row changes, as Postgres delivers them.
//! - `column_history` finds a column in rows that were written before the table was altered.
//! - `batch` holds encoded events on their way to Kafka, and `header` a header that is not in one yet.
//! - `record_kind` says what a record stands for, such as an insert.
//! - `dead_letter` has the rows that are stored in Postgres to be published later.

mod batch;
mod column_history;
mod dead_letter;
mod header;
mod lsn;
mod names;
mod position;
mod record_kind;
mod row;

pub use batch::{Batch, BatchEntry, Event, EventWriter, Mark, RowLabel, SnapshotProgress};
pub use column_history::{ColumnHistory, EarlierColumn};
pub use dead_letter::{DeadLetter, Entity, LetterKind, Replay, TableShape};
pub use header::Header;
pub use lsn::Lsn;
pub use names::{Identifier, TableName};
pub use position::Position;
pub use record_kind::RecordKind;
pub use row::{Column, ColumnKind, ColumnType, OldRow, Operation, RowChange, Value};
