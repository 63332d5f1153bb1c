//! Encodes rows as events: a topic, a key, a value and headers. Nothing here does I/O, or knows the wire
//! protocol of Postgres or Kafka.
//!
//! There are two encoders. `outbox` turns each inserted outbox row into one record, and `table` turns the
//! changes of an ordinary table into records in Debezium's format. They share the other modules:
//!
//! - `columns` finds the columns that the settings name, and `cell` reads one such column from a row.
//! - `column_path` names a member of the JSON in a column, and `path_columns` makes such a member look like a column.
//! - `format` has the output formats, and `typed` maps Postgres types to Kafka Connect's types.
//! - `derived` turns those types into the schemas that a registry keeps.
//! - `metadata` turns a metadata column into headers, and `headers` has the names of Outfall's own headers.
//! - `template` and `pattern` build topic names and select tables.
//! - `transform` passes a record through a chain of Kafka Connect's transforms.
//! - `side_topic` encodes the records that describe no row, such as heartbeats.
//! - `settings` has the settings that both kinds of source have.
//! - `bad_row` is the error for a row that cannot be encoded.

mod bad_row;
mod cell;
mod column_path;
mod columns;
pub mod derived;
mod format;
mod headers;
pub mod metadata;
mod outbox;
mod path_columns;
mod pattern;
mod settings;
pub mod side_topic;
mod table;
mod template;
pub mod transform;
pub mod typed;

pub use bad_row::{BadRow, Unwritten};
pub use column_path::{ColumnPath, Found};
pub use columns::MissingColumn;
pub use format::Format;
pub use headers::{Routing, header};
pub use metadata::MetadataFormat;
pub use metadata::json::members as read_json;
pub use metadata::properties::members as read_properties;
pub use outbox::config::{MessageSettings, OutboxConfig, RecordLayout, Trust};
pub use outbox::contract::{ContractEvent, ContractUse, PayloadContracts};
pub use outbox::encoder::OutboxEncoder;
pub use outbox::expand::Expand;
pub use pattern::{Pattern, Rewrite, Selector, SourceTarget};
pub use settings::{DefaultTimestamp, OldRows, OptionalColumn};
pub use table::change::{ChangeOrigin, EventOrder};
pub use table::columns::TableMismatch;
pub use table::config::{KeyRule, OnMigration, RemovedPartitions, TableConfig};
pub use table::debezium_mask::{DebeziumMask, HashAlgorithm, SaltedHash};
pub use table::encoder::{ChangeEncoder, EncodedKey, OLD_KEY_HEADER};
pub use table::envelope_field::EnvelopeField;
pub use table::filter::{BoundFilter, FilterMismatch, RowFilter};
pub use table::flat::{FlatDeletes, FlatRows};
pub use table::mask::{Mask, Masker};
pub use table::row_fault::{self, refused_record_fault};
pub(crate) use table::version::enum_labels;
pub use table::version::{TableVersion, Treatment};
pub use table::writer::ConnectorId;
pub use template::{Template, check_topic_name};
