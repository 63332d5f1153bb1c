//! Encodes an outbox row as a record, or as a dead letter.
//!
//! An encoder is built for one version of the table's columns, so column names are looked up once and not for
//! each row. A new encoder is built whenever the table is altered. So adding or dropping a column while rows are
//! in flight never makes an encoder read the wrong column.

mod chain;

use std::sync::Arc;

use super::config::OutboxConfig;
use super::contract::{ContractEvent, ContractUse, PayloadContracts};
use super::headers::HeaderEncoder;
use super::payload::PayloadEncoder;
use super::topic::TopicEncoder;
use super::transformed::OutboxTransforms;
use crate::capture::bad_row::{BadRow, Unwritten};
use crate::capture::cell::Cell;
use crate::capture::columns::{ColumnResolver, MissingColumn};
use crate::capture::derived::{Part, RegisteredWriter, SchemaId, SchemaIds};
use crate::capture::format::Format;
use crate::capture::headers::{Routing, header};
use crate::capture::metadata::{Metadata, MetadataColumn, Rules};
use crate::capture::path_columns::PathColumns;
use crate::capture::settings::DefaultTimestamp;
use crate::capture::table::filter::{BoundFilter, FilterMismatch};
use crate::capture::transform::SchemaHeaders;
use crate::capture::typed::{self, Schema};
use crate::event::{
    Batch, ColumnHistory, ColumnKind, DeadLetter, Entity, EventWriter, LetterKind, Position, Replay,
    TableShape, Value,
};
use crate::fault::Fault;
use crate::text::quoted;

/// An outbox's settings, resolved against one version of its table's columns.
#[derive(Debug)]
pub struct OutboxEncoder {
    source_index: usize,
    shape: Arc<TableShape>,
    /// Extends a row with the members that the settings name. The private methods take such an extended row.
    paths: PathColumns,
    /// An error if the types of this version's columns do not suit the filter.
    filter: Option<Result<BoundFilter, FilterMismatch>>,
    reject_if_set: Option<Cell>,
    topic: TopicEncoder,
    key: Option<Cell>,
    /// Set if a registry keeps the key's schema.
    registered_key: Option<RegisteredWriter>,
    payload: PayloadEncoder,
    partition: Option<Cell>,
    timestamp: Option<Cell>,
    default_timestamp: DefaultTimestamp,
    headers: HeaderEncoder,
    metadata: Option<MetadataColumn>,
    metadata_rules: Rules,
    contracts: Option<Arc<dyn PayloadContracts>>,
    /// `None` unless a transform does more than rename topics.
    transforms: Option<OutboxTransforms>,
}

impl OutboxEncoder {
    /// `source_index` is the outbox's index among the connector's sources. The error lists every column that
    /// the settings need and `shape` lacks.
    pub fn new(
        source_index: usize,
        outbox: &OutboxConfig,
        routing: &Routing,
        shape: &TableShape,
    ) -> Result<OutboxEncoder, Vec<MissingColumn>> {
        Self::with_history(source_index, outbox, routing, shape, None)
    }

    /// Like [`OutboxEncoder::new`], for a `shape` that may be older than the table. With a `history`, the
    /// settings can name columns that were renamed or added since.
    pub fn with_history(
        source_index: usize,
        outbox: &OutboxConfig,
        routing: &Routing,
        shape: &TableShape,
        history: Option<&ColumnHistory>,
    ) -> Result<OutboxEncoder, Vec<MissingColumn>> {
        let layout = &outbox.layout;
        let mut columns = ColumnResolver::new(&shape.columns, history, layout.types);
        let headers = HeaderEncoder::new(outbox, &mut columns);
        let topic = TopicEncoder::new(outbox, &mut columns);
        let key = outbox.key.as_ref().map(|key| columns.require_path("key", key, layout.key));
        let payload = PayloadEncoder::new(outbox, &shape.table, &mut columns);
        let partition = layout
            .partition
            .as_ref()
            .and_then(|name| columns.require_once_added("partition", name, Format::Raw));
        let timestamp = layout
            .timestamp
            .as_ref()
            .and_then(|name| columns.require_once_added("timestamp", name, Format::Raw));
        let metadata = columns.optional_path("metadata", outbox.metadata.as_ref(), Format::Raw);
        let reject_if_set =
            columns.optional_path("reject_if_set", outbox.reject_if_set.as_ref(), Format::Raw);
        let filter = outbox.filter.as_ref().map(|filter| {
            BoundFilter::for_inserts(filter, |name| {
                let index = columns.require("where", name, Format::Raw).index;
                Some((index, shape.columns.get(index)?))
            })
        });
        if !columns.missing.is_empty() {
            return Err(columns.missing);
        }
        let header_names = headers.configured_names().chain(outbox.transforms.header_names());
        let metadata_rules = Rules::new(routing, outbox.metadata_headers.clone(), header_names);
        let key_schema =
            || key.as_ref().map_or_else(Schema::default, |cell| cell.schema_alone().into_owned());
        Ok(OutboxEncoder {
            transforms: OutboxTransforms::new(outbox, key_schema),
            source_index,
            shape: Arc::new(shape.clone()),
            paths: columns.paths,
            filter,
            reject_if_set,
            topic,
            registered_key: key.as_ref().and_then(|key| {
                RegisteredWriter::new(key.format(), Part::Key, layout.schemas, layout.types.is_lossy)
            }),
            key,
            payload,
            partition,
            timestamp,
            default_timestamp: layout.default_timestamp,
            headers,
            metadata: metadata.map(|cell| MetadataColumn { cell, format: outbox.metadata_format }),
            metadata_rules,
            contracts: None,
        })
    }

    pub fn with_contracts(self, contracts: Option<Arc<dyn PayloadContracts>>) -> OutboxEncoder {
        OutboxEncoder { contracts, ..self }
    }

    pub fn with_schema_ids(mut self, ids: Arc<dyn SchemaIds>) -> OutboxEncoder {
        for writer in self.registered_key.iter_mut().chain(&mut self.payload.registered) {
            writer.ids = Some(ids.clone());
        }
        if let Some(transforms) = &mut self.transforms {
            transforms.output.use_schema_ids(&ids);
        }
        self
    }

    /// Lists the optional settings that `outbox` enables. Each comes with whether this version of the table
    /// has its column.
    pub fn optional_columns(
        &self,
        outbox: &OutboxConfig,
    ) -> impl Iterator<Item = (&'static str, bool)> + use<> {
        [
            outbox.event_type.as_ref().map(|_| (header::TYPE, self.headers.event_type.is_some())),
            outbox.sequence.as_ref().map(|_| (header::SEQUENCE, self.headers.sequence.is_some())),
            outbox.metadata.as_ref().map(|_| ("metadata", self.metadata.is_some())),
        ]
        .into_iter()
        .flatten()
    }

    /// The outbox's index among the connector's sources.
    pub fn source_index(&self) -> usize {
        self.source_index
    }

    pub fn shape(&self) -> &Arc<TableShape> {
        &self.shape
    }

    /// The row's topic and key. This works for a bad row too: a part that cannot be encoded is `None`.
    pub fn entity(&self, row: &[Value<'_>]) -> Entity {
        self.paths.with_extended(row, |row, _| {
            let topic = self.topic_name(row);
            Entity { key: self.entity_key(row, topic.as_deref()), topic }
        })
    }

    fn entity_key(&self, row: &[Value<'_>], topic: Option<&str>) -> Option<Vec<u8>> {
        if let Some(transforms) = &self.transforms {
            return self.transformed_key(transforms, row);
        }
        if topic.is_none() && self.registered_key.is_some() {
            return None;
        }
        let cell = self.key.as_ref()?;
        let text = cell.text(row).ok().flatten()?;
        written_by(|out| {
            self.write_key(cell, Some(text), topic.unwrap_or_default().as_bytes(), out).map(drop)
        })
    }

    /// Whether the row is an event, or is left out by `where` or by a `Filter`.
    pub fn admits(&self, row: &[Value<'_>]) -> Result<bool, BadRow> {
        let is_selected = match &self.filter {
            None => true,
            Some(Ok(filter)) => filter.admits(row)?,
            Some(Err(_)) => {
                return Err(BadRow("`where` does not suit the types that its columns had".into()));
            }
        };
        Ok(is_selected && !self.is_filtered_out(row))
    }

    /// Why `where` cannot be evaluated on this version of the table.
    pub fn into_filter_mismatch(self) -> Option<FilterMismatch> {
        self.filter?.err()
    }

    /// Returns the id of the key's schema, if a registry keeps it.
    fn write_key(
        &self,
        cell: &Cell,
        text: Option<&[u8]>,
        topic: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<Option<SchemaId>, Unwritten> {
        let Some(writer) = &self.registered_key else {
            cell.write(text, out)?;
            return Ok(None);
        };
        let datum = cell.datum(text, cell.format().notation())?;
        writer.write(&cell.field.schema, &datum, topic, out).map(Some)
    }

    fn topic_name(&self, row: &[Value<'_>]) -> Option<String> {
        written_by(|out| self.topic.write(row, out)).map(|topic| String::from_utf8_lossy(&topic).into_owned())
    }

    /// The row's topic, id, key and payload, in that order, before any rewrite or format is applied, and with a whole
    /// column in place of each member. An SQL query can compute the same values from the table. A value that is NULL or
    /// unreadable is `None`.
    pub fn raw_values(&self, row: &[Value<'_>]) -> [Option<Vec<u8>>; 4] {
        let raw_bytes = |cell: &Cell| {
            let cell = self.paths.column_of(cell);
            let text = cell.text(row).ok().flatten()?;
            written_by(|out| cell.write_raw(text, out))
        };
        let topic = self.topic.with_whole_columns(row, &self.paths);
        [
            topic,
            self.id(row).map(Vec::from),
            self.key.as_ref().and_then(raw_bytes),
            raw_bytes(&self.payload.cell),
        ]
    }

    /// The index of the id column in a row.
    pub fn id_column(&self) -> usize {
        self.headers.id.index
    }

    /// The index of the payload column in a row.
    pub fn payload_column(&self) -> usize {
        self.paths.column_of(&self.payload.cell).index
    }

    /// The text of the row's id. `None` if it is NULL or was not sent.
    pub fn id<'a>(&self, row: &[Value<'a>]) -> Option<&'a [u8]> {
        self.headers.id.text(row).ok().flatten()
    }

    /// Copies the whole row into a dead letter. For `cause`, see [`DeadLetter::cause`].
    pub fn dead_letter(
        &self,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        cause: Option<String>,
    ) -> DeadLetter {
        let copy = |value: &Value<'_>| match value {
            Value::Text(text) => Some(text.to_vec()),
            Value::Null | Value::Unsent | Value::Omitted => None,
        };
        DeadLetter {
            kind: LetterKind::Event,
            position: position.to_string(),
            shape: self.shape.clone(),
            id: self.id(row).map(<[u8]>::to_vec),
            entity: self.entity(row),
            cells: row.iter().take(self.shape.columns.len()).map(copy).collect(),
            timestamp_ms,
            cause,
        }
    }

    /// The fault for a row that [`OutboxEncoder::write`] has rejected.
    pub fn bad_row_fault(&self, bad: &BadRow, row: &[Value<'_>], position: Position) -> Fault {
        let fix = "Outfall reads the event from the WAL or from a backfill's copy, so updating the row does not help. \
                   Change the [[outbox]] settings or the contract to accept it.";
        self.fault_with_fix(bad, row, position, fix)
    }

    /// The fault for a bad row, with the caller's own fix. The row may be truncated.
    pub fn fault_with_fix(&self, bad: &BadRow, row: &[Value<'_>], position: Position, fix: &str) -> Fault {
        bad.fault(&self.shape.table, self.id(row), position, fix)
    }

    /// Appends the row's event to `batch`. After an error, the batch has no entry for the row. The outer error means that
    /// the row waits for its schema, which does not make it a bad one.
    pub fn write(
        &self,
        row: &[Value<'_>],
        position: Position,
        commit_time_ms: i64,
        replay: Option<&Replay>,
        batch: &mut Batch,
    ) -> Result<Result<(), BadRow>, Fault> {
        let written = self.paths.with_extended(row, |row, failure| match failure {
            Some(BadRow(why)) => Err(Unwritten::Bad(BadRow(why.clone()))),
            None => self.write_event(row, position, commit_time_ms, replay, batch),
        });
        match written {
            Ok(()) => Ok(Ok(())),
            Err(Unwritten::Bad(bad)) => Ok(Err(bad)),
            Err(Unwritten::Waiting(fault)) => Err(fault.at_position(position)),
        }
    }

    fn write_event(
        &self,
        row: &[Value<'_>],
        position: Position,
        commit_time_ms: i64,
        replay: Option<&Replay>,
        batch: &mut Batch,
    ) -> Result<(), Unwritten> {
        if let Some(cell) = &self.reject_if_set
            && cell.text(row)?.is_some()
        {
            let why = format!("it has a value for {}, which `reject_if_set` names", quoted(&cell.name));
            return Err(BadRow(why).into());
        }
        let mut event = batch.start_event(self.source_index, position, commit_time_ms);
        event.timestamp(self.timestamp_ms(row)?.or(self.default_timestamp.timestamp_ms(commit_time_ms)));

        let schema_headers = match &self.transforms {
            Some(transforms) => {
                self.write_transformed(transforms, row, (position, commit_time_ms), replay, &mut event)?
            }
            None => self.write_directly(row, (position, commit_time_ms), replay, &mut event)?,
        };
        self.write_metadata_headers(row, replay, &mut event)?;
        schema_headers.write(&mut event);
        event.finish();
        Ok(())
    }

    /// Writes all but the headers that come from the metadata.
    fn write_directly(
        &self,
        row: &[Value<'_>],
        (position, commit_time_ms): (Position, i64),
        replay: Option<&Replay>,
        event: &mut EventWriter<'_>,
    ) -> Result<SchemaHeaders, Unwritten> {
        let replay_topic = replay.and_then(|replay| replay.topic.as_ref());
        let is_redirected = replay_topic.is_some();
        event.topic(|out| match replay_topic {
            Some(topic) => {
                out.extend_from_slice(topic.as_bytes());
                Ok(())
            }
            None => self.topic.write(row, out),
        })?;
        // The row's partition number applies only to the row's own topic.
        if let Some(partition) = self.partition(row)?
            && !is_redirected
        {
            event.partition(partition);
        }

        let payload = self.payload.cell.text(row)?;
        let has_subjects = self.registered_key.is_some() || self.payload.registered.is_some();
        let subject_topic = if has_subjects { event.written_topic().to_vec() } else { Vec::new() };
        let mut key_id = None;
        let mut value_id = None;
        if let Some(cell) = &self.key {
            let key = cell.text(row)?;
            if cell.has_bytes(key) {
                event.key(|out| self.write_key(cell, key, &subject_topic, out).map(|id| key_id = id))?;
            }
        }
        if self.payload.has_bytes(payload) {
            let (topic, original_topic) = self.covered_topics(row, event.written_topic(), is_redirected);
            match (&self.contracts, payload) {
                (Some(contracts), Some(text)) if topic.or(original_topic).is_some() => {
                    let mut decoded = Vec::new();
                    let is_copy = replay.is_some() || position.is_backfill();
                    let contract_event = ContractEvent {
                        topic,
                        original_topic,
                        event_type: self.event_type(row)?,
                        payload: self.payload_bytes(text, &mut decoded)?,
                        commit_time_ms: (!is_copy).then_some(commit_time_ms),
                    };
                    event.value(|out| match contracts.write(&contract_event, out)? {
                        ContractUse::Applied => Ok(()),
                        ContractUse::NotNeeded => {
                            self.payload.write(row, payload, &subject_topic, out).map(|id| value_id = id)
                        }
                    })?;
                }
                _ => event.value(|out| {
                    self.payload.write(row, payload, &subject_topic, out).map(|id| value_id = id)
                })?,
            }
        }

        self.headers.write(row, position, replay, event)?;
        Ok(SchemaHeaders { key: key_id, value: value_id })
    }

    fn write_metadata_headers(
        &self,
        row: &[Value<'_>],
        replay: Option<&Replay>,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        let mut buffer = Vec::new();
        let mut metadata = match &self.metadata {
            Some(column) => column.read(row, &mut buffer, &self.metadata_rules)?,
            None => Metadata::default(),
        };
        if let Some(key) = replay.and_then(|replay| replay.routing_key.as_ref()) {
            metadata.override_routing_key(key.as_bytes());
        }
        metadata.write_headers(&self.metadata_rules, |name, value| event.header(name, value));
        Ok(())
    }

    /// Returns [`ContractEvent::topic`] and [`ContractEvent::original_topic`] for a row that is published to `topic`.
    fn covered_topics(
        &self,
        row: &[Value<'_>],
        topic: &[u8],
        is_redirected: bool,
    ) -> (Option<&str>, Option<&str>) {
        let Some(contracts) = &self.contracts else { return (None, None) };
        let own_topic = if is_redirected { self.topic_name(row) } else { None };
        (
            contracts.covered_topic(topic),
            own_topic.and_then(|topic| contracts.covered_topic(topic.as_bytes())),
        )
    }

    fn event_type<'a>(&self, row: &[Value<'a>]) -> Result<Option<&'a [u8]>, BadRow> {
        self.headers.event_type.as_ref().map_or(Ok(None), |cell| cell.text(row))
    }

    /// The payload's own bytes. Those of a `bytea` column are decoded into `buffer`.
    fn payload_bytes<'a>(&self, text: &'a [u8], buffer: &'a mut Vec<u8>) -> Result<&'a [u8], BadRow> {
        if self.payload.cell.kind != ColumnKind::Bytea {
            return Ok(text);
        }
        self.payload.cell.write_raw(text, buffer)?;
        Ok(buffer)
    }

    fn partition(&self, row: &[Value<'_>]) -> Result<Option<i32>, BadRow> {
        let Some(cell) = &self.partition else { return Ok(None) };
        cell.parse(row, "a partition's number", |text| text.parse().ok().filter(|number| *number >= 0))
    }

    /// Reads the timestamp column, which holds either milliseconds since 1970 or a Postgres timestamp.
    fn timestamp_ms(&self, row: &[Value<'_>]) -> Result<Option<i64>, BadRow> {
        let Some(cell) = &self.timestamp else { return Ok(None) };
        cell.parse(row, "a time after 1970", |text| {
            let millis = match text.parse() {
                Ok(millis) => millis,
                Err(_) => i64::try_from(typed::instant_us(text)? / 1000).ok()?,
            };
            (millis > 0).then_some(millis)
        })
    }
}

/// Returns the bytes that `write` produces, or `None` if it fails.
fn written_by<E>(write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    write(&mut out).ok()?;
    Some(out)
}
