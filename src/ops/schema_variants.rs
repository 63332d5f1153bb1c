//! Makes rows comparable with records that a contract has encoded.
//!
//! A record has the schema that was current when it was published, and the row does not say which one that
//! was. So the caller reads the topics first, and this module remembers the schemas of each topic and event
//! type. A row then has one variant for each of those schemas, and matches a record if any variant does.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_contract::{Contracts, Schema};
use outfall_core::capture::derived::Part;
use outfall_core::capture::header;
use outfall_core::event::Event;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{Decoded, SchemaCache, value_subject};

type TopicAndType = (Vec<u8>, Option<Vec<u8>>);

pub struct SchemaVariants {
    /// `None` if the connector has no registry.
    schema_cache: Option<SchemaCache>,
    contracts: Contracts,
    seen: HashMap<TopicAndType, Vec<Arc<Schema>>>,
}

impl SchemaVariants {
    pub fn new(connector: &Connector) -> Result<SchemaVariants, Fault> {
        let schema_cache = connector.registry.as_ref().map(SchemaCache::new).transpose()?;
        Ok(SchemaVariants { schema_cache, contracts: connector.contracts.clone(), seen: HashMap::new() })
    }

    /// If the record's value is encoded, replaces it with its decoded form and remembers its schema.
    /// This may block while it asks the registry.
    pub fn decode(&mut self, record: &mut Record) -> Result<(), Fault> {
        let (Some(schema_cache), Some(value)) = (&mut self.schema_cache, &record.value) else {
            return Ok(());
        };
        let subject = value_subject(&self.contracts, record.topic.as_bytes(), record.header(header::TYPE));
        let Some(Decoded { schema, json, .. }) =
            schema_cache.decode_part(&subject, Part::Value, value, |name| record.header(name))?
        else {
            return Ok(());
        };
        let topic_and_type = (record.topic.clone().into(), record.header(header::TYPE).map(Vec::from));
        let schemas = self.seen.entry(topic_and_type).or_default();
        if !schemas.iter().any(|known| Arc::ptr_eq(known, &schema)) {
            schemas.push(schema);
        }
        record.value = Some(mark_as_decoded(&json));
        Ok(())
    }

    /// Whether any record so far was encoded.
    pub fn has_schemas(&self) -> bool {
        !self.seen.is_empty()
    }

    /// Returns the decoded value that the row's record would have, for each remembered schema that the row fits.
    pub fn of_row(&mut self, row: Event<'_>) -> Vec<Vec<u8>> {
        let Some(payload) = row.value().filter(|_| self.has_schemas()) else { return Vec::new() };
        let subject = value_subject(&self.contracts, row.topic(), row.header(header::TYPE));
        // The application may have encoded the payload itself.
        if let Some(schema_cache) = &mut self.schema_cache
            && let Ok(Some(Decoded { json, .. })) =
                schema_cache.decode_part(&subject, Part::Value, payload, |name| row.header(name))
        {
            return vec![mark_as_decoded(&json)];
        }
        let round_trip = |schema: &Arc<Schema>| {
            let mut body = Vec::new();
            schema.encode(payload, &mut body).ok()?;
            Some(mark_as_decoded(&schema.decode(&body)?))
        };
        let topic_and_type = (row.topic().into(), row.header(header::TYPE).map(Vec::from));
        self.seen.get(&topic_and_type).into_iter().flatten().filter_map(round_trip).collect()
    }
}

/// Adds a zero byte in front, so that a decoded value never equals a payload that was published as plain JSON.
fn mark_as_decoded(json: &str) -> Vec<u8> {
    [b"\0", json.as_bytes()].concat()
}
