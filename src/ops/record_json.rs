//! Shows a Kafka record as JSON, for `--json` and for the console.

use serde_json::{Map, Value, json};

use crate::kafka::Record;

/// Shows bytes as a string. Bytes that are not UTF-8 become `{"hex": "..."}`. A value of more than `limit` bytes
/// is cut, and becomes `{"start": ..., "bytes": N}`.
pub fn bytes(bytes: Option<&[u8]>, limit: usize) -> Value {
    let Some(all) = bytes else { return Value::Null };
    let start = &all[..all.len().min(limit)];
    let shown = match str::from_utf8(start) {
        Ok(text) => json!(text),
        // The cut has split a character.
        Err(error) if error.error_len().is_none() && all.len() > limit => {
            json!(String::from_utf8_lossy(&start[..error.valid_up_to()]))
        }
        Err(_) => json!({ "hex": hex::encode(start) }),
    };
    if all.len() > limit { json!({ "start": shown, "bytes": all.len() }) } else { shown }
}

pub fn timestamp(record: &Record) -> Option<String> {
    Some(jiff::Timestamp::from_millisecond(record.timestamp_ms?).ok()?.to_string())
}

/// Shows a record as an object. `limit` applies to the key, to the value, and to each header. All headers together
/// may have four times as much.
pub fn record(record: &Record, schema_id: Option<u32>, limit: usize) -> Value {
    let Record { topic, partition, offset, key, value, headers, .. } = record;
    let mut room = limit.saturating_mul(4);
    let mut shown_headers = Map::new();
    for (name, value) in headers {
        let name = String::from_utf8_lossy(&name[..name.len().min(limit)]).into_owned();
        shown_headers.insert(name, bytes(value.as_deref(), limit.min(room)));
        room = room.saturating_sub(value.as_ref().map_or(0, Vec::len).min(limit));
    }
    let mut object = json!({
        "topic": topic,
        "partition": partition,
        "offset": offset,
        "timestamp": timestamp(record),
        "key": bytes(key.as_deref(), limit),
        "headers": shown_headers,
        "value": bytes(value.as_deref(), limit),
    });
    if let Some(id) = schema_id {
        object["schema_id"] = json!(id);
    }
    object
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
