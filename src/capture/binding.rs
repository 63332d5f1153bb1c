//! An outbox's settings, resolved against one version of its table's columns.
//!
//! Names are looked up once per version and not per row, and again whenever the table changes, so a
//! column that is added or dropped while rows are in flight shifts nothing.

use std::sync::Arc;

use super::metadata::{self, Format, Metadata, Rules};
use super::outbox::header;
use super::{OptionalColumn, Outbox, Routing, Template, check_topic_name};
use crate::contract::Contracts;
use crate::event::text::quoted;
use crate::event::{
    Batch, Code, Column, ColumnKind, Entity, Fault, Identifier, Letter, Position, Replay, Shape, Value,
};

#[derive(Debug)]
pub struct Binding {
    /// The outbox's place in the connector file.
    outbox: usize,
    shape: Arc<Shape>,
    topic: Template,
    topic_columns: Vec<usize>,
    key: usize,
    payload: usize,
    id: usize,
    /// `id`, `type` and `sequence`, where the table has them.
    standard_headers: Vec<(&'static str, usize)>,
    column_headers: Vec<(String, usize)>,
    metadata: Option<(usize, Format)>,
    rules: Rules,
    contracts: Contracts,
}

/// A setting names a column that the table lacks.
#[derive(Debug, PartialEq, Eq)]
pub struct MissingColumn {
    pub setting: String,
    pub column: Identifier,
}

/// Why a row cannot be published. It names no value but the topic.
#[derive(Debug, PartialEq, Eq)]
pub struct BadRow(pub String);

impl BadRow {
    pub fn fault(
        &self,
        table: &dyn std::fmt::Display,
        id: Option<&[u8]>,
        position: Position,
        fix: &str,
    ) -> Fault {
        let row = id.map_or("a row".to_owned(), |id| format!("the row with id {}", quoted(id)));
        let cause = format!("{row} of {table}, at position {position}, cannot be published: {}", self.0);
        Fault::new(Code::BadEvent, cause, fix).or_set_aside(position)
    }
}

struct Resolver<'a> {
    columns: &'a [Column],
    missing: Vec<MissingColumn>,
}

impl Resolver<'_> {
    fn find(&self, column: &Identifier) -> Option<usize> {
        column.find(self.columns.iter().map(|column| &*column.name))
    }

    fn required(&mut self, setting: &str, column: &Identifier) -> usize {
        self.find(column).unwrap_or_else(|| {
            self.missing.push(MissingColumn { setting: setting.to_owned(), column: column.clone() });
            0
        })
    }

    fn optional(&mut self, setting: &str, column: &OptionalColumn) -> Option<usize> {
        if column.required { Some(self.required(setting, &column.name)) } else { self.find(&column.name) }
    }
}

impl Binding {
    pub fn new(
        index: usize,
        outbox: &Outbox,
        routing: &Routing,
        shape: &Shape,
    ) -> Result<Binding, Vec<MissingColumn>> {
        let mut resolver = Resolver { columns: &shape.columns, missing: Vec::new() };
        let id = resolver.required("id", &outbox.id);
        let mut standard_headers = vec![(header::ID, id)];
        for (name, column) in [(header::TYPE, &outbox.event_type), (header::SEQUENCE, &outbox.sequence)] {
            standard_headers.extend(resolver.optional(name, column).map(|at| (name, at)));
        }
        let column_headers: Vec<_> = (outbox.headers.iter())
            .map(|(name, column)| (name.clone(), resolver.required(&format!("headers.{name}"), column)))
            .collect();
        let supplied = standard_headers
            .iter()
            .map(|(name, _)| *name)
            .chain(column_headers.iter().map(|(name, _)| &**name));
        let binding = Binding {
            outbox: index,
            shape: Arc::new(shape.clone()),
            topic: outbox.topic.clone(),
            topic_columns: outbox
                .topic
                .columns()
                .iter()
                .map(|column| resolver.required("topic", column))
                .collect(),
            key: resolver.required("key", &outbox.key),
            payload: resolver.required("payload", &outbox.payload),
            id,
            metadata: resolver.optional("metadata", &outbox.metadata).map(|at| (at, outbox.metadata_format)),
            rules: Rules::new(routing, outbox.metadata_headers.clone(), supplied),
            standard_headers,
            column_headers,
            contracts: Contracts::default(),
        };
        if resolver.missing.is_empty() { Ok(binding) } else { Err(resolver.missing) }
    }

    pub fn under(self, contracts: &Contracts) -> Binding {
        Binding { contracts: contracts.clone(), ..self }
    }

    pub fn outbox(&self) -> usize {
        self.outbox
    }

    pub fn shape(&self) -> &Arc<Shape> {
        &self.shape
    }

    pub fn entity(&self, row: &[Value<'_>]) -> Entity {
        let (mut topic, mut key) = (Vec::new(), Vec::new());
        Entity {
            topic: self
                .write_topic(row, &mut topic)
                .ok()
                .map(|()| String::from_utf8_lossy(&topic).into_owned()),
            key: self
                .text(row, self.key)
                .ok()
                .flatten()
                .and_then(|text| self.write_bytes(self.key, text, &mut key).ok())
                .map(|()| key),
        }
    }

    /// The row, to be kept whole.
    pub fn letter(
        &self,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        cause: Option<String>,
    ) -> Letter {
        let text = |at| self.text(row, at).ok().flatten();
        Letter {
            position: position.to_string(),
            shape: self.shape.clone(),
            id: text(self.id).map(<[u8]>::to_vec),
            entity: self.entity(row),
            cells: (0..row.len().min(self.shape.columns.len()))
                .map(|at| text(at).map(<[u8]>::to_vec))
                .collect(),
            timestamp_ms,
            cause,
        }
    }

    /// The fault for a row that [`Binding::write`] has refused.
    pub fn bad_row(&self, bad: &BadRow, row: &[Value<'_>], position: Position) -> Fault {
        self.fault(bad, row, position, "The event comes from the WAL, so updating the row does not help. Change the [[outbox]] settings or the contract to fit it.")
    }

    /// The fault for a bad `row`, of which the end may be missing.
    pub fn fault(&self, bad: &BadRow, row: &[Value<'_>], position: Position, fix: &str) -> Fault {
        bad.fault(&self.shape.table, self.text(row, self.id).ok().flatten(), position, fix)
    }

    /// Appends the row's event to `batch`. After an error the batch shows no part of it.
    pub fn write(
        &self,
        row: &[Value<'_>],
        position: Position,
        timestamp_ms: i64,
        replay: Option<&Replay>,
        batch: &mut Batch,
    ) -> Result<(), BadRow> {
        let mut event = batch.event(self.outbox, position, timestamp_ms);
        event.topic(|out| match replay.and_then(|replay| replay.topic.as_ref()) {
            Some(topic) => {
                out.extend_from_slice(topic.as_bytes());
                Ok(())
            }
            None => self.write_topic(row, out),
        })?;
        if let Some(key) = self.text(row, self.key)? {
            event.key(|out| self.write_bytes(self.key, key, out))?;
        }
        if let Some(payload) = self.text(row, self.payload)? {
            event.value(|out| self.write_payload(row, payload, replay, out))?;
        }
        for (name, at) in &self.standard_headers {
            if let Some(value) = self.text(row, *at)? {
                event.header(name, value);
            }
        }
        event.header(header::POSITION, &position.to_text());
        for (name, at) in &self.column_headers {
            if let Some(value) = self.text(row, *at)? {
                event.header(name, value);
            }
        }
        replay.inspect(|replay| event.header(header::REPLAY_ID, replay.id.as_bytes()));
        let mut decoded = Vec::new();
        let mut metadata = self.read_metadata(row, &mut decoded)?;
        if let Some(key) = replay.and_then(|replay| replay.routing_key.as_ref()) {
            metadata.reroute(key.as_bytes());
        }
        metadata.write_headers(&self.rules, |name, value| event.header(name, value));
        event.finish();
        Ok(())
    }

    /// A replay to a topic that has no contract for it keeps to that of its own.
    fn write_payload(
        &self,
        row: &[Value<'_>],
        text: &[u8],
        replay: Option<&Replay>,
        out: &mut Vec<u8>,
    ) -> Result<(), BadRow> {
        if self.contracts.0.is_empty() {
            return self.write_bytes(self.payload, text, out);
        }
        let type_column = self.standard_headers.iter().find(|(name, _)| *name == header::TYPE);
        let (event_type, start) =
            (type_column.map(|(_, at)| self.text(row, *at)).transpose()?.flatten(), out.len());
        let contract =
            self.write_topic(row, out).ok().and_then(|()| self.contracts.find(&out[start..], event_type));
        out.truncate(start);
        let elsewhere =
            replay.and_then(|replay| self.contracts.find(replay.topic.as_ref()?.as_bytes(), event_type));
        let Some(contract) = elsewhere.or(contract) else { return self.write_bytes(self.payload, text, out) };
        let (mut bytes, is_bytea) = (Vec::new(), self.shape.columns[self.payload].kind == ColumnKind::Bytea);
        if is_bytea {
            self.write_bytes(self.payload, text, &mut bytes)?;
        }
        contract.write(if is_bytea { &bytes } else { text }, out).map_err(|breach| {
            out.truncate(start);
            BadRow(format!("it breaks the contract of {contract}: {breach}"))
        })
    }

    fn read_metadata<'a>(&self, row: &[Value<'a>], decoded: &'a mut Vec<u8>) -> Result<Metadata<'a>, BadRow> {
        let Some((at, format)) = self.metadata else { return Ok(Metadata::default()) };
        let Some(mut text) = self.text(row, at)? else { return Ok(Metadata::default()) };
        let column = &self.shape.columns[at];
        if column.kind == ColumnKind::Bytea {
            self.write_bytes(at, text, decoded)?;
            text = decoded;
        }
        metadata::read(text, format, column.kind == ColumnKind::Json, &self.rules)
            .map_err(|why| BadRow(format!("its metadata column {} {why}", quoted(&column.name))))
    }

    fn text<'a>(&self, row: &[Value<'a>], at: usize) -> Result<Option<&'a [u8]>, BadRow> {
        match row.get(at) {
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(Value::Null) => Ok(None),
            Some(Value::Unsent) | None => Err(BadRow(format!(
                "Postgres did not send its column {}",
                quoted(&self.shape.columns[at].name)
            ))),
        }
    }

    fn write_topic(&self, row: &[Value<'_>], out: &mut Vec<u8>) -> Result<(), BadRow> {
        let start = out.len();
        self.topic.render(out, |n| {
            let at = self.topic_columns[n];
            self.text(row, at)?.ok_or_else(|| {
                BadRow(format!(
                    "its column {} is NULL, and the topic {} needs it",
                    quoted(&self.shape.columns[at].name),
                    self.topic
                ))
            })
        })?;
        let topic = &out[start..];
        check_topic_name(topic)
            .map_err(|rule| BadRow(format!("its topic would be {}, but {rule}", quoted(topic))))
    }

    /// A value as it is, or for bytea the bytes that its hex text stands for.
    fn write_bytes(&self, at: usize, text: &[u8], out: &mut Vec<u8>) -> Result<(), BadRow> {
        let column = &self.shape.columns[at];
        if column.kind != ColumnKind::Bytea {
            out.extend_from_slice(text);
            return Ok(());
        }
        let not_hex =
            || BadRow(format!("Postgres did not send its bytea column {} as hex", quoted(&column.name)));
        let digits = text.strip_prefix(b"\\x").ok_or_else(not_hex)?;
        let start = out.len();
        out.resize(start + digits.len() / 2, 0);
        hex::decode_to_slice(digits, &mut out[start..]).map_err(|_| not_hex())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::Sieve;

    const NAMES: [&str; 6] = ["id", "aggregatetype", "aggregateid", "type", "payload", "metadata"];

    fn outbox() -> Outbox {
        Outbox::with_defaults(Identifier::new("public"), Identifier::new("outbox"))
    }

    fn bind(outbox: &Outbox, names: &[&str], bytea: &[&str]) -> Result<Binding, Vec<MissingColumn>> {
        let kind = |name| if bytea.contains(&name) { ColumnKind::Bytea } else { ColumnKind::Other };
        let columns: Vec<_> =
            names.iter().map(|&name| Column { name: name.into(), kind: kind(name) }).collect();
        Binding::new(
            0,
            outbox,
            &Routing::default(),
            &Shape { oid: 1, table: crate::testing::table("outbox", 1).name, columns },
        )
    }

    fn capture(binding: &Binding, row: [Option<&str>; 6]) -> (Batch, Result<(), Fault>) {
        let row = row.map(|value| value.map_or(Value::Null, |text| Value::Text(text.as_bytes())));
        let mut batch = Batch::default();
        let result = Sieve::default().admit(binding, &row, Position::default(), 5, &mut batch);
        (batch, result)
    }

    #[test]
    fn metadata_cannot_overwrite_what_a_column_or_the_bridge_supplies() {
        let mut outbox = outbox();
        outbox.headers = vec![("event-id".into(), Identifier::new("id"))];
        let metadata = r#"{"ID":"x","type":"x","position":"x","event-id":"x","replay-id":"x","sequence":9}"#;
        let row = [Some("7"), Some("order"), Some("k"), None, Some("{}"), Some(metadata)];
        let (batch, _) = capture(&bind(&outbox, &NAMES, &[]).unwrap(), row);
        let headers: Vec<_> = batch.events().next().unwrap().headers().collect();
        let position = Position::default().to_text();
        let expected: [(&[u8], &[u8]); 4] =
            [(b"id", b"7"), (b"position", &position), (b"event-id", b"7"), (b"sequence", b"9")];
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
        let result = Sieve::default().admit(
            &bind(&outbox(), &NAMES, &[]).unwrap(),
            &row,
            Position::default(),
            5,
            &mut Batch::default(),
        );
        assert!(result.unwrap_err().cause.contains("did not send its column \"payload\""));
    }

    #[test]
    fn optional_columns_must_exist_only_when_named() {
        let mut outbox = outbox();
        assert!(bind(&outbox, &["id", "aggregatetype", "aggregateid", "payload"], &[]).is_ok());
        outbox.metadata.required = true;
        let missing = bind(&outbox, &["id", "aggregatetype", "payload"], &[]).unwrap_err();
        assert_eq!(missing.iter().map(|missing| &*missing.setting).collect::<Vec<_>>(), ["key", "metadata"]);
    }
}
