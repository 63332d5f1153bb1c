//! The row filter of a `[[table]]` or `[[outbox]]` section: a small part of SQL that Outfall evaluates on the text of a row's values.
//!
//! A filter must give the answer that Postgres would give. Whatever could differ is refused before any row is read,
//! such as the order of text, which depends on a collation.
//!
//! - `syntax` parses the filter.
//! - `comparison` compares a value with a literal, for each type that is supported.
//! - `bound` resolves the filter against one version of a table, and evaluates it.
//! - `sql` writes the filter as a condition for Postgres.

mod bound;
mod comparison;
mod sql;
mod syntax;
#[cfg(test)]
mod tests;

pub use bound::{BoundFilter, FilterMismatch};
pub use syntax::RowFilter;
