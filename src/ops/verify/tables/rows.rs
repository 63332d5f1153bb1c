//! Reads an ordinary table's rows, and turns each into the record that a snapshot would write for it.
//!
//! Each statement reads one range of the table's key, so no Postgres snapshot holds up vacuum for long. A table whose
//! key cannot be used for that is read by one statement. Only the columns that the records use are read.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin};
use outfall_core::event::{Batch, Identifier, Value};
use outfall_core::fault::Fault;

use crate::backfill::work_table::{self, Selection};
use crate::config::Connector;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Session, literal};
use crate::support::progress::Progress;
use crate::table_topic::Comparison;

const ROWS_PER_STATEMENT: usize = 20_000;

/// Adds the rows that meet the SQL `condition` to `comparison`. Returns how many could not become a record with a key.
pub async fn add_all(
    session: &Session,
    table: &Table,
    encoder: &ChangeEncoder,
    condition: &str,
    comparison: &mut Comparison,
) -> Result<u64, Fault> {
    let used = Vec::from_iter(
        (0..table.columns.len()).filter(|index| encoder.uses_column(&table.columns[*index].name)),
    );
    let mut narrowed = table.clone();
    narrowed.columns.retain(|column| encoder.uses_column(&column.name));
    let max_bytes = Connector::MAX_DEAD_LETTER_ROW_BYTES;
    let mut ranges = KeyRanges::new(table, encoder);
    let mut progress = Progress::new("read", "row");
    let mut batch = Batch::default();
    let mut unpublishable = 0;
    while let Some(range) = ranges.next(session).await? {
        let selection = Selection::unordered(&narrowed, format!("{range} AND {condition}"));
        let mut rows = work_table::selected_rows(session, &selection, max_bytes).await?;
        while let Some(row) = rows.next().await? {
            progress.increment();
            let cells = row.cells()?;
            let mut values = vec![Value::Null; table.columns.len()];
            for (index, value) in used.iter().zip(cells.values) {
                values[*index] = value;
            }
            batch.clear();
            if cells.bytes > max_bytes
                || encoder.write_snapshot_row(&values, &ChangeOrigin::default(), &mut batch).is_err()
            {
                unpublishable += 1;
                continue;
            }
            // A row that the section's filter leaves out has no record.
            let Some(event) = batch.last_event() else { continue };
            match event.key() {
                Some(key) => comparison.add_row(key, event.value())?,
                None => unpublishable += 1,
            }
        }
    }
    Ok(unpublishable)
}

/// Cuts a table into consecutive ranges of its key. Together they cover every possible key.
struct KeyRanges<'a> {
    table: &'a Table,
    /// The key's columns as SQL. `None` if the table is one range.
    key: Option<String>,
    /// The condition for the rows that are left. `None` after the last range.
    rest: Option<String>,
}

impl<'a> KeyRanges<'a> {
    fn new(table: &'a Table, encoder: &ChangeEncoder) -> KeyRanges<'a> {
        let is_usable =
            table.has_comparable_key && table.row_key.iter().all(|name| encoder.uses_column(name));
        let columns = Vec::from_iter(table.row_key.iter().map(|name| Identifier::quote(name)));
        KeyRanges { table, key: is_usable.then(|| columns.join(", ")), rest: Some("true".into()) }
    }

    /// Returns the next range as an SQL condition.
    async fn next(&mut self, session: &Session) -> Result<Option<String>, Fault> {
        let Some(rest) = self.rest.take() else { return Ok(None) };
        let Some(key) = &self.key else { return Ok(Some(rest)) };
        let sql = format!(
            "SELECT {key} FROM {} WHERE {rest} ORDER BY {key} OFFSET {ROWS_PER_STATEMENT} LIMIT 1",
            self.table.sql_from_item()
        );
        let doing = format!("read the rows of {}", self.table.name);
        let Some(row) = session.long_query(&doing, &sql).await?.pop() else { return Ok(Some(rest)) };
        let value = |index| Ok(literal(&row.get::<String>(index)?));
        let bound = (0..self.table.row_key.len()).map(value).collect::<Result<Vec<_>, Fault>>()?.join(", ");
        self.rest = Some(format!("({key}) >= ({bound})"));
        Ok(Some(format!("{rest} AND ({key}) < ({bound})")))
    }
}
