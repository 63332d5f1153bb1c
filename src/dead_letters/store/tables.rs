//! The names, SQL fragments and row parsing that the files of the store share.

use std::sync::Arc;

use outfall_core::event::{DeadLetter, Entity, Identifier, LetterKind, TableShape};
use outfall_core::fault::Fault;
use tokio_postgres::Row;

use crate::backfill::work_table;
use crate::postgres::catalog::table::Table;
use crate::postgres::error::Error;

/// The action that a fault names when a read of these tables fails.
pub const READING: &str = "read the dead letters";
/// The maximum number of rows in a page that is read, and in one insert of dead letters.
pub const PAGE_ROWS: usize = 500;
/// An SQL condition for a row that has been neither published nor discarded.
pub const WAITING: &str = "published_as IS NULL AND discarded_at IS NULL";
/// How `source` starts in the dead letter of an ordinary table. The text is a stored format.
const ROW_SOURCE_START: &str = r#"{"kind":"row","#;

/// Returns an SQL condition for the dead letter of an ordinary table.
pub fn is_row_sql() -> String {
    format!("starts_with(source, '{ROW_SOURCE_START}')")
}

/// One of the two tables whose rows a sweep publishes. `outfall.replays` has every column of `outfall.dead_letters`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowTable {
    DeadLetters,
    Replays,
}

impl RowTable {
    pub(super) fn name(self) -> &'static str {
        match self {
            RowTable::DeadLetters => "outfall.dead_letters",
            RowTable::Replays => "outfall.replays",
        }
    }
}

/// Parses a row that starts with the columns `position, source, id, topic, key, cells, timestamp_ms, cause`.
/// Returns `None` if the row is malformed.
pub fn parse_dead_letter(row: &Row) -> Option<DeadLetter> {
    let source: &str = row.try_get(1).ok()?;
    Some(DeadLetter {
        kind: if source.starts_with(ROW_SOURCE_START) { LetterKind::Row } else { LetterKind::Event },
        position: row.try_get(0).ok()?,
        shape: Arc::new(serde_json::from_str(source).ok()?),
        id: row.try_get(2).ok()?,
        entity: Entity { topic: row.try_get(3).ok()?, key: row.try_get(4).ok()? },
        cells: row.try_get::<_, Option<_>>(5).ok()?.unwrap_or_default(),
        timestamp_ms: row.try_get(6).ok()?,
        cause: row.try_get(7).ok()?,
    })
}

pub fn malformed_row() -> Fault {
    Error::Protocol("a dead letter that Outfall did not write").fault(READING)
}

/// Returns the value of the `source` column.
pub fn source_json(letter: &DeadLetter) -> String {
    let shape = shape_json(&letter.shape);
    match letter.kind {
        LetterKind::Event => shape,
        LetterKind::Row => shape.replacen('{', ROW_SOURCE_START, 1),
    }
}

/// Returns the value of the `source` column for an event.
pub fn shape_json(shape: &TableShape) -> String {
    serde_json::to_string(shape).expect("a shape has only string keys")
}

/// Returns an SQL expression for the id of an outbox row, in the form in which a dead letter stores it.
pub fn id_bytes_sql(table: &Table, id: &Identifier) -> String {
    let column = table.column(id).map_or(&id.text, |column| &column.name);
    format!("convert_to({}, pg_client_encoding())", work_table::column_text_sql(column))
}

/// Returns the subscript of the id in an SQL array of the table's cells. Subscripts start at 1. If the table has no
/// such column, the result is 0, which selects NULL.
pub fn id_subscript(table: &Table, id: &Identifier) -> usize {
    id.find(table.columns.iter().map(|column| &*column.name)).map_or(0, |index| index + 1)
}
