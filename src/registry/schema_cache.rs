//! The schemas of records that are read back, each fetched once.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_contract::{Format, Schema, wire};
use outfall_core::fault::Fault;

use super::Registry;
use super::connection::Settings;

const MAX_SCHEMAS: usize = 1000;

pub struct SchemaCache {
    registry: Registry,
    /// By id and message. `None`: the registry does not have it, or it cannot be read.
    known: HashMap<(u32, Vec<usize>), Option<Arc<Schema>>>,
}

/// What a value in the wire format says.
pub struct Decoded {
    pub id: u32,
    pub schema: Arc<Schema>,
    pub json: String,
}

impl SchemaCache {
    pub fn new(settings: &Settings) -> Result<SchemaCache, Fault> {
        Ok(SchemaCache { registry: Registry::new(settings)?, known: HashMap::new() })
    }

    /// `None`: the value is not in the wire format, is of no schema that can be had, or does not fit its own.
    pub fn decode(&mut self, value: &[u8]) -> Result<Option<Decoded>, Fault> {
        let Some((id, mut body)) = wire::read_id(value) else { return Ok(None) };
        let fetch = |registry: &Registry| {
            Ok(registry.by_id(id)?.map(|entry| registry.schema(&entry)).transpose()?.and_then(Result::ok))
        };
        let mut schema = self.remember((id, Vec::new()), fetch)?;
        if let Some(file) = schema.take_if(|schema| schema.format() == Format::Protobuf)
            && let Some(path) = wire::read_path(&mut body)
        {
            schema = self.remember((id, path.clone()), |_| Ok(file.with_message(Err(&path)).ok()))?;
        }
        Ok(schema.and_then(|schema| Some(Decoded { id, json: schema.decode(body)?.into_owned(), schema })))
    }

    fn remember(
        &mut self,
        key: (u32, Vec<usize>),
        make: impl FnOnce(&Registry) -> Result<Option<Schema>, Fault>,
    ) -> Result<Option<Arc<Schema>>, Fault> {
        if !self.known.contains_key(&key) && self.known.len() < MAX_SCHEMAS {
            self.known.insert(key.clone(), make(&self.registry)?.map(Arc::new));
        }
        Ok(self.known.get(&key).cloned().flatten())
    }
}
