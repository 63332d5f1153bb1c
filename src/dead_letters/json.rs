//! Shows a dead letter as JSON, for `--json` and for the console.

use outfall_core::event::LetterKind;
use serde_json::{Map, Value, json};

use super::store::admin::{Stage, StoredDeadLetter};
use crate::ops::record_json::bytes;

/// Returns the dead letter as an object. Each value in it is cut to `limit` bytes.
pub fn dead_letter(stored: &StoredDeadLetter, limit: usize) -> Value {
    let dead_letter = &stored.letter;
    let mut row = Map::new();
    for (column, cell) in dead_letter.shape.columns.iter().zip(&dead_letter.cells) {
        row.insert(column.name.clone(), bytes(cell.as_deref(), limit));
    }
    let size = stored.bytes;
    let is_retry_requested = stored.stage == Stage::Waiting { is_requested: true };
    let is_corrected = stored.is_corrected;
    json!({
        "position": dead_letter.position,
        "kind": if dead_letter.kind == LetterKind::Row { "row" } else { "event" },
        "table": dead_letter.shape.table.to_string(),
        "id": bytes(dead_letter.id.as_deref(), limit),
        "topic": dead_letter.entity.topic,
        "key": bytes(dead_letter.entity.key.as_deref(), limit),
        "bytes": size,
        "state": if dead_letter.cause.is_some() { "bad" } else { "held" },
        "cause": dead_letter.cause,
        "retry_requested": is_retry_requested,
        "corrected": is_corrected,
        "row": if row.is_empty() { None } else { Some(row) },
    })
}
