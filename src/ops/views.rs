//! Records and dead letters as JSON, for `--json` and for the console.

use serde_json::{Map, Value, json};

use crate::dead_letters::store::admin::{Stage, StoredLetter};
use crate::kafka::Record;

/// Bytes that are not UTF-8 become `{"hex": "..."}`, and more than `limit` of them `{"start": ..., "bytes": N}`.
pub fn bytes(bytes: Option<&[u8]>, limit: usize) -> Value {
    let Some(all) = bytes else { return Value::Null };
    let start = &all[..all.len().min(limit)];
    let shown = match str::from_utf8(start) {
        Ok(text) => json!(text),
        Err(error) if error.error_len().is_none() && all.len() > limit => {
            json!(String::from_utf8_lossy(&start[..error.valid_up_to()]))
        }
        Err(_) => json!({ "hex": hex::encode(start) }),
    };
    if all.len() > limit { json!({ "start": shown, "bytes": all.len() }) } else { shown }
}

pub fn time_of(record: &Record) -> Option<String> {
    Some(jiff::Timestamp::from_millisecond(record.timestamp_ms?).ok()?.to_string())
}

/// `limit` is on the key, on the value, and on all headers together.
pub fn record(record: &Record, schema_id: Option<u32>, limit: usize) -> Value {
    let Record { topic, partition, offset, key, value, headers, .. } = record;
    let share = limit / headers.len().max(1);
    let header = |(name, value): &(Vec<u8>, Option<Vec<u8>>)| {
        (String::from_utf8_lossy(&name[..name.len().min(limit)]).into_owned(), bytes(value.as_deref(), share))
    };
    let mut object = json!({
        "topic": topic,
        "partition": partition,
        "offset": offset,
        "timestamp": time_of(record),
        "key": bytes(key.as_deref(), limit),
        "headers": Map::from_iter(headers.iter().map(header)),
        "value": bytes(value.as_deref(), limit),
    });
    schema_id.inspect(|id| object["schema_id"] = json!(id));
    object
}

/// `limit` is on each value.
pub fn letter(
    StoredLetter { letter, bytes: size, stage, is_corrected }: &StoredLetter,
    limit: usize,
) -> Value {
    let cells = letter.shape.columns.iter().zip(&letter.cells);
    let row =
        Map::from_iter(cells.map(|(column, cell)| (column.name.clone(), bytes(cell.as_deref(), limit))));
    json!({
        "position": letter.position,
        "table": letter.shape.table.to_string(),
        "id": bytes(letter.id.as_deref(), limit),
        "topic": letter.entity.topic,
        "key": bytes(letter.entity.key.as_deref(), limit),
        "bytes": size,
        "state": if letter.cause.is_some() { "bad" } else { "held" },
        "cause": letter.cause,
        "retry_requested": *stage == (Stage::Waiting { is_requested: true }),
        "corrected": is_corrected,
        "row": (!row.is_empty()).then_some(row),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_value_is_cut_between_characters_and_says_so() {
        for (given, expected) in [
            ("abé".as_bytes(), json!({ "start": "ab", "bytes": 4 })),
            ("aé".as_bytes(), json!("aé")),
            (b"a\xc3", json!({ "hex": "61c3" })),
            (b"\xffabc", json!({ "start": { "hex": "ff6162" }, "bytes": 4 })),
        ] {
            assert_eq!(bytes(Some(given), 3), expected);
        }
    }
}
