//! An outbox's settings, resolved against one version of its table's columns.
//!
//! Names are looked up once per version and not per row, and again whenever the table changes, so a
//! column that is added or dropped while rows are in flight shifts nothing.

use std::sync::Arc;

use super::config::{DefaultTimestamp, OutboxConfig};
use super::contract::{ContractLookup, PayloadContract};
use super::payload::Payload;
use crate::capture::bad_row::BadRow;
use crate::capture::cell::{Cell, Format};
use crate::capture::columns::{Columns, MissingColumn};
use crate::capture::headers::{Routing, header};
use crate::capture::metadata::{Format as MetadataFormat, Rules};
use crate::capture::pattern::Rewrite;
use crate::capture::template::{Template, check_topic_name};
use crate::capture::typed;
use crate::event::{
    Batch, ColumnHistory, ColumnKind, DeadLetter, Entity, EventWriter, Position, Replay, TableShape, Value,
};
use crate::fault::Fault;
use crate::text::quoted;

#[derive(Debug)]
pub struct OutboxEncoder {
    /// The outbox's place in the connector file.
    outbox: usize,
    shape: Arc<TableShape>,
    topic: Template,
    topic_columns: Vec<Cell>,
    rewrite: Option<Rewrite>,
    key: Cell,
    payload: Payload,
    partition: Option<Cell>,
    timestamp: Option<Cell>,
    default_timestamp: DefaultTimestamp,
    fixed_headers: Vec<(String, Vec<u8>)>,
    id: Cell,
    event_type: Option<Cell>,
    sequence: Option<Cell>,
    has_position: bool,
    has_commit_time: bool,
    column_headers: Vec<(String, Cell)>,
    metadata: Option<(Cell, MetadataFormat)>,
    rules: Rules,
    contracts: Option<Arc<dyn ContractLookup>>,
}

impl OutboxEncoder {
    pub fn new(
        index: usize,
        outbox: &OutboxConfig,
        routing: &Routing,
        shape: &TableShape,
    ) -> Result<OutboxEncoder, Vec<MissingColumn>> {
        Self::traced(index, outbox, routing, shape, None)
    }

    /// With a `lineage`, the settings may name columns as a later version of the table does.
    pub fn traced(
        index: usize,
        outbox: &OutboxConfig,
        routing: &Routing,
        shape: &TableShape,
        lineage: Option<&ColumnHistory>,
    ) -> Result<OutboxEncoder, Vec<MissingColumn>> {
        let layout = &outbox.layout;
        let mut columns = Columns { all: &shape.columns, lineage, types: layout.types, missing: Vec::new() };
        let id = columns.require("id", &outbox.id, layout.headers);
        let event_type = columns.optional(header::TYPE, outbox.event_type.as_ref(), layout.headers);
        let sequence = columns.optional(header::SEQUENCE, outbox.sequence.as_ref(), layout.headers);
        let column_headers = columns.placed("headers", &outbox.headers, layout.headers);
        let standard = [
            Some(header::ID),
            event_type.as_ref().map(|_| header::TYPE),
            sequence.as_ref().map(|_| header::SEQUENCE),
        ];
        let named = column_headers
            .iter()
            .map(|(name, _)| &**name)
            .chain(layout.fixed_headers.iter().map(|(name, _)| &**name));
        let has_commit_time = !layout.omits_position && named.clone().all(|name| name != header::COMMIT_TIME);
        let binding = OutboxEncoder {
            outbox: index,
            shape: Arc::new(shape.clone()),
            topic: outbox.topic.clone(),
            topic_columns: outbox
                .topic
                .columns()
                .iter()
                .map(|column| columns.require("topic", column, Format::Raw))
                .collect(),
            rewrite: outbox.rewrite.clone(),
            key: columns.require("key", &outbox.key, layout.key),
            payload: Payload::new(outbox, &shape.table, &mut columns),
            partition: layout
                .partition
                .as_ref()
                .and_then(|column| columns.require_once_added("partition", column, Format::Raw)),
            timestamp: layout
                .timestamp
                .as_ref()
                .and_then(|column| columns.require_once_added("timestamp", column, Format::Raw)),
            metadata: columns
                .optional("metadata", outbox.metadata.as_ref(), Format::Raw)
                .map(|cell| (cell, outbox.metadata_format)),
            rules: Rules::new(
                routing,
                outbox.metadata_headers.clone(),
                standard.into_iter().flatten().chain(named),
            ),
            fixed_headers: layout.headers.fix(&layout.fixed_headers),
            has_position: !layout.omits_position,
            has_commit_time,
            default_timestamp: layout.default_timestamp,
            id,
            event_type,
            sequence,
            column_headers,
            contracts: None,
        };
        if columns.missing.is_empty() { Ok(binding) } else { Err(columns.missing) }
    }

    pub fn with_contracts(self, contracts: Option<Arc<dyn ContractLookup>>) -> OutboxEncoder {
        OutboxEncoder { contracts, ..self }
    }

    /// The settings that `outbox` uses where their column exists, each with whether it does here.
    pub fn optional_columns(
        &self,
        outbox: &OutboxConfig,
    ) -> impl Iterator<Item = (&'static str, bool)> + use<> {
        [
            outbox.event_type.as_ref().map(|_| (header::TYPE, self.event_type.is_some())),
            outbox.sequence.as_ref().map(|_| (header::SEQUENCE, self.sequence.is_some())),
            outbox.metadata.as_ref().map(|_| ("metadata", self.metadata.is_some())),
        ]
        .into_iter()
        .flatten()
    }

    pub fn outbox(&self) -> usize {
        self.outbox
    }

    pub fn shape(&self) -> &Arc<TableShape> {
        &self.shape
    }

    pub fn entity(&self, row: &[Value<'_>]) -> Entity {
        let (mut topic, mut key) = (Vec::new(), Vec::new());
        let text = self.key.text(row).ok().flatten();
        Entity {
            topic: self
                .write_topic(row, &mut topic)
                .ok()
                .map(|()| String::from_utf8_lossy(&topic).into_owned()),
            key: text.and_then(|_| self.key.write(text, &mut key).ok()).map(|()| key),
        }
    }

    /// The row's topic, id, key and payload as SQL can make them, before any rewrite or format.
    pub fn stored(&self, row: &[Value<'_>]) -> [Option<Vec<u8>>; 4] {
        let bytes = |cell: &Cell| {
            let mut out = Vec::new();
            cell.write_stored(cell.text(row).ok()??, &mut out).ok().map(|()| out)
        };
        let mut topic = Vec::new();
        let topic = self.render_topic(row, &mut topic).ok().map(|()| topic);
        [topic, self.id(row).map(Vec::from), bytes(&self.key), bytes(&self.payload.cell)]
    }

    pub fn id_column(&self) -> usize {
        self.id.at
    }

    pub fn payload_column(&self) -> usize {
        self.payload.cell.at
    }

    pub fn id<'a>(&self, row: &[Value<'a>]) -> Option<&'a [u8]> {
        self.id.text(row).ok()?
    }

    /// The row, to be kept whole.
    pub fn dead_letter(
        &self,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        cause: Option<String>,
    ) -> DeadLetter {
        let cell = |value: &Value<'_>| if let Value::Text(text) = value { Some(text.to_vec()) } else { None };
        DeadLetter {
            position: position.to_string(),
            shape: self.shape.clone(),
            id: self.id(row).map(<[u8]>::to_vec),
            entity: self.entity(row),
            cells: row.iter().take(self.shape.columns.len()).map(cell).collect(),
            timestamp_ms,
            cause,
        }
    }

    /// The fault for a row that [`OutboxEncoder::write`] has refused.
    pub fn bad_row(&self, bad: &BadRow, row: &[Value<'_>], position: Position) -> Fault {
        self.fault(bad, row, position, "The event comes from the WAL, so updating the row does not help. Change the [[outbox]] settings or the contract to fit it.")
    }

    /// The fault for a bad `row`, of which the end may be missing.
    pub fn fault(&self, bad: &BadRow, row: &[Value<'_>], position: Position, fix: &str) -> Fault {
        bad.fault(&self.shape.table, self.id(row), position, fix)
    }

    /// Appends the row's event to `batch`. After an error the batch shows no part of it.
    pub fn write(
        &self,
        row: &[Value<'_>],
        position: Position,
        commit_time_ms: i64,
        replay: Option<&Replay>,
        batch: &mut Batch,
    ) -> Result<(), BadRow> {
        let mut event = batch.event(self.outbox, position, commit_time_ms);
        event.timestamp(self.timestamp_ms(row)?.or(self.default_timestamp.of(commit_time_ms)));
        let elsewhere = replay.and_then(|replay| replay.topic.as_ref());
        event.topic(|out| match elsewhere {
            Some(topic) => {
                out.extend_from_slice(topic.as_bytes());
                Ok(())
            }
            None => self.write_topic(row, out),
        })?;
        if let Some(partition) = self.partition(row)?.filter(|_| elsewhere.is_none()) {
            event.partition(partition);
        }
        let (key, payload) = (self.key.text(row)?, self.payload.cell.text(row)?);
        if self.key.shows(key) {
            event.key(|out| self.key.write(key, out))?;
        }
        if self.payload.shows(payload) {
            match self.contract(row, event.written_topic(), elsewhere.is_some())?.zip(payload) {
                Some((contract, text)) => event.value(|out| self.write_under(contract, text, out))?,
                None => event.value(|out| self.payload.write(row, payload, out))?,
            }
        }
        self.write_headers(row, position, replay, &mut event)?;
        event.finish();
        Ok(())
    }

    fn write_headers(
        &self,
        row: &[Value<'_>],
        position: Position,
        replay: Option<&Replay>,
        event: &mut EventWriter<'_>,
    ) -> Result<(), BadRow> {
        let write = |event: &mut EventWriter<'_>, name: &str, cell: &Cell| match cell.text(row)? {
            None if cell.is_raw() => Ok(()),
            text => event
                .header_with(name, cell.shows(text).then_some(|out: &mut _| cell.write_header(text, out))),
        };
        self.fixed_headers.iter().for_each(|(name, value)| event.header(name, value));
        write(event, header::ID, &self.id)?;
        for (name, cell) in [(header::TYPE, &self.event_type), (header::SEQUENCE, &self.sequence)] {
            cell.iter().try_for_each(|cell| write(event, name, cell))?;
        }
        if self.has_position {
            event.header(header::POSITION, &position.to_text());
        }
        if self.has_commit_time {
            event.commit_time_header(header::COMMIT_TIME);
        }
        self.column_headers.iter().try_for_each(|(name, cell)| write(event, name, cell))?;
        replay.inspect(|replay| event.header(header::REPLAY_ID, replay.id.as_bytes()));
        let mut decoded = Vec::new();
        let mut metadata = Cell::read_metadata(self.metadata.as_ref(), row, &mut decoded, &self.rules)?;
        if let Some(key) = replay.and_then(|replay| replay.routing_key.as_ref()) {
            metadata.reroute(key.as_bytes());
        }
        metadata.write_headers(&self.rules, |name, value| event.header(name, value));
        Ok(())
    }

    /// A replay to a topic that has no contract for it keeps to that of its own.
    fn contract(
        &self,
        row: &[Value<'_>],
        topic: &[u8],
        is_elsewhere: bool,
    ) -> Result<Option<&dyn PayloadContract>, BadRow> {
        let Some(contracts) = &self.contracts else { return Ok(None) };
        let event_type = self.event_type.as_ref().map(|cell| cell.text(row)).transpose()?.flatten();
        let own = || contracts.lookup(self.entity(row).topic?.as_bytes(), event_type);
        Ok(contracts.lookup(topic, event_type).or_else(|| is_elsewhere.then(own)?))
    }

    fn write_under(
        &self,
        contract: &dyn PayloadContract,
        text: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        let (mut bytes, is_bytea, start) =
            (Vec::new(), self.payload.cell.kind == ColumnKind::Bytea, out.len());
        if is_bytea {
            self.payload.cell.write_stored(text, &mut bytes)?;
        }
        contract.write(if is_bytea { &bytes } else { text }, out).map_err(|breach| {
            out.truncate(start);
            BadRow(format!("it breaks the contract of {contract}: {breach}"))
        })
    }

    fn partition(&self, row: &[Value<'_>]) -> Result<Option<i32>, BadRow> {
        parse(&self.partition, row, "a partition's number", |text| {
            text.parse().ok().filter(|number| *number >= 0)
        })
    }

    fn timestamp_ms(&self, row: &[Value<'_>]) -> Result<Option<i64>, BadRow> {
        let read =
            |text: &str| text.parse().ok().or_else(|| (typed::instant_us(text)? / 1000).try_into().ok());
        parse(&self.timestamp, row, "a time after 1970", |text| read(text).filter(|ms| *ms > 0))
    }

    fn render_topic(&self, row: &[Value<'_>], out: &mut Vec<u8>) -> Result<(), BadRow> {
        self.topic.render(out, |n| {
            let cell = &self.topic_columns[n];
            cell.text(row)?.ok_or_else(|| {
                BadRow(format!(
                    "its column {} is NULL, and the topic {} needs it",
                    quoted(&cell.name),
                    self.topic
                ))
            })
        })
    }

    fn write_topic(&self, row: &[Value<'_>], out: &mut Vec<u8>) -> Result<(), BadRow> {
        let start = out.len();
        self.render_topic(row, out)?;
        if let Some(rewrite) = &self.rewrite
            && let Some(topic) = rewrite.apply(&out[start..]).map_err(|why| BadRow(why.into()))?
        {
            out.splice(start.., topic);
        }
        let topic = &out[start..];
        check_topic_name(topic)
            .map_err(|rule| BadRow(format!("its topic would be {}, but {rule}", quoted(topic))))
    }
}

/// `None`: there is no such column, or it is NULL.
fn parse<T>(
    cell: &Option<Cell>,
    row: &[Value<'_>],
    wanted: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, BadRow> {
    let Some(cell) = cell else { return Ok(None) };
    let wrong = || BadRow(format!("its column {} is not {wanted}", quoted(&cell.name)));
    cell.text(row)?.map(|text| str::from_utf8(text).ok().and_then(read).ok_or_else(wrong)).transpose()
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::capture::outbox::config::OptionalColumn;
    use crate::event::{Column, Identifier};

    const NAMES: [&str; 6] = ["id", "aggregatetype", "aggregateid", "type", "payload", "metadata"];

    fn outbox() -> OutboxConfig {
        OutboxConfig::with_defaults(crate::capture::pattern::SourceTarget::named(
            Identifier::new("public"),
            Identifier::new("outbox"),
        ))
    }

    fn bind(
        outbox: &OutboxConfig,
        names: &[&str],
        bytea: &[&str],
    ) -> Result<OutboxEncoder, Vec<MissingColumn>> {
        let kind = |name| if bytea.contains(&name) { ColumnKind::Bytea } else { ColumnKind::Other };
        let columns: Vec<_> = names.iter().map(|&name| Column::new(name, kind(name))).collect();
        OutboxEncoder::new(
            0,
            outbox,
            &Routing::default(),
            &TableShape { oid: 1, table: crate::testing::table("outbox", 1).name, columns },
        )
    }

    fn write(binding: &OutboxEncoder, row: &[Value<'_>], batch: &mut Batch) -> Result<(), Fault> {
        let position = Position::default();
        binding.write(row, position, 5, None, batch).map_err(|bad| binding.bad_row(&bad, row, position))
    }

    fn capture(binding: &OutboxEncoder, row: [Option<&str>; 6]) -> (Batch, Result<(), Fault>) {
        let row = row.map(|value| value.map_or(Value::Null, |text| Value::Text(text.as_bytes())));
        let mut batch = Batch::default();
        let result = write(binding, &row, &mut batch);
        (batch, result)
    }

    #[test]
    fn metadata_cannot_overwrite_what_a_column_or_the_bridge_supplies() {
        let mut outbox = outbox();
        outbox.headers =
            vec![("event-id".into(), OptionalColumn { name: Identifier::new("id"), required: true })];
        let metadata = r#"{"ID":"x","type":"x","position":"x","commit-time":"x","event-id":"x","replay-id":"x","sequence":9}"#;
        let row = [Some("7"), Some("order"), Some("k"), None, Some("{}"), Some(metadata)];
        let (batch, _) = capture(&bind(&outbox, &NAMES, &[]).unwrap(), row);
        let headers: Vec<_> =
            batch.events().next().unwrap().headers().map(|(name, value)| (name, value.unwrap())).collect();
        let position = Position::default().to_text();
        let commit_time = batch.last_event().unwrap().commit_time_ms().to_string();
        let expected: [(&[u8], &[u8]); 5] = [
            (b"id", b"7"),
            (b"position", &position),
            (b"commit-time", commit_time.as_bytes()),
            (b"event-id", b"7"),
            (b"sequence", b"9"),
        ];
        assert_eq!(headers, expected);
    }

    #[test]
    fn bytea_travels_as_its_bytes_and_null_differs_from_empty() {
        let binding = bind(&outbox(), &NAMES, &["aggregateid", "payload"]).unwrap();
        let (batch, _) =
            capture(&binding, [Some("7"), Some("order"), Some(r"\x00ff"), None, Some(r"\x"), None]);
        let event = batch.events().next().unwrap();
        assert_eq!(
            (event.topic(), event.key(), event.value()),
            (&b"outbox.event.order"[..], Some(&[0, 255][..]), Some(&[][..]))
        );
        let (batch, _) = capture(&binding, [Some("7"), Some("order"), None, None, None, None]);
        let event = batch.events().next().unwrap();
        assert_eq!((event.key(), event.value()), (None, None));
    }

    #[test]
    fn a_bad_row_is_named_and_leaves_no_event() {
        let binding = bind(&outbox(), &NAMES, &[]).unwrap();
        for (kind, metadata, expected) in [
            (None, None, "\"aggregatetype\" is NULL"),
            (Some("a b"), None, "\"outbox.event.a b\""),
            (Some("ok"), Some("{\"card\": 4111"), "not valid JSON"),
        ] {
            let (batch, result) =
                capture(&binding, [Some("7"), kind, Some("k"), None, Some("4111"), metadata]);
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains("id \"7\" of public.outbox"), "{message}");
            assert!(!message.contains("4111") && batch.is_empty(), "{message}");
        }
    }

    #[test]
    fn an_unsent_payload_is_never_a_tombstone() {
        let text = Value::Text(b"x");
        let row = [text, text, text, text, Value::Unsent, Value::Null];
        let result = write(&bind(&outbox(), &NAMES, &[]).unwrap(), &row, &mut Batch::default());
        assert!(result.unwrap_err().cause.contains("did not send its column \"payload\""));
    }

    #[test]
    fn optional_columns_must_exist_only_when_named() {
        let mut outbox = outbox();
        assert!(bind(&outbox, &["id", "aggregatetype", "aggregateid", "payload"], &[]).is_ok());
        outbox.metadata.as_mut().unwrap().required = true;
        let missing = bind(&outbox, &["id", "aggregatetype", "payload"], &[]).unwrap_err();
        assert_eq!(missing.iter().map(|missing| &*missing.setting).collect::<Vec<_>>(), ["key", "metadata"]);
    }
}
