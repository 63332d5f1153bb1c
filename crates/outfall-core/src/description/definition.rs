//! What Postgres's catalog says about one table at one moment. Checkpoints store this, so the fields keep their names.

use serde::{Deserialize, Serialize};

use crate::event::{Column, TableName, TableShape};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub oid: u32,
    pub name: TableName,
    /// The columns that exist, in the order of their numbers.
    pub attributes: Vec<Attribute>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_columns: Vec<DroppedColumn>,
    /// The numbers of the primary key's columns, in the key's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub primary_key: Vec<u16>,
    /// The same, for the index of REPLICA IDENTITY USING INDEX.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub identity_index: Vec<u16>,
    /// The same, for the first unique index by name that can identify a row. Such an index has no expression, no
    /// predicate, no generated column and no column that may be NULL.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unique_index: Vec<u16>,
    /// The transaction that created the index of [`TableDefinition::declared_key`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_xid: u32,
    /// Whether two rows may have the same declared key until their transaction ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_deferrable_key: bool,
    /// The unique indexes besides the primary key that have no expression and no predicate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_keys: Vec<UniqueKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_partitioned: bool,
    /// The partitioned tables that this one is a partition of, at any level.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Parent>,
    /// Where the rows are: in the table itself, or in each partition that is not partitioned further.
    pub storage: Vec<Storage>,
    /// The column that the trigger of `outfall.track_context` maintains.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_column: Option<String>,
    /// Whether the table, or its schema, belongs to an extension.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_from_extension: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UniqueKey {
    pub columns: Vec<u16>,
    /// Whether two rows can never have the same values, because the index is not deferrable.
    pub is_strict: bool,
}

/// A column that exists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attribute {
    /// The column's `attnum`. It never changes, and Postgres never gives it to another column.
    pub number: u16,
    pub column: Column,
    /// The declared type, before domains and arrays are resolved.
    pub type_oid: u32,
    pub type_modifier: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: u32,
    /// If the type is a composite, the numbers of its fields. They decide what its values' text looks like.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub type_fields: Vec<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_generated: bool,
    /// The transaction that last altered the column. If two readings agree on it, the column had the same name and
    /// type for the whole time between them.
    pub xid: u32,
    /// Whether the rows that are older than the column have a value that only the catalog stores. That is the result
    /// of `ADD COLUMN ... DEFAULT`, until the table is next rewritten.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_stored_default: bool,
    /// Whether the transaction `xid` changed the table's own catalog row before it changed the column's.
    /// `VACUUM FULL` does that when it clears a stored default. `ALTER COLUMN ... TYPE` uses the other order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_altered_after_table: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DroppedColumn {
    pub number: u16,
    /// The transaction that dropped it.
    pub xid: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub oid: u32,
    pub name: TableName,
}

/// A table or a partition that holds rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    pub oid: u32,
    /// The `relfilenode`. It changes when the rows are rewritten or truncated.
    pub file: u32,
    /// The transactions that made this a partition, one for each level of partitioning.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub link_xids: Vec<u32>,
    /// Whether the partition was a table of its own first, and so may have brought rows with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_attached: bool,
    /// If the partition's file comes from a `TRUNCATE`, the transaction that last changed its catalog row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub truncate_xid: Option<u32>,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Whether the transaction id `first` was assigned before `second`. Ids wrap around, so Postgres compares them by
/// their signed distance.
pub(super) fn precedes(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}

impl TableDefinition {
    /// Returns `None` for a column that is dropped, or not yet added.
    pub fn attribute(&self, number: u16) -> Option<&Attribute> {
        let index = self.attributes.binary_search_by_key(&number, |attribute| attribute.number).ok()?;
        Some(&self.attributes[index])
    }

    pub fn attribute_named(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.column.name == name)
    }

    /// The highest number that a column has had.
    pub fn last_number(&self) -> u16 {
        let last_existing = self.attributes.last().map_or(0, |attribute| attribute.number);
        last_existing.max(self.dropped_columns.last().map_or(0, |dropped| dropped.number))
    }

    /// The columns that records can have. Generated columns are left out, because the stream may lack them.
    pub fn streamed_attributes(&self) -> impl Iterator<Item = &Attribute> + Clone {
        self.attributes.iter().filter(|attribute| !attribute.is_generated)
    }

    pub fn shape(&self) -> TableShape {
        let columns = self.streamed_attributes().map(|attribute| attribute.column.clone()).collect();
        TableShape { oid: self.oid, table: self.name.clone(), columns }
    }

    pub fn names_of(&self, numbers: &[u16]) -> Vec<String> {
        let attributes = numbers.iter().filter_map(|number| self.attribute(*number));
        attributes.map(|attribute| attribute.column.name.clone()).collect()
    }

    /// The columns that identify a row, and that every update and delete carries: those of the replica identity's
    /// index, or else the primary key.
    pub fn row_key(&self) -> &[u16] {
        if self.identity_index.is_empty() { &self.primary_key } else { &self.identity_index }
    }

    /// The key that Debezium would choose: the primary key, or else a unique index.
    pub fn declared_key(&self) -> &[u16] {
        if self.primary_key.is_empty() { &self.unique_index } else { &self.primary_key }
    }

    /// The key of the table's records, unless its section sets another.
    pub fn default_record_key(&self) -> &[u16] {
        default_record_key(self.declared_key(), self.row_key())
    }

    /// The columns in whose order a snapshot reads the table. Empty if the table has no key that the stream carries.
    pub fn snapshot_key(&self) -> &[u16] {
        let key = if self.row_key().is_empty() { self.declared_key() } else { self.row_key() };
        let is_streamed =
            |number: &u16| self.attribute(*number).is_some_and(|attribute| !attribute.is_generated);
        if key.iter().all(is_streamed) { key } else { &[] }
    }

    /// Returns the types and collations of the snapshot key, as text. If the text changes, rows may sort differently.
    /// Checkpoints store this text, so its form must not change.
    pub fn snapshot_key_types(&self) -> String {
        let key = self.attributes.iter().filter(|attribute| self.snapshot_key().contains(&attribute.number));
        let describe = |key: &Attribute| format!("{}/{}/{}", key.type_oid, key.type_modifier, key.collation);
        Vec::from_iter(key.map(describe)).join(" ")
    }
}

/// Returns the declared key, unless there is none or deletes would not carry it. Then it returns the row key.
pub(super) fn default_record_key<'a, T: PartialEq>(declared: &'a [T], row_key: &'a [T]) -> &'a [T] {
    let is_carried = !declared.is_empty() && declared.iter().all(|column| row_key.contains(column));
    if is_carried || row_key.is_empty() { declared } else { row_key }
}
