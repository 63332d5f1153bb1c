//! Reads the rows that users insert into Debezium's signal table, and turns them into resyncs.
//!
//! A row has an id, a type and JSON data, in that order. As in Debezium, a bad signal causes only a warning.

use outfall_core::capture::Pattern;
use outfall_core::event::{TableName, Value};
use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use serde::Deserialize;

use super::requests::{self, Action};
use crate::backfill::{conditions, select_statement};
use crate::postgres::{Session, schema};

const MAX_DATA_BYTES: usize = 1 << 20;

/// A signal that starts or stops the resyncs of some tables.
pub struct TableSignal {
    pub is_stop: bool,
    tables: Vec<Pattern>,
    /// Each SQL condition, with the tables that it is for. The first that matches applies.
    conditions: Vec<(Option<Pattern>, String)>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Data {
    data_collections: Vec<String>,
    additional_conditions: Vec<Condition>,
    /// The older form, which applies to every table.
    additional_condition: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Condition {
    data_collection: String,
    filter: String,
}

impl TableSignal {
    /// Returns `None` for a row that Debezium writes for itself. An error is a clause that can follow "because".
    pub fn read(row: &[Value<'_>]) -> Result<Option<TableSignal>, String> {
        let text = |index| match row.get(index) {
            Some(Value::Text(text)) => Some(text.trim_ascii()),
            _ => None,
        };
        let is_stop = match text(1).unwrap_or_default() {
            b"execute-snapshot" => false,
            b"stop-snapshot" => true,
            b"snapshot-window-open" | b"snapshot-window-close" => return Ok(None),
            other => {
                return Err(format!(
                    "its type is {}, and not execute-snapshot or stop-snapshot",
                    quoted(other)
                ));
            }
        };
        let data = match text(2).filter(|data| !data.is_empty()) {
            Some(data) if data.len() > MAX_DATA_BYTES => return Err("its data is larger than 1 MiB".into()),
            Some(data) => serde_json::from_slice(data)
                .map_err(|_| r#"its data is not like {"data-collections": ["public.orders"]}"#)?,
            None => Data::default(),
        };
        // Debezium wants a name with capitals or dots in double quotes.
        let pattern = |name: &String| {
            Pattern::case_insensitive(&name.trim().replace('"', ""))
                .map_err(|_| format!("{} is not a regular expression", quoted(name)))
        };
        let mut conditions = Vec::new();
        for Condition { data_collection, filter } in data.additional_conditions {
            conditions.push((Some(pattern(&data_collection)?), filter));
        }
        conditions.extend(data.additional_condition.map(|filter| (None, filter)));
        let tables = data.data_collections.iter().map(pattern).collect::<Result<_, _>>()?;
        Ok(Some(TableSignal { is_stop, tables, conditions }))
    }

    /// A `stop-snapshot` that names no table is about all of them.
    pub fn is_about(&self, table: &TableName) -> bool {
        (self.is_stop && self.tables.is_empty())
            || self.tables.iter().any(|pattern| pattern.matches_table(table))
    }

    pub fn condition_for(&self, table: &TableName) -> Option<&str> {
        let found = self
            .conditions
            .iter()
            .find(|(tables, _)| tables.as_ref().is_none_or(|it| it.matches_table(table)));
        found.map(|(_, condition)| condition_of(condition)).filter(|condition| !condition.is_empty())
    }
}

/// The filter of a blocking snapshot is a whole query, of which only the condition is used.
fn condition_of(filter: &str) -> &str {
    select_statement::table_and_condition(filter)
        .map_or(filter.trim(), |(_, condition)| condition.unwrap_or_default())
}

/// Stores a condition as `outfall resync --where` does, because it may quote a value that no checkpoint may hold. Returns the
/// id of that request.
pub async fn store_condition(
    session: &Session,
    slot: &str,
    (oid, table): (u32, &TableName),
    condition: &str,
) -> Result<u64, Fault> {
    conditions::check(session, table, Some(condition), "the signal").await?;
    schema::SIGNALLED_RESYNCS.ensure(session).await?;
    requests::store(session, slot, (oid, Action::Resync, Some(condition)), None, "SELECT NULL").await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(kind: &str, data: &str) -> Result<Option<TableSignal>, String> {
        TableSignal::read(&["1", kind, data].map(|text| Value::Text(text.as_bytes())))
    }

    #[test]
    fn a_signal_names_its_tables_and_their_conditions() {
        let table = |name: &str| TableName { schema: "public".into(), name: name.into() };
        let data = r#"{"type": "blocking", "data-collections": ["\"public\".\"Orders\"", "public.line.*"],
            "additional-conditions": [{"data-collection": "public.lines", "filter": "SELECT * FROM public.lines WHERE id > 5"}]}"#;
        let signal = read("execute-snapshot", data).unwrap().unwrap();
        assert!(
            signal.is_about(&table("Orders"))
                && signal.is_about(&table("lines"))
                && !signal.is_about(&table("users"))
        );
        assert_eq!(
            (signal.condition_for(&table("lines")), signal.condition_for(&table("Orders"))),
            (Some("id > 5"), None)
        );
        assert!(read("stop-snapshot", "").unwrap().unwrap().is_about(&table("users")));
        assert!(!read("execute-snapshot", "{}").unwrap().unwrap().is_about(&table("users")));
        assert!(read("snapshot-window-open", "x").unwrap().is_none());
        for (kind, data) in [
            ("log", "{}"),
            ("execute-snapshot", "[1"),
            ("execute-snapshot", r#"{"data-collections": ["("]}"#),
        ] {
            assert!(read(kind, data).is_err(), "{kind} {data}");
        }
    }
}
