//! Turns a value whose schema a registry keeps into JSON, so that it is compared like a value in any other format.

use std::borrow::Cow;

use outfall_contract::{Schema, wire};
use outfall_core::capture::ChangeEncoder;
use outfall_core::capture::derived::Part;
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{self, SchemaCache};

pub struct Decoding {
    /// `None` if the connector has no registry.
    schema_cache: Option<SchemaCache>,
    /// The schema of the table's present rows. The registry lacks it if the table has had no change since a migration.
    row_schema: Option<Schema>,
}

impl Decoding {
    pub fn new(connector: &Connector) -> Result<Decoding, Fault> {
        Ok(Decoding {
            schema_cache: connector.registry.as_ref().map(SchemaCache::new).transpose()?,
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

    /// The same, for a record of the topic. This waits for the registry if the record's schema is new.
    pub fn of_record<'a>(&mut self, record: &'a Record) -> Result<Option<Cow<'a, [u8]>>, Fault> {
        let Some(value) = record.value.as_deref() else { return Ok(None) };
        self.decode(&format!("{}-value", record.topic), value).map(Some)
    }

    /// The same, for a key of the topic.
    pub fn of_key<'a>(&mut self, topic: &str, key: &'a [u8]) -> Result<Cow<'a, [u8]>, Fault> {
        self.decode(&format!("{topic}-key"), key)
    }

    /// The subject only selects the registry's context, so the default one serves for every strategy.
    fn decode<'a>(&mut self, subject: &str, value: &'a [u8]) -> Result<Cow<'a, [u8]>, Fault> {
        let Some(schema_cache) = &mut self.schema_cache else { return Ok(value.into()) };
        Ok(schema_cache
            .decode(subject, value)?
            .map_or(value.into(), |decoded| decoded.json.into_bytes().into()))
    }
}
