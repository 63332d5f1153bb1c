//! Tests how outbox rows become records.

use super::config::OutboxConfig;
use super::encoder::OutboxEncoder;
use crate::capture::{MissingColumn, OptionalColumn, Routing, SourceTarget};
use crate::event::{Batch, Column, ColumnKind, Identifier, Position, TableShape, Value};
use crate::fault::Fault;

const NAMES: [&str; 6] = ["id", "aggregatetype", "aggregateid", "type", "payload", "metadata"];

fn outbox() -> OutboxConfig {
    OutboxConfig::with_defaults(SourceTarget::named(Identifier::new("public"), Identifier::new("outbox")))
}

/// An encoder for a table with the columns `names`, of which those in `bytea` have that type.
fn new_encoder(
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

fn write(encoder: &OutboxEncoder, row: &[Value<'_>], batch: &mut Batch) -> Result<(), Fault> {
    let position = Position::default();
    encoder.write(row, position, 5, None, batch)?.map_err(|bad| encoder.bad_row_fault(&bad, row, position))
}

fn encode(encoder: &OutboxEncoder, row: [Option<&str>; 6]) -> (Batch, Result<(), Fault>) {
    let row = row.map(|value| value.map_or(Value::Null, |text| Value::Text(text.as_bytes())));
    let mut batch = Batch::default();
    let result = write(encoder, &row, &mut batch);
    (batch, result)
}

#[test]
fn metadata_cannot_overwrite_what_a_column_or_the_bridge_supplies() {
    let mut outbox = outbox();
    outbox.headers =
        vec![("event-id".into(), OptionalColumn { name: Identifier::new("id"), required: true })];
    let metadata = r#"{"ID":"x","type":"x","position":"x","commit-time":"x","event-id":"x","replay-id":"x","sequence":9}"#;
    let row = [Some("7"), Some("order"), Some("k"), None, Some("{}"), Some(metadata)];
    let (batch, _) = encode(&new_encoder(&outbox, &NAMES, &[]).unwrap(), row);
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
    let encoder = new_encoder(&outbox(), &NAMES, &["aggregateid", "payload"]).unwrap();
    let (batch, _) = encode(&encoder, [Some("7"), Some("order"), Some(r"\x00ff"), None, Some(r"\x"), None]);
    let event = batch.events().next().unwrap();
    assert_eq!(
        (event.topic(), event.key(), event.value()),
        (&b"outbox.event.order"[..], Some(&[0, 255][..]), Some(&[][..]))
    );
    let (batch, _) = encode(&encoder, [Some("7"), Some("order"), None, None, None, None]);
    let event = batch.events().next().unwrap();
    assert_eq!((event.key(), event.value()), (None, None));
}

#[test]
fn a_bad_row_is_named_and_leaves_no_event() {
    let encoder = new_encoder(&outbox(), &NAMES, &[]).unwrap();
    for (kind, metadata, expected) in [
        (None, None, "\"aggregatetype\" is NULL"),
        (Some("a b"), None, "\"outbox.event.a b\""),
        (Some("ok"), Some("{\"card\": 4111"), "not valid JSON"),
    ] {
        let (batch, result) = encode(&encoder, [Some("7"), kind, Some("k"), None, Some("4111"), metadata]);
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("id \"7\" of public.outbox"), "{message}");
        assert!(!message.contains("4111") && batch.is_empty(), "{message}");
    }
}

#[test]
fn an_unsent_payload_is_never_a_tombstone() {
    let text = Value::Text(b"x");
    let row = [text, text, text, text, Value::Unsent, Value::Null];
    let result = write(&new_encoder(&outbox(), &NAMES, &[]).unwrap(), &row, &mut Batch::default());
    assert!(result.unwrap_err().cause.contains("did not send its column \"payload\""));
}

#[test]
fn optional_columns_must_exist_only_when_named() {
    let mut outbox = outbox();
    assert!(new_encoder(&outbox, &["id", "aggregatetype", "aggregateid", "payload"], &[]).is_ok());
    outbox.metadata.as_mut().unwrap().required = true;
    let missing = new_encoder(&outbox, &["id", "aggregatetype", "payload"], &[]).unwrap_err();
    assert_eq!(missing.iter().map(|missing| &*missing.setting).collect::<Vec<_>>(), ["key", "metadata"]);
}
