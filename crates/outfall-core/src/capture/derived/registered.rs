//! Writes a key or a value in a format whose schema a registry keeps, and looks that schema up for each record.
//!
//! An outbox has no one schema. Its topic comes from the row, and an expanded payload has the schema of its own members. A
//! chain of transforms can also give the records of one table several schemas.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use super::{Derivation, DerivedSchema, IdKind, Part, SchemaId, SchemaIds, SchemaSettings};
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::format::Format;
use crate::capture::typed::{Datum, Notation, Schema, avro};
use crate::fault::Code;

/// When a writer has met this many pairs of a schema and a topic, it forgets their ids.
const MAX_KNOWN_IDS: usize = 1000;

#[derive(Debug)]
pub struct RegisteredWriter {
    derivation: Derivation,
    part: Part,
    notation: Notation,
    requires_records: bool,
    /// Without this, only the schemas that were given to [`RegisteredWriter::remember`] can be written.
    pub ids: Option<Arc<dyn SchemaIds>>,
    known: Mutex<KnownIds>,
}

#[derive(Debug, Default)]
struct KnownIds {
    by_schema_and_topic: HashMap<Schema, HashMap<Vec<u8>, SchemaId>>,
    count: usize,
}

impl RegisteredWriter {
    /// Returns `None` unless `format` is a registered one.
    pub fn new(
        format: Format,
        part: Part,
        settings: SchemaSettings,
        is_lossy: bool,
    ) -> Option<RegisteredWriter> {
        let derivation = Derivation::new(format.language()?, part, settings, is_lossy);
        Some(RegisteredWriter {
            derivation,
            part,
            notation: format.notation(),
            requires_records: settings.requires_records,
            ids: None,
            known: Mutex::default(),
        })
    }

    /// Returns the id of the schema, which the record's headers may need.
    pub fn write(
        &self,
        schema: &Schema,
        datum: &Datum<'_>,
        topic: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<SchemaId, Unwritten> {
        let id = self.id(schema, topic)?;
        id.write_prefix(out);
        match (self.notation, datum) {
            (Notation::Avro, Datum::Logical(inner, _)) => self.write_avro(schema, inner, id, out)?,
            (Notation::Avro, _) => self.write_avro(schema, datum, id, out)?,
            _ => datum.write_json(out),
        }
        Ok(id)
    }

    fn write_avro(
        &self,
        schema: &Schema,
        datum: &Datum<'_>,
        id: SchemaId,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        let unfit = || BadRow(format!("its {} does not fit its Avro schema", self.part.name()));
        match datum {
            // Confluent writes no length if the whole schema is `bytes`, but Apicurio does.
            Datum::Bytes(bytes) if !schema.is_optional && id.form.kind == IdKind::Confluent => {
                out.extend_from_slice(bytes)
            }
            Datum::Struct(_) if self.requires_records => {
                avro::write_present(schema, datum, out).ok_or_else(unfit)?
            }
            _ => avro::write(schema, datum, out).map_err(|_| unfit())?,
        }
        Ok(())
    }

    /// An error is a clause about the record, such as "its key is not a named record".
    pub fn derive(&self, schema: &Schema, topic: &str) -> Result<DerivedSchema, String> {
        let required = (self.requires_records && schema.kind == "struct").then(|| schema.clone().required());
        self.derivation.derive(required.as_ref().unwrap_or(schema), topic)
    }

    pub fn remember(&self, schema: &Schema, topic: &[u8], id: SchemaId) {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.count >= MAX_KNOWN_IDS {
            *known = KnownIds::default();
        }
        known.count += 1;
        known.by_schema_and_topic.entry(schema.clone()).or_default().insert(topic.to_vec(), id);
    }

    fn id(&self, schema: &Schema, topic: &[u8]) -> Result<SchemaId, Unwritten> {
        let known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = known.by_schema_and_topic.get(schema).and_then(|ids| ids.get(topic)) {
            return Ok(*id);
        }
        drop(known);
        let derived = self.derive(schema, &String::from_utf8_lossy(topic)).map_err(BadRow)?;
        let unforeseen = || {
            BadRow(format!(
                "its {} has a schema that only a NULL in a transform's field gives",
                self.part.name()
            ))
        };
        let ids = self.ids.as_ref().ok_or_else(unforeseen)?;
        let number = ids.id(&derived).map_err(|fault| match fault.code {
            Code::SchemaRefused => Unwritten::Bad(BadRow(fault.cause)),
            _ => Unwritten::Waiting(fault),
        })?;
        let id = SchemaId { number, form: ids.form() };
        self.remember(schema, topic, id);
        Ok(id)
    }
}
