//! A contract is the schema that the payloads of one topic, or of one event type on a topic, must match.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use outfall_core::capture::{BadRow, ContractEvent, ContractUse};
use outfall_core::json::Violation;
use outfall_core::text::{closest_match, quoted};

use crate::compare::Level;
use crate::history::History;
use crate::readers::Reader;
use crate::schema::Schema;
use crate::wire;

/// The entry of `unchecked_types` that stands for every type.
const ANY_TYPE: &str = "*";

#[derive(Clone, Debug)]
pub struct Contract {
    pub topic: String,
    /// If this is `None`, the contract covers each event of the topic whose type has no contract of its own.
    pub event_type: Option<String>,
    pub schema: Arc<Schema>,
    pub schema_file: PathBuf,
    /// The schema's subject in the registry. It is `None` if the connector has no registry, and then payloads
    /// are validated and published unchanged.
    pub subject: Option<String>,
    /// The compatibility level to set on the subject. `None` keeps the level that the registry has.
    pub level: Option<Level>,
    pub readers: Vec<Reader>,
    /// The event types that may be published to the same topic without a contract.
    pub unchecked_types: Vec<String>,
    /// A run sets this before it reads any row. Commands that only inspect rows leave it unset, and encode with
    /// the id 0.
    pub registration: Option<Registration>,
}

/// What the registry has for a contract that is in force.
#[derive(Clone, Debug)]
pub struct Registration {
    /// The schema's id.
    pub id: u32,
    /// When this process began to use the schema. A row from before then may have been written for another version.
    pub since_ms: i64,
    pub history: Arc<History>,
}

/// All the contracts of one connector.
#[derive(Clone, Debug, Default)]
pub struct Contracts(pub Arc<[Contract]>);

impl Contracts {
    /// Finds the contract for this event type, or else the contract for the whole topic.
    pub fn find(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        self.find_exact(topic, event_type).or_else(|| self.find_exact(topic, None))
    }

    fn find_exact(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&Contract> {
        self.of_topic(topic).find(|contract| contract.event_type.as_deref().map(str::as_bytes) == event_type)
    }

    fn of_topic<'a>(&'a self, topic: &[u8]) -> impl Iterator<Item = &'a Contract> {
        self.0.iter().filter(move |contract| contract.topic.as_bytes() == topic)
    }

    /// Checks that an event which has no contract may be published to this topic. If the topic's contracts encode
    /// their payloads, its consumers could not read a plain one, so the event's type must be listed as unchecked.
    pub fn check_unchecked(&self, topic: &[u8], event_type: Option<&[u8]>) -> Result<(), BadRow> {
        let is_encoded = self.of_topic(topic).any(|contract| contract.subject.is_some());
        let mut unchecked = self.of_topic(topic).flat_map(|contract| &contract.unchecked_types);
        if !is_encoded || unchecked.any(|listed| listed == ANY_TYPE || Some(listed.as_bytes()) == event_type)
        {
            return Ok(());
        }
        let known_types = self.of_topic(topic).filter_map(|contract| contract.event_type.as_deref());
        let similar = event_type.and_then(|name| closest_match(&String::from_utf8_lossy(name), known_types));
        let hint = similar.map(|name| format!(" (there is one for {})", quoted(name))).unwrap_or_default();
        let events =
            event_type.map_or("an event without a type".into(), |name| format!("the type {}", quoted(name)));
        Err(BadRow(format!(
            "the topic {} has no contract for {events}{hint}, and `unchecked_types` does not allow it",
            quoted(topic)
        )))
    }

    /// Appends the event's value to `out`, if a contract applies to the event. If a replay has redirected the event
    /// to a topic without such a contract, the contract of the row's own topic applies.
    pub fn write(&self, event: &ContractEvent<'_>, out: &mut Vec<u8>) -> Result<ContractUse, BadRow> {
        let topics = [event.topic, event.original_topic].into_iter().flatten().map(str::as_bytes);
        let Some(contract) = topics.clone().find_map(|topic| self.find(topic, event.event_type)) else {
            for topic in topics {
                self.check_unchecked(topic, event.event_type)?;
            }
            return Ok(ContractUse::NotNeeded);
        };
        match contract.write(event, out) {
            Ok(()) => Ok(ContractUse::Applied),
            Err(violation) => Err(BadRow(format!("it breaks the contract of {contract}: {violation}"))),
        }
    }
}

impl Contract {
    /// Whether the two are versions of one contract: they are for the same topic and event type.
    pub fn covers_same_events(&self, other: &Contract) -> bool {
        self.topic == other.topic && self.event_type == other.event_type
    }

    /// Whether the two would write the same records.
    pub fn has_same_schema(&self, other: &Contract) -> bool {
        self.subject == other.subject
            && self.schema.documents == other.schema.documents
            && self.schema.message_path() == other.schema.message_path()
    }

    /// Encodes the payload with the contract's schema. A row that is older than the schema and does not fit it is
    /// encoded with the version that it was written for, if [`History::version_for`] finds one.
    fn write(&self, event: &ContractEvent<'_>, out: &mut Vec<u8>) -> Result<(), Violation> {
        let id = self.registration.as_ref().map_or(0, |registration| registration.id);
        let Err(violation) = self.write_with(id, &self.schema, event.payload, out) else { return Ok(()) };
        let earlier_version = self
            .registration
            .as_ref()
            .filter(|registration| event.commit_time_ms.is_none_or(|time| time < registration.since_ms))
            .and_then(|registration| registration.history.version_for(event.payload));
        match earlier_version {
            Some(version) => self.write_with(version.id, &version.schema, event.payload, out),
            None => Err(violation),
        }
    }

    /// After an error, `out` is as it was.
    fn write_with(
        &self,
        id: u32,
        schema: &Schema,
        payload: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Violation> {
        let start = out.len();
        if self.subject.is_some() {
            wire::write_header(id, schema.message_path(), out);
        }
        schema.encode(payload, out).inspect_err(|_| out.truncate(start))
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
