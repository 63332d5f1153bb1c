//! Finds the columns that a source's settings name, and collects those that are missing.

use super::cell::Cell;
use super::column_path::ColumnPath;
use super::format::Format;
use super::path_columns::PathColumns;
use super::settings::OptionalColumn;
use super::typed::Types;
use crate::event::{Column, ColumnHistory, ColumnKind, ColumnType, EarlierColumn, Identifier};

/// A column that a setting names, and that the table lacks.
#[derive(Debug, PartialEq, Eq)]
pub struct MissingColumn {
    pub setting: String,
    pub column: Identifier,
}

/// Looks up columns in one version of a table. A failed lookup does not end the work, so that the user learns
/// of every missing column at once. The caller must check `missing` at the end.
pub struct ColumnResolver<'a> {
    columns: &'a [Column],
    history: Option<&'a ColumnHistory>,
    types: Types,
    pub missing: Vec<MissingColumn>,
    /// The paths that have been looked up. Their cells can be read only from a row that this has extended.
    pub paths: PathColumns,
}

impl<'a> ColumnResolver<'a> {
    /// Pass a `history` if `columns` is older than the version of the table that the settings were written for.
    pub fn new(
        columns: &'a [Column],
        history: Option<&'a ColumnHistory>,
        types: Types,
    ) -> ColumnResolver<'a> {
        ColumnResolver {
            columns,
            history,
            types,
            missing: Vec::new(),
            paths: PathColumns::new(columns.len()),
        }
    }

    /// Looks up a column, without recording it as missing if it is not found.
    pub fn find(&self, name: &Identifier, format: Format) -> Option<Cell> {
        let EarlierColumn::Column(index) = self.locate(name) else { return None };
        Some(Cell::new(index, &self.columns[index], format, self.types))
    }

    fn locate(&self, name: &Identifier) -> EarlierColumn {
        let names = self.columns.iter().map(|column| &*column.name);
        match self.history {
            Some(history) => history.locate(name, &Vec::from_iter(names)),
            None => name.find(names).map_or(EarlierColumn::Unknown, EarlierColumn::Column),
        }
    }

    /// Looks up a column that must exist. If it does not, this records it as missing, and returns a cell whose
    /// index no row has.
    pub fn require(&mut self, setting: &str, name: &Identifier, format: Format) -> Cell {
        self.find(name, format).unwrap_or_else(|| {
            self.missing.push(MissingColumn { setting: setting.to_owned(), column: name.clone() });
            Cell::new(usize::MAX, &Column::new(&name.text, ColumnKind::Other), format, self.types)
        })
    }

    /// Like [`ColumnResolver::require`], for a setting that a record can do without. Returns `None` if the
    /// column was added after this version of the table.
    pub fn require_once_added(&mut self, setting: &str, name: &Identifier, format: Format) -> Option<Cell> {
        if self.locate(name) == EarlierColumn::NotYetAdded {
            return None;
        }
        Some(self.require(setting, name, format))
    }

    /// Like [`ColumnResolver::find`], for a setting that may name a member.
    pub fn find_path(&mut self, path: &ColumnPath, format: Format) -> Option<Cell> {
        let column = self.find(&path.column, format)?;
        Some(self.follow(path, column, format))
    }

    /// Like [`ColumnResolver::require`], for a setting that may name a member.
    pub fn require_path(&mut self, setting: &str, path: &ColumnPath, format: Format) -> Cell {
        let column = self.require(setting, &path.column, format);
        self.follow(path, column, format)
    }

    /// Like [`ColumnResolver::optional`], for a setting that may name a member.
    pub fn optional_path(
        &mut self,
        setting: &str,
        column: Option<&OptionalColumn>,
        format: Format,
    ) -> Option<Cell> {
        let path = column?.path();
        let start = OptionalColumn { name: path.column.clone(), required: column?.required };
        let column = self.optional(setting, Some(&start), format)?;
        Some(self.follow(&path, column, format))
    }

    /// Returns the cell for the value of `path`, which starts at `column`.
    fn follow(&mut self, path: &ColumnPath, column: Cell, format: Format) -> Cell {
        if path.is_whole_column() {
            return column;
        }
        let details = ColumnType { base: path.type_name().into(), ..ColumnType::default() };
        let index = self.paths.add(path, column);
        let mut cell = Cell::new(index, &Column::with_type(path.to_string(), details), format, self.types);
        cell.is_embedded_json = cell.kind == ColumnKind::Json && !format.has_schema();
        cell
    }

    /// Looks up the column of an optional setting. `column` is `None` if the setting is turned off.
    pub fn optional(
        &mut self,
        setting: &str,
        column: Option<&OptionalColumn>,
        format: Format,
    ) -> Option<Cell> {
        let OptionalColumn { name, required } = column?;
        if *required { self.require_once_added(setting, name, format) } else { self.find(name, format) }
    }

    /// Looks up the columns of a setting such as `headers`, which gives each column a name in the record.
    pub fn named(
        &mut self,
        setting: &str,
        columns: &[(String, OptionalColumn)],
        format: Format,
    ) -> Vec<(String, Cell)> {
        let mut cells = Vec::new();
        for (name, column) in columns {
            if let Some(cell) = self.optional_path(&format!("{setting}.{name}"), Some(column), format) {
                cells.push((name.clone(), cell));
            }
        }
        cells
    }
}
