//! Reduces an event of Outfall's, or a record of Debezium's, to what a shadow compares.
//!
//! A key or a value whose schema a registry keeps is decoded, so that another schema and other data are separate
//! differences. The fields of a table's envelope that depend on the program or on the clock are left out.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use outfall_contract::Schema;
use outfall_core::capture::derived::{IdForm, IdKind, Part};
use outfall_core::capture::{EnvelopeField, header};
use outfall_core::event::Event;
use outfall_core::fault::Fault;
use outfall_core::text::printable;
use serde_json::value::RawValue;

use super::comparison::{Fingerprint, Hashes};
use crate::config::Connector;
use crate::kafka::Record;
use crate::registry::{self, DerivedSchemas, SchemaCache};

/// Debezium gives this header a new value at each start, so its value is not compared.
const RUN_HEADER: &str = "__debezium.context.runId";

/// The members of a JSON object, with the exact text of each.
type Members<'a> = BTreeMap<String, &'a RawValue>;

/// What an event and a record have in common.
struct Parts<'a> {
    topic: &'a [u8],
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

/// A key or a value, as JSON if it could be decoded.
#[derive(Default)]
struct Content<'a> {
    /// A hash of the schema.
    schema: Option<u64>,
    /// The schema's subject lacks it, and it would get whatever id the registry has for its text.
    has_unknown_id: bool,
    data: Option<Cow<'a, [u8]>>,
}

/// Decodes with the schemas in the registry, and with those of Outfall's that it lacks.
struct Decoder {
    form: IdForm,
    registered: SchemaCache,
    derived: DerivedSchemas,
    missing: HashMap<u32, Schema>,
    hasher: RandomState,
}

pub struct Fingerprinter<'a> {
    connector: &'a Connector,
    hasher: RandomState,
    /// `None` if the connector derives no schemas.
    decoder: Option<Decoder>,
    /// The fields of flat rows that always differ.
    varying_fields: HashSet<&'a str>,
    /// The headers whose values always differ, or are compared as a schema's id.
    varying_headers: HashSet<&'a [u8]>,
}

impl<'a> Fingerprinter<'a> {
    pub fn new(connector: &'a Connector) -> Result<Fingerprinter<'a>, Fault> {
        let mut varying_fields = HashSet::new();
        let mut varying_headers = HashSet::from([RUN_HEADER.as_bytes()]);
        let varying =
            |(name, field): &'a (String, EnvelopeField)| field.depends_on_writer().then_some(name.as_str());
        for table in connector.table_sections() {
            varying_fields.extend(table.flat.iter().flat_map(|flat| &flat.added_fields).filter_map(varying));
            varying_headers.extend(table.added_headers.iter().filter_map(varying).map(str::as_bytes));
        }
        let mut decoder = None;
        if let (Some(settings), Some(derived)) = (&connector.registry, &connector.derived_schemas) {
            let form = settings.id_form;
            varying_headers.extend([Part::Key, Part::Value].map(|part| form.kind.header(part).as_bytes()));
            let registered = SchemaCache::new(settings)?;
            decoder = Some(Decoder {
                form,
                registered,
                derived: derived.clone(),
                missing: HashMap::new(),
                hasher: RandomState::new(),
            });
        }
        Ok(Fingerprinter { connector, hasher: RandomState::new(), decoder, varying_fields, varying_headers })
    }

    /// This may block while it fetches a schema.
    pub fn of_event(&mut self, event: Event<'_>) -> Result<Fingerprint, Fault> {
        let parts = Parts {
            topic: event.topic(),
            key: event.key(),
            value: event.value(),
            headers: event.headers().collect(),
        };
        if self.connector.source(event.source_index()).outbox().is_some_and(|it| it.messages.copy.is_none()) {
            return self.of_outbox_row(&parts, event.header(header::ID).unwrap_or_default());
        }
        self.of_change(&parts, format!("{} at {}", printable(event.topic()), event.position().change_lsn))
    }

    /// Returns `None` for a record that cannot be the counterpart of any event.
    pub fn of_record(&mut self, record: &Record) -> Result<Option<Fingerprint>, Fault> {
        let parts = Parts {
            topic: record.topic.as_bytes(),
            key: record.key.as_deref(),
            value: record.value.as_deref(),
            headers: record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())).collect(),
        };
        let has_outbox = self.connector.outbox_sections().any(|it| it.messages.copy.is_none());
        let copies_messages = self.connector.messages.iter().any(|it| it.messages.copy.is_some());
        match record.header(header::ID).filter(|_| has_outbox) {
            Some(id) => self.of_outbox_row(&parts, id).map(Some),
            None if self.connector.has_tables() || copies_messages => {
                let label = format!("{} [{}] at offset {}", record.topic, record.partition, record.offset);
                self.of_change(&parts, label).map(Some)
            }
            None => Ok(None),
        }
    }

    fn of_outbox_row(&mut self, parts: &Parts<'_>, id: &[u8]) -> Result<Fingerprint, Fault> {
        let key = self.decode(parts, Part::Key)?;
        let value = self.decode(parts, Part::Value)?;
        let hashes = self.hashes(parts, &key, &value);
        Ok(Fingerprint {
            id: self.hasher.hash_one(id),
            is_unique: true,
            label: printable(id),
            hashes,
            has_unknown_partition: key.has_unknown_id,
        })
    }

    /// A change has no event id. It is known by its topic and its key, and in an envelope also by its LSN and operation.
    fn of_change(&mut self, parts: &Parts<'_>, label: String) -> Result<Fingerprint, Fault> {
        let key = self.decode(parts, Part::Key)?;
        let value = self.decode(parts, Part::Value)?;
        let mut hashes = self.hashes(parts, &key, &value);
        let mut origin = None;
        if let Some(mut fields) = value.data.as_deref().and_then(members) {
            let mut schema = None;
            if fields.len() == 2
                && fields.contains_key("schema")
                && let Some(payload) =
                    fields.get("payload").and_then(|payload| members(payload.get().as_bytes()))
            {
                schema = Some(fields["schema"].get());
                fields = payload;
            }
            let mut source = Members::new();
            if let Some(op) = fields.get("op").copied()
                && let Some(block) = fields.get("source").and_then(|block| members(block.get().as_bytes()))
                && let Some(lsn) = block.get("lsn").copied()
            {
                origin = Some((lsn.get(), op.get()));
                source = block;
                source.retain(|name, _| !depends_on_writer(&format!("source.{name}")));
                fields.retain(|name, _| name != "source" && !depends_on_writer(name));
            } else {
                fields.retain(|name, _| !self.varying_fields.contains(name.as_str()));
            }
            let texts = Vec::from_iter(fields.iter().chain(&source).map(|(name, text)| (name, text.get())));
            hashes.value = self.hasher.hash_one((schema, texts));
        }
        let id = self.hasher.hash_one((parts.topic, &key.data, origin));
        Ok(Fingerprint {
            id,
            is_unique: origin.is_some() && key.data.is_some(),
            label,
            hashes,
            has_unknown_partition: key.has_unknown_id,
        })
    }

    fn hashes(&self, parts: &Parts<'_>, key: &Content<'_>, value: &Content<'_>) -> Hashes {
        let headers = parts
            .headers
            .iter()
            .map(|(name, value)| (name, value.filter(|_| !self.varying_headers.contains(name))));
        Hashes {
            topic: self.hasher.hash_one(parts.topic),
            key: self.hasher.hash_one(&key.data),
            key_schema: key.schema,
            value: self.hasher.hash_one(&value.data),
            value_schema: value.schema,
            headers: self.hasher.hash_one(Vec::from_iter(headers)),
        }
    }

    fn decode<'p>(&mut self, parts: &Parts<'p>, part: Part) -> Result<Content<'p>, Fault> {
        let Some(bytes) = (if part == Part::Key { parts.key } else { parts.value }) else {
            return Ok(Content::default());
        };
        let decoded = match &mut self.decoder {
            Some(decoder) => decoder.decode(parts, part, bytes)?,
            None => None,
        };
        Ok(decoded.unwrap_or(Content { data: Some(bytes.into()), ..Content::default() }))
    }
}

impl Decoder {
    /// Returns `None` if `bytes` are in another format.
    fn decode(
        &mut self,
        parts: &Parts<'_>,
        part: Part,
        bytes: &[u8],
    ) -> Result<Option<Content<'static>>, Fault> {
        let header = |wanted: &str| parts.headers.iter().find(|(name, _)| *name == wanted.as_bytes())?.1;
        let Some((id, data)) = self.form.read(part, bytes, header) else { return Ok(None) };
        if !self.missing.contains_key(&id)
            && let Some(schema) = self.derived.missing_schema(id)
        {
            self.missing.insert(id, registry::parse_derived(&schema)?);
        }
        let content = |schema: &Schema, json: String, has_unknown_id| {
            // Apicurio's converter gives a text the id that it had in the first topic, so equal schemas can differ in id.
            let document = schema.document();
            let id = (!document.references.is_empty()).then_some(id);
            let hash = self.hasher.hash_one((&document.text, id));
            Content { schema: Some(hash), has_unknown_id, data: Some(json.into_bytes().into()) }
        };
        if let Some(schema) = self.missing.get(&id) {
            let has_unknown_id = self.form.kind != IdKind::ApicurioGlobal;
            return Ok(schema.decode(data).map(|json| content(schema, json.into_owned(), has_unknown_id)));
        }
        let subject = format!("{}-{}", String::from_utf8_lossy(parts.topic), part.name());
        Ok(self
            .registered
            .decode_part(&subject, part, bytes, header)?
            .map(|found| content(&found.schema, found.json, false)))
    }
}

fn members(json: &[u8]) -> Option<Members<'_>> {
    serde_json::from_slice(json).ok()
}

fn depends_on_writer(path: &str) -> bool {
    EnvelopeField::parse(path).is_some_and(EnvelopeField::depends_on_writer)
}
