//! Turns encoded keys and values into JSON.

use std::time::{Duration, Instant};

use outfall_contract::Contracts;
use outfall_core::capture::derived::Part;
use outfall_core::capture::header;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{Decoded, SchemaCache, value_subject};

/// How long the registry is left alone after it has failed.
const REGISTRY_PAUSE: Duration = Duration::from_secs(30);

/// Decodes values with the registry's schemas, for as long as the registry answers.
pub struct ValueDecoder {
    schema_cache: Option<SchemaCache>,
    contracts: Contracts,
    failed_at: Option<Instant>,
    /// Why the registry has failed, until the caller takes this to report it.
    pub failure: Option<Fault>,
}

impl ValueDecoder {
    pub fn new(connector: &Connector) -> Result<ValueDecoder, Fault> {
        let schema_cache = connector.registry.as_ref().map(SchemaCache::new).transpose()?;
        Ok(ValueDecoder {
            schema_cache,
            contracts: connector.contracts.clone(),
            failed_at: None,
            failure: None,
        })
    }

    /// If the record's value is encoded, replaces it with its JSON and returns the schema's id.
    pub fn decode(&mut self, record: &mut Record) -> Option<u32> {
        let subject = value_subject(&self.contracts, record.topic.as_bytes(), record.header(header::TYPE));
        let Decoded { id, json, .. } = self.try_decode(&subject, record, Part::Value)?;
        record.value = Some(json.into());
        Some(id)
    }

    /// If the record's key is encoded, replaces it with its JSON. A string loses its quotes, so that `--key` finds it.
    pub fn decode_key(&mut self, record: &mut Record) {
        let subject = format!("{}-key", record.topic);
        if let Some(Decoded { json, .. }) = self.try_decode(&subject, record, Part::Key) {
            record.key = Some(serde_json::from_str::<String>(&json).unwrap_or(json).into());
        }
    }

    fn try_decode(&mut self, subject: &str, record: &Record, part: Part) -> Option<Decoded> {
        let bytes = if part == Part::Key { &record.key } else { &record.value };
        if self.failed_at.is_some_and(|at| at.elapsed() < REGISTRY_PAUSE) {
            return None;
        }
        self.schema_cache
            .as_mut()?
            .decode_part(subject, part, bytes.as_deref()?, |name| record.header(name))
            .unwrap_or_else(|fault| {
                self.failure = Some(fault);
                self.failed_at = Some(Instant::now());
                None
            })
    }
}
