//! Writes an outbox record's key or value in a format whose schema a registry keeps.
//!
//! Unlike a table, an outbox has no one schema. Its topic comes from the row, and an expanded payload has the schema of
//! its own members. So each record's schema is looked up when the record is written.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use super::config::RecordLayout;
use super::contract::Unwritten;
use crate::capture::bad_row::BadRow;
use crate::capture::derived::{Derivation, IdKind, Part, SchemaId, SchemaIds};
use crate::capture::format::Format;
use crate::capture::typed::{Datum, Notation, Schema, avro};
use crate::fault::{Code, Fault};

/// When a writer has met this many pairs of a schema and a topic, it forgets their ids.
const MAX_KNOWN_IDS: usize = 1000;

#[derive(Debug)]
pub struct RegisteredWriter {
    derivation: Derivation,
    part: Part,
    notation: Notation,
    /// Nothing can be written until this is set.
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
    pub fn new(format: Format, part: Part, layout: &RecordLayout) -> Option<RegisteredWriter> {
        let derivation = Derivation::new(format.language()?, part, layout.schemas, layout.types.is_lossy);
        Some(RegisteredWriter {
            derivation,
            part,
            notation: format.notation(),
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
        // Apicurio takes a record's schema from the record itself, so it never sees that the record was optional.
        let is_apicurio = self.ids.as_ref().is_some_and(|ids| ids.form().kind != IdKind::Confluent);
        let required = (is_apicurio && schema.kind == "struct").then(|| schema.clone().required());
        let schema = required.as_ref().unwrap_or(schema);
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
        match datum {
            // Confluent writes no length if the whole schema is `bytes`, but Apicurio does.
            Datum::Bytes(bytes) if !schema.is_optional && id.form.kind == IdKind::Confluent => {
                out.extend_from_slice(bytes)
            }
            _ => avro::write(schema, datum, out)
                .map_err(|_| BadRow(format!("its {} does not fit its Avro schema", self.part.name())))?,
        }
        Ok(())
    }

    fn id(&self, schema: &Schema, topic: &[u8]) -> Result<SchemaId, Unwritten> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(id) = known.by_schema_and_topic.get(schema).and_then(|ids| ids.get(topic)) {
            return Ok(*id);
        }
        let derived = self.derivation.derive(schema, &String::from_utf8_lossy(topic)).map_err(BadRow)?;
        let ids =
            self.ids.as_ref().ok_or_else(|| Unwritten::Waiting(Fault::internal("a lookup of a schema")))?;
        let number = ids.id(&derived).map_err(|fault| match fault.code {
            Code::SchemaRefused => Unwritten::Bad(BadRow(fault.cause)),
            _ => Unwritten::Waiting(fault),
        })?;
        let id = SchemaId { number, form: ids.form() };
        if known.count >= MAX_KNOWN_IDS {
            *known = KnownIds::default();
        }
        known.count += 1;
        known.by_schema_and_topic.entry(schema.clone()).or_default().insert(topic.to_vec(), id);
        Ok(id)
    }
}
