//! Writes a transformed record in its source's formats, as Kafka Connect's converters do.

use std::sync::Arc;

use super::record::{Content, Record};
use crate::capture::bad_row::Unwritten;
use crate::capture::derived::{Part, RegisteredWriter, SchemaId, SchemaIds, SchemaSettings};
use crate::capture::format::Format;
use crate::capture::typed::Datum;
use crate::event::EventWriter;

/// How a source writes its keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Formats {
    pub key: Format,
    pub value: Format,
    pub schemas: SchemaSettings,
    pub is_lossy: bool,
}

#[derive(Debug)]
pub struct Output {
    key: PartWriter,
    value: PartWriter,
}

#[derive(Debug)]
struct PartWriter {
    format: Format,
    registered: Option<RegisteredWriter>,
}

/// The ids of a record's schemas. Some registries want them in headers, which must follow all others.
#[derive(Default)]
#[must_use]
pub struct SchemaHeaders {
    pub key: Option<SchemaId>,
    pub value: Option<SchemaId>,
}

impl SchemaHeaders {
    pub fn write(self, event: &mut EventWriter<'_>) {
        for (part, id) in [(Part::Key, self.key), (Part::Value, self.value)] {
            if let Some(id) = id {
                id.write_headers(part, event);
            }
        }
    }
}

impl Output {
    pub fn new(formats: Formats) -> Output {
        let writer = |format, part| PartWriter {
            format,
            registered: RegisteredWriter::new(format, part, formats.schemas, formats.is_lossy),
        };
        Output { key: writer(formats.key, Part::Key), value: writer(formats.value, Part::Value) }
    }

    /// Lets each record ask for the ids of its schemas.
    pub fn use_schema_ids(&mut self, ids: &Arc<dyn SchemaIds>) {
        for writer in self.key.registered.iter_mut().chain(&mut self.value.registered) {
            writer.ids = Some(ids.clone());
        }
    }

    /// Returns the writer that `content` needs as a record's `part`, if a registry keeps its schema.
    pub fn registered(&self, part: Part, content: &Content<'_>) -> Option<&RegisteredWriter> {
        let writer = self.writer(part);
        self.registered_writer(part)
            .filter(|_| writer.has_bytes(content) && writer.own_bytes(content).is_none())
    }

    pub fn registered_writer(&self, part: Part) -> Option<&RegisteredWriter> {
        self.writer(part).registered.as_ref()
    }

    fn writer(&self, part: Part) -> &PartWriter {
        if part == Part::Key { &self.key } else { &self.value }
    }

    /// Writes the record's key, value and headers. `event` must have its topic.
    pub fn write(
        &self,
        record: &Record<'_>,
        event: &mut EventWriter<'_>,
    ) -> Result<SchemaHeaders, Unwritten> {
        let topic = event.written_topic().to_vec();
        let mut ids = SchemaHeaders::default();
        if self.key.has_bytes(&record.key) {
            event.key(|out| self.key.write(&record.key, &topic, out).map(|id| ids.key = id))?;
        }
        if self.value.has_bytes(&record.value) {
            event.value(|out| self.value.write(&record.value, &topic, out).map(|id| ids.value = id))?;
        }
        event.add_headers(&record.headers);
        Ok(ids)
    }

    /// Returns the bytes of the record's key, or `None` if it is null or cannot be written.
    pub fn key_bytes(&self, record: &Record<'_>, topic: &str) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        (!record.key.is_null() && self.key.write(&record.key, topic.as_bytes(), &mut out).is_ok())
            .then_some(out)
    }
}

impl PartWriter {
    /// Only the JSON formats have bytes for a null, and only if it has a schema.
    fn has_bytes(&self, content: &Content<'_>) -> bool {
        !content.is_null() || (matches!(self.format, Format::Json { .. }) && !self.is_absent_in_json(content))
    }

    fn is_absent_in_json(&self, content: &Content<'_>) -> bool {
        content.shape.is_schemaless || (self.format.passes_bytes() && content.shape.schema.kind == "bytes")
    }

    /// Returns the content's bytes if the format passes them through.
    fn own_bytes<'c>(&self, content: &'c Content<'_>) -> Option<&'c [u8]> {
        match &content.datum {
            Datum::Bytes(bytes) if self.format.passes_bytes() => Some(bytes),
            _ => None,
        }
    }

    fn write(
        &self,
        content: &Content<'_>,
        topic: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Option<SchemaId>, Unwritten> {
        let Content { shape, datum } = content;
        if let Some(bytes) = self.own_bytes(content) {
            out.extend_from_slice(bytes);
        } else if let Some(registered) = &self.registered {
            return registered.write(&shape.schema, datum, topic, out).map(Some);
        } else if self.format == Format::Raw && matches!(datum, Datum::Struct(_)) {
            datum.write_json(out);
        } else {
            self.format.write(datum, || shape.preamble(), out);
        }
        Ok(None)
    }
}
