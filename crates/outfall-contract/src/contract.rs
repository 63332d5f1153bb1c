//! A contract is the schema that the payloads of one topic, or of one event type on a topic, must match.

use std::fmt;
use std::sync::{Arc, OnceLock};

use outfall_core::capture::{ContractLookup, PayloadContract};
use outfall_core::json::Violation;
use outfall_core::text::quoted;

use crate::compare::Level;
use crate::readers::Reader;
use crate::schema::Schema;
use crate::wire;

#[derive(Debug)]
pub struct Contract {
    pub topic: String,
    /// If this is `None`, the contract covers each event of the topic whose type has no contract of its own.
    pub event_type: Option<String>,
    pub schema: Schema,
    /// The schema's subject in the registry. It is `None` if the connector has no registry, and then payloads
    /// are validated and published unchanged.
    pub subject: Option<String>,
    /// The compatibility level to set on the subject. `None` keeps the level that the registry has.
    pub level: Option<Level>,
    pub readers: Vec<Reader>,
    /// The schema's id in the registry. A run sets it before it reads any row. Commands that only inspect
    /// rows leave it unset, and encode with the id 0.
    pub id: OnceLock<u32>,
}

/// All the contracts of one connector.
#[derive(Clone, Debug, Default)]
pub struct Contracts(pub Arc<[Contract]>);

impl Contracts {
    /// Returns the lookup for the outbox encoder, or `None` if there are no contracts, so that rows skip it.
    pub fn for_encoder(&self) -> Option<Arc<dyn ContractLookup>> {
        if self.0.is_empty() { None } else { Some(Arc::new(self.clone())) }
    }

    /// Finds the contract for this event type, or else the contract for the whole topic.
    pub fn find(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        self.find_exact(topic, event_type).or_else(|| self.find_exact(topic, None))
    }

    fn find_exact(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        self.0.iter().find(|contract| {
            contract.topic.as_bytes() == topic
                && contract.event_type.as_deref().map(str::as_bytes) == event_type
        })
    }
}

impl ContractLookup for Contracts {
    fn lookup(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&dyn PayloadContract> {
        self.find(topic, event_type).map(|contract| contract as &dyn PayloadContract)
    }
}

impl PayloadContract for Contract {
    fn write(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        if self.subject.is_some() {
            let schema_id = self.id.get().copied().unwrap_or(0);
            wire::write_header(schema_id, self.schema.message_path(), out);
        }
        self.schema.encode(payload, out)
    }
}

/// Names the contract in a message, as in `"Withdrawn" on "outbox.event.account"`.
impl fmt::Display for Contract {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(event_type) = &self.event_type {
            write!(f, "{} on ", quoted(event_type))?;
        }
        f.write_str(&quoted(&self.topic))
    }
}
