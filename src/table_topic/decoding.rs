//! Turns the keys and the values of a table's topic into JSON, where a registry keeps their schemas.

use std::borrow::Cow;

use outfall_contract::Schema;
use outfall_core::capture::derived::{IdForm, Part};
use outfall_core::capture::{ChangeEncoder, row_fault};
use outfall_core::fault::Fault;

use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{self, SchemaCache};

pub struct Decoding {
    /// `None` if the connector has no registry.
    schema_cache: Option<SchemaCache>,
    /// A subject only selects the registry's context, so the default ones serve for every strategy.
    key_subject: String,
    value_subject: String,
    /// The schema of the table's present rows. The registry lacks it if the table has had no change since a migration.
    row_schema: Option<Schema>,
    id_form: IdForm,
}

impl Decoding {
    pub fn new(connector: &Connector, topic: &str) -> Result<Decoding, Fault> {
        Ok(Decoding {
            schema_cache: connector.registry.as_ref().map(SchemaCache::new).transpose()?,
            key_subject: format!("{topic}-key"),
            value_subject: format!("{topic}-value"),
            row_schema: None,
            id_form: connector.registry.as_ref().map(|registry| registry.id_form).unwrap_or_default(),
        })
    }

    pub fn expect_rows_of(&mut self, encoder: &ChangeEncoder) -> Result<(), Fault> {
        self.row_schema = encoder.schema(Part::Value).map(registry::parse_derived).transpose()?;
        Ok(())
    }

    /// Decodes a value that the encoder has just written. A value in another format is returned as it is.
    pub fn of_row<'a>(&self, value: &'a [u8]) -> Cow<'a, [u8]> {
        let json =
            self.row_schema.as_ref().and_then(|schema| schema.decode(self.id_form.without_prefix(value)?));
        json.map_or(value.into(), |json| json.into_owned().into_bytes().into())
    }

    /// The same, for a record of the topic. This waits for the registry if the record's schema is new.
    pub fn of_record<'a>(&mut self, record: &'a Record) -> Result<Option<Cow<'a, [u8]>>, Fault> {
        let Some(value) = record.value.as_deref() else { return Ok(None) };
        Ok(Some(self.decode(Part::Value, value, |name| record.header(name))?.unwrap_or(value.into())))
    }

    /// Returns the key without its schema or its schema's id. `None` if it has neither.
    pub fn of_key<'a>(&mut self, key: &'a [u8]) -> Result<Option<Cow<'a, [u8]>>, Fault> {
        Ok(self.decode(Part::Key, key, |_| None)?.or_else(|| row_fault::key_payload(key).map(Cow::from)))
    }

    fn decode<'a>(
        &mut self,
        part: Part,
        bytes: &'a [u8],
        header: impl FnOnce(&str) -> Option<&'a [u8]>,
    ) -> Result<Option<Cow<'a, [u8]>>, Fault> {
        let Some(schema_cache) = &mut self.schema_cache else { return Ok(None) };
        let subject = if part == Part::Key { &self.key_subject } else { &self.value_subject };
        let decoded = schema_cache.decode_part(subject, part, bytes, header)?;
        Ok(decoded.map(|decoded| decoded.json.into_bytes().into()))
    }
}
