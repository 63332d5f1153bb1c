//! Formats a parked event for `inbox list` and `inbox show`.

use outfall_core::text::{counted, printable};
use serde_json::{Value, json};

use super::store::{Detail, Gap, ParkedEvent};

pub fn as_text(event: &ParkedEvent, detail: Detail) -> String {
    let show = |bytes: &Option<Vec<u8>>| bytes.as_deref().map_or("(null)".into(), printable);
    let ParkedEvent { state, partition, offset, since, .. } = event;
    let topic = printable(event.topic.as_bytes());
    let key = show(&event.key);
    let id = show(&event.id);
    let mut lines =
        vec![format!("{state}  {topic} [{partition}] @{offset}  key={key}  id={id}  since {since}")];
    if let Some(cause) = &event.cause {
        lines.push(printable(cause.as_bytes()));
    }
    if let Some(Gap { first, last }) = event.gap {
        lines.push(format!("it waits for the numbers {first} to {last}"));
    }
    if state == "ready" {
        lines.push("it runs once a consumer gets to it".into());
    }
    if event.waiting > 0 {
        lines.push(format!("it blocks {}", counted(event.waiting as u64, "later event")));
    }
    for [name, value] in event.headers.as_chunks().0 {
        lines.push(format!("{}: {}", show(name), show(value)));
    }
    if detail == Detail::Full {
        lines.push(show(&event.value));
    }
    lines.join("\n  ") + "\n"
}

pub fn as_json(event: &ParkedEvent, detail: Detail) -> Value {
    let bytes_as_json =
        |bytes: &Option<Vec<u8>>| crate::ops::record_json::bytes(bytes.as_deref(), usize::MAX);
    let mut object = json!({
        "state": event.state,
        "topic": event.topic,
        "partition": event.partition,
        "offset": event.offset,
        "key": bytes_as_json(&event.key),
        "id": bytes_as_json(&event.id),
        "cause": event.cause,
        "since": event.since,
        "gap": event.gap.map(|gap| [gap.first, gap.last]),
        "waiting": event.waiting,
    });
    if detail == Detail::Full {
        object["headers"] =
            event.headers.chunks(2).map(|pair| Value::from_iter(pair.iter().map(bytes_as_json))).collect();
        object["value"] = bytes_as_json(&event.value);
    }
    object
}
