//! Compares rows with records that are under a contract.
//!
//! A record has the schema that was current when it went out, which the row does not know. So the topics are read
//! first, and each row is then written out under every schema that its topic and type have been seen with.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_contract::Schema;
use outfall_core::capture::header;
use outfall_core::event::Event;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{Decoded, SchemaCache};

/// A topic and an event type.
type Kind = (Vec<u8>, Option<Vec<u8>>);

pub struct Encodings {
    catalog: Option<SchemaCache>,
    seen: HashMap<Kind, Vec<Arc<Schema>>>,
}

impl Encodings {
    pub fn new(connector: &Connector) -> Result<Encodings, Fault> {
        Ok(Encodings {
            catalog: connector.registry.as_ref().map(SchemaCache::new).transpose()?,
            seen: HashMap::new(),
        })
    }

    /// Replaces an encoded value with what it says. It may block.
    pub fn decode(&mut self, record: &mut Record) -> Result<(), Fault> {
        let Some((catalog, value)) = self.catalog.as_mut().zip(record.value.as_deref()) else {
            return Ok(());
        };
        let Some(Decoded { schema, json, .. }) = catalog.decode(value)? else { return Ok(()) };
        let schemas = self
            .seen
            .entry((record.topic.clone().into(), record.header(header::TYPE).map(Vec::from)))
            .or_default();
        if !schemas.iter().any(|known| Arc::ptr_eq(known, &schema)) {
            schemas.push(schema);
        }
        record.value = Some(marked(&json));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.seen.is_empty()
    }

    /// What the row's record would say under each of those schemas that it fits.
    pub fn variants(&mut self, row: Event<'_>) -> Vec<Vec<u8>> {
        let Some(payload) = row.value().filter(|_| !self.seen.is_empty()) else { return Vec::new() };
        // Its producer may have encoded it.
        if let Some(Decoded { json, .. }) =
            self.catalog.as_mut().and_then(|catalog| catalog.decode(payload).ok()?)
        {
            return vec![marked(&json)];
        }
        let under = |schema: &Arc<Schema>| {
            let mut body = Vec::new();
            schema.encode(payload, &mut body).ok()?;
            Some(marked(&schema.decode(&body)?))
        };
        self.seen
            .get(&(row.topic().into(), row.header(header::TYPE).map(Vec::from)))
            .into_iter()
            .flatten()
            .filter_map(under)
            .collect()
    }
}

/// So that it cannot pass for a payload that was never encoded.
fn marked(text: &str) -> Vec<u8> {
    [b"\0", text.as_bytes()].concat()
}
