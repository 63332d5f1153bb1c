//! Presents the value of each [`ColumnPath`] as one more column after a row's own.
//!
//! So everything that writes a column can also write a member of one. An outbox without such paths uses its rows as
//! they are.

use super::bad_row::BadRow;
use super::cell::Cell;
use super::column_path::{ColumnPath, Found};
use crate::event::{ColumnKind, Value};
use crate::text::quoted;

#[derive(Debug)]
pub struct PathColumns {
    /// The number of the table's own columns, which is also the index of the first path.
    first_index: usize,
    paths: Vec<BoundPath>,
}

#[derive(Debug)]
struct BoundPath {
    path: ColumnPath,
    column: Cell,
    /// A row that lacks the member is a bad one.
    is_required: bool,
}

impl PathColumns {
    pub fn new(column_count: usize) -> PathColumns {
        PathColumns { first_index: column_count, paths: Vec::new() }
    }

    /// Adds a path that starts at `column`, and returns the index of its value in an extended row.
    pub fn add(&mut self, path: &ColumnPath, column: Cell) -> usize {
        let known = self.paths.iter().position(|other| other.path == *path);
        let place = known.unwrap_or_else(|| {
            self.paths.push(BoundPath { path: path.clone(), column, is_required: false });
            self.paths.len() - 1
        });
        self.first_index + place
    }

    /// Makes it an error if a row lacks the member that `cell` reads. This does nothing for a whole column.
    pub fn require_member(&mut self, cell: &Cell) {
        let place = cell.index.checked_sub(self.first_index);
        if let Some(bound) = place.and_then(|place| self.paths.get_mut(place)) {
            bound.is_required = true;
        }
    }

    /// Returns the table's own column from which `cell` gets its value.
    pub fn column_of<'a>(&'a self, cell: &'a Cell) -> &'a Cell {
        let place = cell.index.checked_sub(self.first_index);
        place.and_then(|place| self.paths.get(place)).map_or(cell, |bound| &bound.column)
    }

    /// Calls `use_row` with `row` and the value of each path. A path that cannot be followed counts as unsent, and the
    /// second argument has the first such failure.
    pub fn with_extended<T>(
        &self,
        row: &[Value<'_>],
        use_row: impl FnOnce(&[Value<'_>], Option<&BadRow>) -> T,
    ) -> T {
        if self.paths.is_empty() {
            return use_row(row, None);
        }
        let values = Vec::from_iter(self.paths.iter().map(|bound| bound.read(row)));
        let mut extended = row.to_vec();
        extended.resize(self.first_index, Value::Unsent);
        extended.extend(values.iter().map(|value| match value {
            Ok(Some(text)) => Value::Text(text),
            Ok(None) => Value::Null,
            Err(_) => Value::Unsent,
        }));
        use_row(&extended, values.iter().find_map(|value| value.as_ref().err()))
    }
}

impl BoundPath {
    /// Returns the value as Postgres would print a column of the path's type.
    fn read(&self, row: &[Value<'_>]) -> Result<Option<Vec<u8>>, BadRow> {
        let Some(text) = self.column.text(row)? else { return Ok(None) };
        let bad_row = |why: &str| {
            let path = quoted(self.path.to_string());
            BadRow(format!("{path} cannot be read, because its column {} {why}", quoted(&self.column.name)))
        };
        match self.path.read(text, self.column.kind).map_err(|why| bad_row(&why))? {
            Found::NoMember if self.is_required => Err(bad_row("has no such member")),
            Found::Value(bytes) if ColumnKind::of_builtin(self.path.type_name()) == ColumnKind::Bytea => {
                Ok(Some(format!("\\x{}", hex::encode(bytes)).into_bytes()))
            }
            found => Ok(found.into_value()),
        }
    }
}
