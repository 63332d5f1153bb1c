//! Remembers what each ordinary table looked like, so that a change is decoded as it was written.
//!
//! The WAL names a row's columns, but it does not number them, and it says nothing of a migration that rewrites
//! rows. The catalog has both, but only for the present. So Outfall reads each table's catalog entry regularly, and
//! stores every *reading* that differs from the last one. A change then lies between two readings:
//!
//! ```text
//! WAL  ──── reading ──────── change ──────── reading ────▶
//!          (id, ssn)        (id, tax)       (id, tax, note)
//! ```
//!
//! A column keeps its number for life, so the two readings show that `tax` is the column that was called `ssn`.
//! Comparing one reading with the next also shows whether a migration has left the topic *stale*, which means that
//! folding the topic no longer gives the table.
//!
//! - `definition` is what the catalog says about one table.
//! - `stored` is a table's description: its readings, its protected columns, and whether its topic is stale.
//! - `descriptions` has the descriptions of one connector, and updates them from new readings.
//! - `protection` decides which columns are withheld or masked, under every name that they have had.
//! - `inheritance` passes protections on to a table that replaces another, or that was a partition of another.
//! - `migration` compares two readings, `partitions` their partitions, and `settings` the connector file's part.
//! - `enum_labels` finds a renamed label that only the stream has shown.
//! - `rereads` has the keys whose rows must be read afresh, and `reread_requests` adds and removes them.
//! - `alignment` finds the numbers of the columns in the stream.
//! - `streamed` uses all of these to describe the rows that the stream sends.

mod alignment;
mod definition;
mod descriptions;
mod enum_labels;
mod inheritance;
mod migration;
mod partitions;
mod protection;
mod reread_requests;
mod rereads;
mod settings;
mod stored;
mod streamed;

pub use definition::{Attribute, DroppedColumn, Parent, Storage, TableDefinition, UniqueKey};
pub use descriptions::{CatalogReading, Descriptions};
pub use enum_labels::EnumColumns;
pub use protection::{Rules, Sections, present_version};
pub use reread_requests::{RereadCause, RowKey};
pub use rereads::{Rereads, WantedKey};
pub use stored::{Reading, StaleRows, Staleness, TableDescription};
pub use streamed::{StreamedRelation, StreamedVersion, TypeNames, streamed_column};
