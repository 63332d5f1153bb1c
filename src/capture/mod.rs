//! Turns rows into events: topic, key, value and headers. No I/O, and no knowledge of the wire
//! formats on either side.

mod binding;
mod captured;
mod cell;
mod change;
mod columns;
mod expand;
pub mod message;
pub(crate) mod metadata;
mod outbox;
mod pattern;
mod payload;
mod sieve;
pub mod signature;
mod template;
pub mod typed;

pub use binding::{BadRow, Binding};
pub use captured::{Captured, Deletes, Flat, KeyRule};
pub use cell::Format;
pub use change::{Fact, Misfit, Origin, Recorder};
pub use columns::MissingColumn;
pub use expand::Expand;
pub use metadata::{Format as MetadataFormat, read_properties};
pub use outbox::{DefaultTimestamp, Layout, OldRows, OptionalColumn, Outbox, Routing, Trust, header};
pub use pattern::{Pattern, Rewrite, Selector, Target};
pub use sieve::{Held, Sieve};
pub use template::{Template, check_topic_name};
