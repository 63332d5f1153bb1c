//! The words that every other module shares. Nothing here does I/O or imports another module.

mod batch;
mod dead_letter;
mod lineage;
mod lsn;
mod position;
mod row;

pub use batch::{BackfillProgress, Batch, BatchEntry, Event, EventWriter, Mark};
pub use dead_letter::{DeadLetter, Entity, Replay, TableShape};
pub use lineage::{ColumnHistory, EarlierColumn};
pub use lsn::Lsn;
pub use position::Position;
pub use row::{Column, ColumnKind, ColumnType, Identifier, OldRow, Operation, RowChange, TableName, Value};
