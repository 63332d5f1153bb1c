//! Rows in text format, as SQL sessions and replication connections return them, and helpers for writing SQL.

use std::str::FromStr;

use outfall_core::fault::Fault;
pub use postgres_protocol::escape::escape_literal as literal;

use super::error::Error;

/// One value for each column, where `None` is NULL. A missing column or a value that does not parse is a
/// fault, and never a panic.
#[derive(Debug)]
pub struct Row(pub Vec<Option<String>>);

impl Row {
    /// Returns the first row of a query that must return one.
    pub fn first_of(rows: Vec<Row>) -> Result<Row, Fault> {
        rows.into_iter().next().ok_or_else(unexpected_shape)
    }

    /// Parses a column that may be NULL.
    pub fn optional<T: FromStr>(&self, index: usize) -> Result<Option<T>, Fault> {
        match self.0.get(index).ok_or_else(unexpected_shape)? {
            Some(text) => text.parse().map(Some).map_err(|_| unexpected_shape()),
            None => Ok(None),
        }
    }

    /// Parses a column that must not be NULL.
    pub fn get<T: FromStr>(&self, index: usize) -> Result<T, Fault> {
        self.optional(index)?.ok_or_else(unexpected_shape)
    }

    /// Reads a boolean column. NULL counts as false.
    pub fn flag(&self, index: usize) -> bool {
        matches!(self.0.get(index), Some(Some(text)) if text == "t")
    }
}

fn unexpected_shape() -> Fault {
    Error::Protocol("an answer of the wrong shape").fault("read Postgres's answer")
}

/// Writes an SQL literal of type `oid[]`.
pub fn oid_array(oids: &[u32]) -> String {
    let elements: Vec<String> = oids.iter().map(u32::to_string).collect();
    format!("'{{{}}}'::oid[]", elements.join(","))
}
