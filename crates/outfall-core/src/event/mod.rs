//! The words that every other module shares. Nothing here does I/O or imports another module.

mod batch;
mod dead_letter;
mod lineage;
mod lsn;
mod position;
mod row;

pub use batch::{Batch, Entry, Event, EventWriter, Mark, Progress};
pub use dead_letter::{Entity, Letter, Replay, Shape};
pub use lineage::{Lineage, Past};
pub use lsn::Lsn;
pub use position::Position;
pub use row::{Column, ColumnKind, ColumnType, Identifier, OldRow, Operation, RowChange, TableName, Value};
