//! Turns rows into events: topic, key, value and headers. No I/O, and no knowledge of the wire
//! formats on either side.

mod binding;
mod metadata;
mod outbox;
mod sieve;
mod template;

pub use binding::{BadRow, Binding, MissingColumn};
pub use metadata::Format as MetadataFormat;
pub use outbox::{OptionalColumn, Outbox, Routing, header};
pub use sieve::{Held, Sieve, check_size};
pub use template::{Template, check_topic_name};
