//! A contract: the schema that the payloads of one topic, or of one event type, must follow.

use std::sync::{Arc, OnceLock};

use outfall_core::capture::{ContractLookup, PayloadContract};
use outfall_core::json::Violation;
use outfall_core::text::quoted;

use crate::compare::Level;
use crate::schema::Schema;
use crate::{readers, wire};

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

impl ContractLookup for Contracts {
    fn lookup(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&dyn PayloadContract> {
        self.find(topic, event_type).map(|contract| contract as &dyn PayloadContract)
    }
}

impl Contracts {
    /// The form that the outbox encoder takes. It is `None` without contracts, so that rows skip the lookup.
    pub fn for_encoder(&self) -> Option<Arc<dyn ContractLookup>> {
        (!self.0.is_empty()).then(|| Arc::new(self.clone()) as Arc<dyn ContractLookup>)
    }

    pub fn find(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        let of_topic = || self.0.iter().filter(|contract| contract.topic.as_bytes() == topic);
        let of_type = |wanted: Option<&[u8]>| {
            of_topic().find(|contract| contract.event_type.as_deref().map(str::as_bytes) == wanted)
        };
        of_type(event_type).or_else(|| of_type(None))
    }
}

impl PayloadContract for Contract {
    fn write(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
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
