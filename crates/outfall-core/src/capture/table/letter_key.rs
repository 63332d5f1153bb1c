//! The key by which a table's dead letter names its row, and the reasons why some tables have no such key.

use std::sync::Arc;

use super::struct_columns::StructColumns;
use super::version::TableVersion;
use crate::event::TableShape;

/// The columns by which a retry finds a row again.
#[derive(Debug)]
pub struct LetterKey {
    /// The indexes of the columns, in ascending order. A renamed column keeps its place.
    pub indexes: Vec<usize>,
    /// The table with only those columns.
    pub shape: Arc<TableShape>,
    /// Why the table's rows cannot become dead letters.
    pub obstacle: Option<&'static str>,
}

impl LetterKey {
    pub fn new(version: &TableVersion, record_key: &StructColumns) -> LetterKey {
        let TableShape { oid, table, columns } = &version.shape;
        let names = if version.row_key.is_empty() { &version.default_key } else { &version.row_key };
        let indexes =
            Vec::from_iter((0..columns.len()).filter(|index| names.contains(&columns[*index].name)));
        let mut record_indexes = Vec::from_iter(record_key.cells().map(|cell| cell.index));
        record_indexes.sort_unstable();
        let obstacle = if indexes.is_empty() {
            Some("it has no key by which a retry could find the row")
        } else if record_indexes != indexes {
            Some(
                "its records have another key than its rows, so a retry could delete the record of another row",
            )
        } else if record_key.iter().any(|column| column.is_protected) {
            Some("its key has an excluded or masked column, which a dead letter must not store")
        } else {
            None
        };
        let columns = indexes.iter().map(|index| columns[*index].clone()).collect();
        LetterKey {
            indexes,
            shape: Arc::new(TableShape { oid: *oid, table: table.clone(), columns }),
            obstacle,
        }
    }
}
