//! Turns rows into events: topic, key, value and headers. No I/O, and no knowledge of the wire
//! formats on either side.

mod bad_row;
mod cell;
mod columns;
mod headers;
pub mod metadata;
mod outbox;
mod pattern;
mod table;
mod template;
pub mod typed;

pub use bad_row::BadRow;
pub use cell::Format;
pub use columns::MissingColumn;
pub use headers::{Routing, header};
pub use metadata::Format as MetadataFormat;
pub use metadata::json::members as read_json;
pub use metadata::properties::members as read_properties;
pub use outbox::config::{DefaultTimestamp, OldRows, OptionalColumn, OutboxConfig, RecordLayout, Trust};
pub use outbox::contract::{ContractLookup, PayloadContract};
pub use outbox::encoder::OutboxEncoder;
pub use outbox::expand::Expand;
pub use pattern::{Pattern, Rewrite, Selector, SourceTarget};
pub use table::bind::TableMismatch;
pub use table::config::{Deletes, FlatRows, KeyRule, TableConfig};
pub use table::encoder::{ChangeEncoder, ChangeOrigin};
pub use table::facts::EnvelopeField;
pub use template::{Template, check_topic_name};
