//! Finds the columns that settings name, and notes every one that is missing.

use super::OptionalColumn;
use super::cell::{Cell, Format};
use super::typed::Types;
use crate::event::{Column, ColumnKind, Identifier};

/// A setting names a column that the table lacks.
#[derive(Debug, PartialEq, Eq)]
pub struct MissingColumn {
    pub setting: String,
    pub column: Identifier,
}

pub struct Columns<'a> {
    pub all: &'a [Column],
    pub types: Types,
    pub missing: Vec<MissingColumn>,
}

impl Columns<'_> {
    pub fn find(&self, column: &Identifier, format: Format) -> Option<Cell> {
        let at = column.find(self.all.iter().map(|column| &*column.name))?;
        Some(Cell::new(at, &self.all[at], format, self.types))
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
        if *required { Some(self.require(setting, name, format)) } else { self.find(name, format) }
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
