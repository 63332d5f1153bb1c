//! Decodes record values that are read back from Kafka, and fetches each schema from the registry only once.

use std::collections::HashMap;
use std::sync::Arc;

use outfall_contract::{Format, Schema, wire};
use outfall_core::capture::derived::{IdForm, Part};
use outfall_core::fault::Fault;

use super::client::Registry;
use super::settings::Settings;

/// Once the cache holds this many schemas, values with any other schema are not decoded.
const MAX_SCHEMAS: usize = 10_000;

pub struct SchemaCache {
    registry: Registry,
    id_form: IdForm,
    /// A value of `None` records that the registry does not have the schema, or that Outfall cannot parse it.
    schemas: HashMap<SchemaKey, Option<Arc<Schema>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SchemaKey {
    /// An id can mean different schemas under subjects of different contexts.
    subject: String,
    id: u32,
    /// The indexes that select one message of a Protobuf file. This is empty for the whole schema.
    message_path: Vec<usize>,
}

/// A value in the registry's wire format, converted to JSON.
pub struct Decoded {
    /// The schema's id.
    pub id: u32,
    pub schema: Arc<Schema>,
    pub json: String,
}

impl SchemaCache {
    pub fn new(settings: &Settings) -> Result<SchemaCache, Fault> {
        Ok(SchemaCache {
            registry: Registry::new(settings)?,
            id_form: settings.id_form,
            schemas: HashMap::new(),
        })
    }

    /// Like [`SchemaCache::decode`], for a key or a value that names its schema in the way that the connector does.
    /// `header` looks up a header of the same record.
    pub fn decode_part<'h>(
        &mut self,
        subject: &str,
        part: Part,
        bytes: &[u8],
        header: impl FnOnce(&str) -> Option<&'h [u8]>,
    ) -> Result<Option<Decoded>, Fault> {
        self.id_form
            .to_wire_format(part, bytes, header)
            .map_or(Ok(None), |value| self.decode(subject, &value))
    }

    /// Returns `None` if the value is not in the wire format, if its schema is unknown, or if it does not match
    /// its schema. This blocks while it fetches a schema that is not yet cached.
    ///
    /// `subject` is the one under which such a value is published. It decides the context in which the id is read.
    pub fn decode(&mut self, subject: &str, value: &[u8]) -> Result<Option<Decoded>, Fault> {
        let Some((id, mut body)) = wire::read_schema_id(value) else { return Ok(None) };
        let key = SchemaKey { subject: subject.into(), id, message_path: Vec::new() };
        let Some(mut schema) = self.get_or_load(key, |registry| fetch(registry, subject, id))? else {
            return Ok(None);
        };
        if schema.format() == Format::Protobuf {
            let Some(message_path) = wire::read_message_path(&mut body) else { return Ok(None) };
            let key = SchemaKey { subject: subject.into(), id, message_path: message_path.clone() };
            let message = self.get_or_load(key, |_| Ok(schema.with_message_at(&message_path).ok()))?;
            let Some(message) = message else { return Ok(None) };
            schema = message;
        }
        let Some(json) = schema.decode(body) else { return Ok(None) };
        Ok(Some(Decoded { id, json: json.into_owned(), schema }))
    }

    fn get_or_load(
        &mut self,
        key: SchemaKey,
        load: impl FnOnce(&Registry) -> Result<Option<Schema>, Fault>,
    ) -> Result<Option<Arc<Schema>>, Fault> {
        if !self.schemas.contains_key(&key) && self.schemas.len() < MAX_SCHEMAS {
            let schema = load(&self.registry)?;
            self.schemas.insert(key.clone(), schema.map(Arc::new));
        }
        Ok(self.schemas.get(&key).cloned().flatten())
    }
}

/// Returns `None` if the registry does not have the schema, or if Outfall cannot parse it.
fn fetch(registry: &Registry, subject: &str, id: u32) -> Result<Option<Schema>, Fault> {
    let Some(registered) = registry.find_by_id(subject, id)? else { return Ok(None) };
    Ok(registry.load_schema(&registered)?.ok())
}
