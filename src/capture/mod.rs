//! Turns rows into events: topic, key, value and headers. No I/O, and no knowledge of the wire
//! formats on either side.

mod binding;
mod cell;
mod columns;
mod expand;
mod metadata;
mod outbox;
mod pattern;
mod payload;
mod sieve;
mod template;
pub mod typed;

pub use binding::{BadRow, Binding};
pub use cell::Format;
pub use columns::MissingColumn;
pub use expand::Expand;
pub use metadata::{Format as MetadataFormat, read_properties};
pub use outbox::{Layout, OldRows, OptionalColumn, Outbox, Routing, header};
pub use pattern::{Pattern, Rewrite, Selector};
pub use sieve::{Held, Sieve, check_size};
pub use template::{Template, check_topic_name};
