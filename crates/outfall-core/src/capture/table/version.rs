//! One version of an ordinary table, with everything that its encoder needs besides the settings.

use super::debezium_mask::DebeziumMask;
use super::mask::Mask;
use crate::event::{Column, Identifier, TableName, TableShape, Value};

/// What becomes of a column's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Treatment {
    Publish,
    Mask(Mask),
    /// The value appears in no record, log or checkpoint.
    Withhold,
}

impl Treatment {
    /// Returns the treatment that reveals the least. Of several that reveal as much, the first one counts.
    pub fn strictest(treatments: impl IntoIterator<Item = Treatment>) -> Treatment {
        treatments.into_iter().min_by_key(Treatment::openness).unwrap_or(Treatment::Publish)
    }

    /// A sort key for how much of a value the treatment reveals.
    fn openness(&self) -> (u8, usize) {
        match self {
            Treatment::Withhold => (0, 0),
            Treatment::Mask(Mask::Replace(_) | Mask::AlreadyApplied) => (1, 0),
            Treatment::Mask(Mask::Hash(_)) => (2, 0),
            Treatment::Mask(Mask::Truncate(length)) => (3, *length),
            Treatment::Mask(Mask::Debezium(DebeziumMask::Asterisks(_))) => (4, 0),
            Treatment::Mask(Mask::Debezium(DebeziumMask::Hash(_))) => (5, 0),
            Treatment::Mask(Mask::Debezium(DebeziumMask::Truncate(length))) => (6, *length),
            Treatment::Publish => (7, 0),
        }
    }
}

/// The columns of some rows of a table, under the names that they had when those rows were written or read.
#[derive(Clone, Debug)]
pub struct TableVersion {
    pub shape: TableShape,
    /// The names that the table is known to have had. A step that keeps data out under one of them must apply here too.
    pub table_names: Vec<TableName>,
    /// The treatment of each column of `shape`.
    pub treatments: Vec<Treatment>,
    /// The name that each column of `shape` has now. `None` if it has been dropped.
    pub present_names: Vec<Option<String>>,
    /// The columns of the record's key, unless the table's section sets its own.
    pub default_key: Vec<String>,
    /// The columns that identify a row, and that every update and delete carries.
    pub row_key: Vec<String>,
    /// The column that the trigger of `outfall.track_context` maintains.
    pub context_column: Option<String>,
    /// Whether two rows may have the same key until their transaction ends.
    pub has_deferrable_key: bool,
    pub is_partitioned: bool,
    /// The columns that were added after this version without a default, and so are NULL in its rows.
    pub later_null_columns: Vec<Column>,
    /// Whether the rows come from the work table of a backfill, which holds only those that the row filter admits.
    pub is_already_filtered: bool,
}

impl TableVersion {
    pub fn without_columns(oid: u32, table: TableName) -> TableVersion {
        TableVersion {
            shape: TableShape { oid, table, columns: Vec::new() },
            table_names: Vec::new(),
            treatments: Vec::new(),
            present_names: Vec::new(),
            default_key: Vec::new(),
            row_key: Vec::new(),
            context_column: None,
            has_deferrable_key: false,
            is_partitioned: false,
            later_null_columns: Vec::new(),
            is_already_filtered: false,
        }
    }

    /// A version of which only the shape and the key are known. `treatment` judges a column by its name.
    pub fn of_shape(
        shape: TableShape,
        key: &[String],
        treatment: impl Fn(&str) -> Treatment,
    ) -> TableVersion {
        let names = shape.columns.iter().map(|column| &column.name);
        TableVersion {
            table_names: Vec::new(),
            treatments: names.clone().map(|name| treatment(name)).collect(),
            present_names: names.map(|name| Some(name.clone())).collect(),
            default_key: key.to_vec(),
            row_key: key.to_vec(),
            context_column: None,
            has_deferrable_key: false,
            is_partitioned: false,
            later_null_columns: Vec::new(),
            is_already_filtered: false,
            shape,
        }
    }

    /// Returns the index of the column that the connector file calls `name`. That is the column that had this name in
    /// this version. If none had, the file has followed a rename, and it is the column that has the name now.
    pub fn find(&self, name: &Identifier) -> Option<usize> {
        let present_names = self.present_names.iter().map(|name| name.as_deref().unwrap_or_default());
        name.find(self.shape.columns.iter().map(|column| &*column.name)).or_else(|| name.find(present_names))
    }

    /// Loosens the columns' schemas where `row` does not fit them, and returns whether it had to. The catalog cannot
    /// always show whether a row is older than a NOT NULL, and Postgres does not announce a new enum label at all.
    pub fn widen_for(&mut self, row: &[Value<'_>]) -> bool {
        let mut is_widened = false;
        for ((column, treatment), value) in self.shape.columns.iter_mut().zip(&self.treatments).zip(row) {
            let details = &mut column.details;
            match value {
                Value::Null => is_widened |= std::mem::take(&mut details.is_required),
                Value::Text(text) if details.base == "enum" && *treatment == Treatment::Publish => {
                    let text = String::from_utf8_lossy(text);
                    for label in enum_labels(&text, details.is_array) {
                        if !details.labels.iter().any(|known| known == label) {
                            details.labels.push(label.to_owned());
                            is_widened = true;
                        }
                    }
                }
                _ => {}
            }
        }
        is_widened
    }

    /// Leaves out the columns for whose names `is_kept` is false.
    pub fn retain_columns(&mut self, is_kept: impl Fn(&str) -> bool) {
        for index in (0..self.shape.columns.len()).rev() {
            if !is_kept(&self.shape.columns[index].name) {
                self.shape.columns.remove(index);
                self.treatments.remove(index);
                self.present_names.remove(index);
            }
        }
    }

    /// Returns the index of the column that has exactly this name in this version.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.shape.columns.iter().position(|column| column.name == name)
    }
}

/// Returns the labels in the text of an enum or of an array of enums. An array that quotes an element gives none,
/// because such a label may hold a comma. The next reading of the catalog adds it.
pub(crate) fn enum_labels(text: &str, is_array: bool) -> impl Iterator<Item = &str> {
    let is_usable = !is_array || (text.starts_with('{') && !text.contains('"'));
    let parts = text.split(move |c| is_array && matches!(c, '{' | '}' | ','));
    parts.filter(move |label| is_usable && !(is_array && matches!(*label, "" | "NULL")))
}
