//! Encodes the inserts, updates, deletes and truncates of an ordinary table as records in Debezium's format.
//!
//! - `config` has a table's settings, and `flat` those for flat rows.
//! - `version` has one version of a table's columns, and says which of them are withheld or masked.
//! - `columns` chooses the columns of the key and of the value, and refuses settings that do not fit the table.
//! - `mask` hashes, truncates or replaces a value, and `filter` decides which rows are published.
//! - `debezium_mask` has the masks that give the same values as Debezium's.
//! - `encoder` decides which records a change produces, and writes them.
//! - `transforms` builds the typed record that a chain of transforms starts from.
//! - `row_fault` words the fault for a row that cannot be published, and `letter_key` has the key of its dead letter.
//! - `change` has the data that varies from record to record.
//! - `record_template` precomputes everything else about a key, a value or a header.
//! - `struct_columns` writes the columns of a key or of a row.
//! - `value_template` builds the template of the value: Debezium's envelope, or the flat row.
//! - `envelope_field` has the envelope's fields other than the rows, such as `op` and `source.lsn`.
//! - `writer` has the header that identifies the connector and the table.

pub mod change;
pub mod columns;
pub mod config;
pub mod debezium_mask;
pub mod encoder;
pub mod envelope_field;
pub mod filter;
pub mod flat;
mod letter_key;
pub mod mask;
mod record_template;
pub mod row_fault;
mod struct_columns;
mod transforms;
pub(super) mod value_template;
pub mod version;
pub mod writer;
