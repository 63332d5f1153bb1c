//! Folds an ordinary table's topic, and compares the result with the table, key by key.
//!
//! To *fold* a topic is to keep each key's last record, and to drop the keys that a delete or a truncate removed.
//! Keys are compared as the bytes that Kafka has, so two keys are equal exactly if compaction treats them as one.
//! A key that decodes to a present row's key, but has another schema, is marked as such.
//! Everything is spilled to a temporary file, so memory does not grow with the table.
//!
//! - `comparison` collects the table's rows and the topic's records, and then returns the outcome for each key.
//! - `decoding` turns a value whose schema a registry keeps into JSON.
//! - `value` reads a record's value, in any format, and reduces its row to a digest of each field.
//! - `authorship` decides whether this connector published a record for this table.
//! - `entry` is what is kept of one record.
//! - `fold` folds the records of one key, and compares them with its row.

mod authorship;
mod comparison;
mod decoding;
mod entry;
mod fold;
#[cfg(test)]
mod tests;
mod value;

pub use authorship::{Authorship, Owner};
pub use comparison::{Comparison, KeyOutcome, Mark, Outcomes, topic_ranges};
pub use decoding::Decoding;
pub use fold::Difference;
