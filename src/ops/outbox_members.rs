//! Reads members of the JSON in an outbox's rows, with the code that the stream uses.
//!
//! SQL cannot do this. One row whose text is not JSON would fail the whole query, and put that text in the error.

use outfall_core::capture::{ColumnPath, Found};
use outfall_core::event::Value;
use outfall_core::fault::Fault;

use crate::backfill::work_table::{self, Selection};
use crate::config::Connector;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;

/// What one path finds in one row.
pub struct Member<'a> {
    /// The text of the column at which the path starts. It is empty for NULL.
    pub column_text: &'a [u8],
    /// `None` if the member is null, missing or unreadable.
    pub value: Option<Vec<u8>>,
}

/// Calls `each` for every row that meets `condition`, with one [`Member`] for each path. With `max_rows`, it looks at only
/// that many rows.
pub async fn visit(
    session: &Session,
    table: &Table,
    paths: &[ColumnPath],
    condition: &str,
    max_rows: Option<u64>,
    mut each: impl FnMut(&[Member<'_>]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let columns: Option<Vec<_>> = paths.iter().map(|path| table.column(&path.column).cloned()).collect();
    // The catalog's validation reports a missing column.
    let Some(columns) = columns else { return Ok(()) };
    let mut narrowed = table.clone();
    narrowed.columns = columns;
    let condition = match max_rows {
        Some(limit) => format!(
            "(tableoid, ctid) IN (SELECT tableoid, ctid FROM {} WHERE {condition} LIMIT {limit})",
            table.sql_from_item()
        ),
        None => condition.to_owned(),
    };
    let selection = Selection::unordered(&narrowed, condition);
    let mut rows =
        work_table::selected_rows(session, &selection, Connector::MAX_DEAD_LETTER_ROW_BYTES).await?;
    while let Some(row) = rows.next().await? {
        let mut members = Vec::new();
        for ((path, column), value) in paths.iter().zip(&narrowed.columns).zip(row.cells()?.values) {
            members.push(match value {
                Value::Text(text) => {
                    let value = path.read(text, column.kind).ok().and_then(Found::into_value);
                    Member { column_text: text, value }
                }
                _ => Member { column_text: &[], value: None },
            });
        }
        each(&members)?;
    }
    Ok(())
}
