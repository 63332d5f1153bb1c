//! Guesses the role of each column in an outbox table from the names that such columns often have.

use outfall_core::capture::OptionalColumn;

use crate::config::defaults::{default_outbox, default_outbox_topic, default_topic_column};
use crate::postgres::catalog::table::Table;

/// The topic for a table that has no column from which to derive one.
const FIXED_TOPIC: &str = "outbox.events";

/// What the guesses need to know about a table.
pub struct OutboxTable {
    pub name: String,
    pub columns: Vec<String>,
    pub has_uuid_key: bool,
}

impl From<&Table> for OutboxTable {
    fn from(table: &Table) -> OutboxTable {
        OutboxTable {
            name: table.name.to_string(),
            columns: table.columns.iter().map(|column| column.name.clone()).collect(),
            has_uuid_key: table.has_uuid_key,
        }
    }
}

/// A key of `[[outbox]]` that names a column, and the column that was guessed for it.
pub struct Guess<'a> {
    pub key: &'static str,
    pub column: Option<&'a str>,
    pub is_required: bool,
}

/// Guesses the column for each key, in the order in which the keys are written. A key's default column wins.
pub fn guess_columns(table: &OutboxTable) -> [Guess<'_>; 6] {
    let required = |key, default: &str, others: &[&str]| Guess {
        key,
        column: find(table, &[default]).or_else(|| find(table, others)),
        is_required: true,
    };
    let optional = |key, default: Option<OptionalColumn>, others: &[&str]| Guess {
        key,
        column: default.and_then(|column| find(table, &[&column.name.text])).or_else(|| find(table, others)),
        is_required: false,
    };
    let defaults = default_outbox();
    [
        required("id", &defaults.id.text, &["event_id", "uuid", "message_id"]),
        required("key", &defaults.key.text, &["key", "entity_id", "message_key", "partition_key"]),
        required(
            "payload",
            &defaults.payload.text,
            &["body", "data", "value", "event_data", "message", "content"],
        ),
        optional("type", defaults.event_type, &["event_type", "message_type"]),
        optional("sequence", defaults.sequence, &["sequence_number", "aggregate_version", "version"]),
        optional(
            "metadata",
            defaults.metadata,
            &["meta", "headers", "tracingspancontext", "context", "baggage"],
        ),
    ]
}

pub fn has_payload(table: &Table) -> bool {
    guess_columns(&table.into()).iter().any(|guess| guess.key == "payload" && guess.column.is_some())
}

/// Returns a topic template: a column that holds the whole topic, or else the default form.
pub fn guess_topic(table: &OutboxTable) -> String {
    if let Some(column) = find(table, &["topic", "destination"]) {
        return format!("{{{column}}}");
    }
    match find(table, &[&default_topic_column(), "entity_type"]) {
        Some(column) => default_outbox_topic(column),
        None => FIXED_TOPIC.to_owned(),
    }
}

/// Returns a column that gives the order of existing rows. This is needed if the primary key is a UUID.
pub fn guess_backfill_order(table: &OutboxTable) -> Option<&str> {
    if !table.has_uuid_key {
        return None;
    }
    find(table, &["created_at", "created", "timestamp", "occurred_at"])
}

/// Returns the column for the first of `names` that the table has. Letter case and underscores do not matter,
/// so `aggregateid` also finds `aggregate_id` and `AggregateId`.
fn find<'a>(table: &'a OutboxTable, names: &[&str]) -> Option<&'a str> {
    let normalize = |name: &str| name.replace('_', "").to_lowercase();
    let column = names
        .iter()
        .find_map(|name| table.columns.iter().find(|column| normalize(column) == normalize(name)))?;
    Some(column)
}
