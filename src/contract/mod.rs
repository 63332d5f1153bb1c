//! Contracts: schemas, the encoding of payloads under them, and what a change of schema breaks. No I/O.

pub mod asyncapi;
mod avro;
pub mod compare;
mod json_schema;
mod model;
mod payload;
mod protobuf;
pub mod readers;
mod schema;
#[cfg(test)]
mod tests;
pub mod wire;

use std::sync::{Arc, OnceLock};

pub use compare::Level;
pub use payload::{Breach, Json, check_limits};
pub use schema::{Document, Format, Schema, Source};

use crate::event::text::quoted;

#[derive(Debug)]
pub struct Contract {
    pub topic: String,
    /// `None`: every event of the topic that no other contract names.
    pub event_type: Option<String>,
    pub schema: Schema,
    /// `None`: there is no registry, so payloads are checked and left as they are.
    pub subject: Option<String>,
    /// `None`: whatever the registry has.
    pub level: Option<Level>,
    pub readers: Vec<readers::Reader>,
    /// The registry's. A run sets it before it reads a row; commands that only look at rows go without.
    pub id: OnceLock<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Contracts(pub Arc<[Contract]>);

impl Contracts {
    pub fn find(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        let of_topic = || self.0.iter().filter(|contract| contract.topic.as_bytes() == topic);
        let of_type = |wanted: Option<&[u8]>| {
            of_topic().find(|contract| contract.event_type.as_deref().map(str::as_bytes) == wanted)
        };
        of_type(event_type).or_else(|| of_type(None))
    }
}

impl Contract {
    /// Appends the record's value. After an error `out` may hold a part of it.
    pub fn write(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Breach> {
        if self.subject.is_some() {
            wire::write_head(self.id.get().copied().unwrap_or(0), self.schema.message_path(), out);
        }
        self.schema.encode(payload, out)
    }
}

/// Completes "the contract of ...".
impl std::fmt::Display for Contract {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.event_type.iter().try_for_each(|name| write!(f, "{} on ", quoted(name)))?;
        f.write_str(&quoted(&self.topic))
    }
}
