//! Finds the columns that settings name, and notes every one that is missing.

use super::cell::{Cell, Format};
use super::outbox::config::OptionalColumn;
use super::typed::Types;
use crate::event::{Column, ColumnHistory, ColumnKind, EarlierColumn, Identifier};

/// A setting names a column that the table lacks.
#[derive(Debug, PartialEq, Eq)]
pub struct MissingColumn {
    pub setting: String,
    pub column: Identifier,
}

pub struct Columns<'a> {
    pub all: &'a [Column],
    /// Given where `all` is older than the catalog that the settings were written for.
    pub lineage: Option<&'a ColumnHistory>,
    pub types: Types,
    pub missing: Vec<MissingColumn>,
}

impl Columns<'_> {
    pub fn find(&self, column: &Identifier, format: Format) -> Option<Cell> {
        let EarlierColumn::Column(at) = self.trace(column) else { return None };
        Some(Cell::new(at, &self.all[at], format, self.types))
    }

    fn trace(&self, column: &Identifier) -> EarlierColumn {
        let names = self.all.iter().map(|column| &*column.name);
        match (column.find(names.clone()), self.lineage) {
            (Some(at), _) => EarlierColumn::Column(at),
            (None, Some(lineage)) => lineage.trace(column, &Vec::from_iter(names)),
            (None, None) => EarlierColumn::Unknown,
        }
    }

    /// For a setting that a record can do without. A row from before the column was added has none.
    pub fn require_once_added(&mut self, setting: &str, column: &Identifier, format: Format) -> Option<Cell> {
        (self.trace(column) != EarlierColumn::NotYetAdded).then(|| self.require(setting, column, format))
    }

    /// In place of a missing column it gives one that no row has.
    pub fn require(&mut self, setting: &str, column: &Identifier, format: Format) -> Cell {
        self.find(column, format).unwrap_or_else(|| {
            self.missing.push(MissingColumn { setting: setting.to_owned(), column: column.clone() });
            Cell::new(usize::MAX, &Column::new(&column.text, ColumnKind::Other), format, self.types)
        })
    }

    pub fn optional(
        &mut self,
        setting: &str,
        column: Option<&OptionalColumn>,
        format: Format,
    ) -> Option<Cell> {
        let OptionalColumn { name, required } = column?;
        if *required { self.require_once_added(setting, name, format) } else { self.find(name, format) }
    }

    /// Each with the name that it goes by in the record.
    pub fn placed(
        &mut self,
        setting: &str,
        columns: &[(String, OptionalColumn)],
        format: Format,
    ) -> Vec<(String, Cell)> {
        let place = |(name, column): &(String, OptionalColumn)| {
            Some((name.clone(), self.optional(&format!("{setting}.{name}"), Some(column), format)?))
        };
        columns.iter().filter_map(place).collect()
    }
}
