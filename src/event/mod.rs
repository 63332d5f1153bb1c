//! The words that every other module shares. Nothing here does I/O or imports another module.

mod batch;
mod checkpoint;
pub mod decimal;
mod fault;
mod letter;
mod lineage;
mod lsn;
mod position;
mod row;
mod secret;
pub mod text;

pub use batch::{Batch, Entry, Event, EventWriter, Mark, Progress};
pub use checkpoint::{
    Backfill, BackfillPart, Checkpoint, Cursor, Note, Opening, PassedOver, Publication, Signing, Source,
    Stage, TableSnapshot, TopicPin, TrackedTable, Transaction,
};
pub use fault::{Class, Code, Fault};
pub use letter::{Entity, Letter, Replay, Shape};
pub use lineage::{Lineage, Past};
pub use lsn::Lsn;
pub use position::Position;
pub use row::{Column, ColumnKind, ColumnType, Identifier, OldRow, Operation, RowChange, TableName, Value};
pub use secret::Secret;
