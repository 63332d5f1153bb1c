//! Turns the keys and the values of a table's topic into JSON, where a registry keeps their schemas.

use std::borrow::Cow;

use outfall_contract::{Schema, wire};
use outfall_core::capture::derived::Part;
use outfall_core::capture::{ChangeEncoder, row_fault};
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::registry::{self, SchemaCache};

pub struct Decoding {
    /// `None` if the connector has no registry.
    schema_cache: Option<SchemaCache>,
    /// A subject only selects the registry's context, so the default ones serve for every strategy.
    key_subject: String,
    value_subject: String,
    /// The schema of the table's present rows. The registry lacks it if the table has had no change since a migration.
    row_schema: Option<Schema>,
}

impl Decoding {
    pub fn new(connector: &Connector, topic: &str) -> Result<Decoding, Fault> {
        Ok(Decoding {
            schema_cache: connector.registry.as_ref().map(SchemaCache::new).transpose()?,
            key_subject: format!("{topic}-key"),
            value_subject: format!("{topic}-value"),
            row_schema: None,
        })
    }

    pub fn expect_rows_of(&mut self, encoder: &ChangeEncoder) -> Result<(), Fault> {
        self.row_schema = encoder.schema(Part::Value).map(registry::parse_derived).transpose()?;
        Ok(())
    }

    /// Decodes a value that the encoder has just written. A value in another format is returned as it is.
    pub fn of_row<'a>(&self, value: &'a [u8]) -> Cow<'a, [u8]> {
        let json = self.row_schema.as_ref().and_then(|schema| schema.decode(wire::read_schema_id(value)?.1));
        json.map_or(value.into(), |json| json.into_owned().into_bytes().into())
    }

    /// The same, for a value in the topic. This waits for the registry if the value's schema is new.
    pub fn of_value<'a>(&mut self, value: &'a [u8]) -> Result<Cow<'a, [u8]>, Fault> {
        Ok(decode(&mut self.schema_cache, &self.value_subject, value)?.map_or(value.into(), Cow::from))
    }

    /// Returns the key without its schema or its schema's id. `None` if it has neither.
    pub fn of_key<'a>(&mut self, key: &'a [u8]) -> Result<Option<Cow<'a, [u8]>>, Fault> {
        let decoded = decode(&mut self.schema_cache, &self.key_subject, key)?;
        Ok(decoded.map(Cow::from).or_else(|| row_fault::key_payload(key).map(Cow::from)))
    }
}

fn decode(
    schema_cache: &mut Option<SchemaCache>,
    subject: &str,
    bytes: &[u8],
) -> Result<Option<Vec<u8>>, Fault> {
    let Some(schema_cache) = schema_cache else { return Ok(None) };
    Ok(schema_cache.decode(subject, bytes)?.map(|decoded| decoded.json.into_bytes()))
}
