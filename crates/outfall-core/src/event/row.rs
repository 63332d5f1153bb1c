//! Columns, values and row changes, as both the stream and a snapshot deliver them.

use serde::{Deserialize, Serialize};

/// One column of a table. It is part of the stored form of checkpoints and dead letters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: ColumnKind,
    #[serde(default, skip_serializing_if = "ColumnType::is_unknown")]
    pub details: ColumnType,
}

impl Column {
    /// A column whose exact type is unknown.
    pub fn new(name: &str, kind: ColumnKind) -> Column {
        Column { name: name.to_owned(), kind, details: ColumnType::default() }
    }

    /// A column whose kind is derived from its type.
    pub fn with_type(name: String, details: ColumnType) -> Column {
        let kind = if details.is_array { ColumnKind::Other } else { ColumnKind::of_builtin(&details.base) };
        Column { name, kind, details }
    }
}

/// What the typed formats, such as JSON, need to know about a column.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnType {
    /// The type's name after resolving domains and arrays, or `enum` for any enum. Empty if the type is
    /// unknown.
    pub base: String,
    /// The column's `atttypmod`, which holds a length, or a precision and a scale. For `money`, it is the
    /// number of fractional digits of the database's currency, unless that is two.
    pub modifier: Option<i32>,
    pub is_array: bool,
    /// The values of an enum type.
    pub labels: Vec<String>,
    /// The column cannot be NULL.
    pub is_required: bool,
    /// The column's default, as an SQL expression.
    pub default: Option<String>,
}

impl ColumnType {
    fn is_unknown(&self) -> bool {
        *self == ColumnType::default()
    }
}

/// What the raw format needs to know about a column. A domain counts as its base type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnKind {
    Bytea,
    Json,
    Other,
}

impl ColumnKind {
    pub(crate) fn of_builtin(type_name: &str) -> ColumnKind {
        match type_name {
            "bytea" => ColumnKind::Bytea,
            "json" | "jsonb" => ColumnKind::Json,
            _ => ColumnKind::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// The text that Postgres prints for the value.
    Text(&'a [u8]),
    /// The column has a value that Postgres did not send, such as a TOASTed value that an update did not
    /// change. It must never be treated as NULL.
    Unsent,
    /// The column has a value that was too large to read. It must never be treated as NULL, or as unchanged.
    Omitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Operation {
    /// The names that a publication's `publish` option uses, in the order of the variants.
    pub const NAMES: [(&str, Operation); 4] = [
        ("insert", Operation::Insert),
        ("update", Operation::Update),
        ("delete", Operation::Delete),
        ("truncate", Operation::Truncate),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// What the WAL records about the previous state of an updated or deleted row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OldRow<'a> {
    pub values: Vec<Value<'a>>,
    /// Whether every column has its old value. If not, only the replica identity does, and all others are
    /// NULL.
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowChange<'a> {
    Insert(Vec<Value<'a>>),
    /// The old row and the new row. The old row is usually absent if the replica identity is a key that the
    /// update did not change.
    Update(Option<OldRow<'a>>, Vec<Value<'a>>),
    Delete(OldRow<'a>),
    Truncate,
}

impl<'a> RowChange<'a> {
    /// The new row, or the old row of a delete. It is empty for a truncate.
    pub fn row(&self) -> &[Value<'a>] {
        match self {
            RowChange::Insert(row) | RowChange::Update(_, row) => row,
            RowChange::Delete(old) => &old.values,
            RowChange::Truncate => &[],
        }
    }

    pub fn operation(&self) -> Operation {
        match self {
            RowChange::Insert(_) => Operation::Insert,
            RowChange::Update(..) => Operation::Update,
            RowChange::Delete(_) => Operation::Delete,
            RowChange::Truncate => Operation::Truncate,
        }
    }

    /// The most events that this change can produce. A delete is followed by a tombstone. An update that
    /// changes the key produces a delete, a tombstone and an insert.
    pub fn max_events(&self) -> u64 {
        match self {
            RowChange::Insert(_) | RowChange::Truncate => 1,
            RowChange::Delete(_) => 2,
            RowChange::Update(..) => 3,
        }
    }

    /// Fills in the unsent values of an update's new row from its old row, if the old row has them.
    pub fn fill_unsent_values(&mut self) {
        if let RowChange::Update(Some(old), new) = self {
            for (value, old_value) in new.iter_mut().zip(&old.values) {
                if *value == Value::Unsent && matches!(old_value, Value::Text(_) | Value::Omitted) {
                    *value = *old_value;
                }
            }
        }
    }
}
