//! Words the fault for a change or a snapshot's row that cannot be published. The fault names the row by its key, and
//! never shows the value of a withheld or masked column.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::struct_columns::{StructColumn, StructColumns};
use crate::event::{Position, Value};
use crate::fault::{Code, Fault};
use crate::text::{printable, quoted};

pub(super) fn fault(
    table: &dyn Display,
    key: Option<String>,
    why: &str,
    position: Position,
    fix: &str,
) -> Fault {
    let row = key.map_or(String::new(), |key| format!(" in the row with the key {key},"));
    let cause = format!("a change of {table},{row}{}{why}", before_reason(position));
    Fault::new(Code::BadEvent, cause, fix).at_position(position)
}

fn before_reason(position: Position) -> String {
    format!(" at position {position}, cannot be published: ")
}

/// Returns why the row of `fault` cannot be published, without the words that name the row.
pub fn reason(fault: &Fault) -> &str {
    let parts = fault.position.and_then(|position| fault.cause.split_once(&before_reason(position)));
    parts.map_or(&fault.cause, |(_, why)| why)
}

/// Adds the setting that would let the connector continue to the fault's fix.
pub fn offering_dead_letter(fault: Fault) -> Fault {
    let fix = format!(
        "{} Or set `on_error = \"dead-letter\"` in the [[table]] section, which holds back only this row.",
        fault.fix
    );
    Fault { fix, ..fault }
}

/// The fault for a table's record that Kafka refuses. `key` is the record's key, if a message may show it.
pub fn refused_record_fault(
    table: &dyn Display,
    key: Option<&[u8]>,
    why: &str,
    position: Position,
    fix: &str,
) -> Fault {
    let shown = key.map(|key| {
        let text = quoted(key_payload(key).unwrap_or(key));
        // A JSON object has quotes of its own.
        if text.starts_with("\"{") { text[1..text.len() - 1].to_owned() } else { text }
    });
    fault(table, shown, why, position, fix)
}

/// Returns the payload of a JSON key that includes its schema.
pub fn key_payload(key: &[u8]) -> Option<&[u8]> {
    #[derive(Deserialize)]
    struct WithSchema<'a> {
        #[serde(borrow, rename = "schema")]
        _schema: &'a RawValue,
        #[serde(borrow)]
        payload: &'a RawValue,
    }
    if !key.starts_with(br#"{"schema":{"type":"struct""#) {
        return None;
    }
    Some(serde_json::from_slice::<WithSchema<'_>>(key).ok()?.payload.get().as_bytes())
}

/// Returns a text such as `(region = "eu", id = "7")`, or `None` if there is no key or no row.
pub(super) fn describe_key(key: &StructColumns, row: &[Value<'_>]) -> Option<String> {
    let describe = |column: &StructColumn| {
        let value = match row.get(column.cell.index)? {
            _ if column.is_protected => "<hidden>".to_owned(),
            Value::Text(text) => quoted(text),
            Value::Null => "NULL".to_owned(),
            Value::Unsent | Value::Omitted => "<unknown>".to_owned(),
        };
        Some(format!("{} = {value}", printable(column.cell.name.as_bytes())))
    };
    let columns = key.iter().map(describe).collect::<Option<Vec<_>>>()?;
    (!columns.is_empty()).then(|| format!("({})", columns.join(", ")))
}
