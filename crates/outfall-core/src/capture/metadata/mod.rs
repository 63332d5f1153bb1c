//! Reads a row's metadata column and turns it into headers.
//!
//! Two requirements conflict here. A row that has a routing key must never be published without it, or test
//! traffic would reach production consumers. But keys and baggage come from end users, who must not be able to
//! stop a connector. So anything that could be a key is passed on, and a malformed baggage member is dropped.
//! Only metadata that the application itself got wrong, such as broken JSON or an array, is an error.
//!
//! Everything works on bytes and not on strings, because an `SQL_ASCII` database can hold any bytes.
//!
//! - `parse` detects the column's format, and reads it with `json`, `properties` or `baggage`.
//! - `contents` holds the result, and writes it as headers.
//! - `rules` decides which names are routing keys, and which members may be passed on.
//! - `member` has the types and helpers that all of these share.

mod baggage;
mod contents;
pub mod json;
mod member;
mod parse;
pub mod properties;
mod rules;
#[cfg(test)]
mod tests;

pub use contents::Metadata;
pub use member::{Bytes, Member};
pub(super) use parse::MetadataColumn;
pub use parse::{MetadataFormat, read};
pub use rules::Rules;
