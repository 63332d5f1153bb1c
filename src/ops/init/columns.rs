//! Guesses the role of each column in an outbox table from the names that such columns often have.

use outfall_core::capture::OptionalColumn;
use outfall_core::event::{Column, TableName};

use crate::config::defaults::{default_outbox, default_outbox_topic, default_topic_column};
use crate::postgres::catalog::table::Table;

/// The topic for a table that has no column from which to derive one.
const FIXED_TOPIC: &str = "outbox.events";

/// What the guesses need to know about a table.
pub struct OutboxTable {
    pub name: TableName,
    pub columns: Vec<Column>,
    pub primary_key: Vec<String>,
    pub has_uuid_key: bool,
    /// Whether a row's payload is the envelope of Watermill's Forwarder. `None` if no row was read.
    pub has_forwarder_envelope: Option<bool>,
}

impl From<&Table> for OutboxTable {
    fn from(table: &Table) -> OutboxTable {
        OutboxTable {
            name: table.name.clone(),
            columns: table.columns.clone(),
            primary_key: table.primary_key.clone(),
            has_uuid_key: table.has_uuid_key,
            has_forwarder_envelope: None,
        }
    }
}

impl OutboxTable {
    /// Returns the column for the first of `names` that the table has. Letter case and underscores do not matter,
    /// so `aggregateid` also finds `aggregate_id` and `AggregateId`.
    pub fn find(&self, names: &[&str]) -> Option<&str> {
        self.find_where(names, |_| true)
    }

    pub fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.find(&[name]).is_some())
    }

    fn find_where(&self, names: &[&str], is_suitable: impl Fn(&Column) -> bool) -> Option<&str> {
        let find = |name: &&str| {
            self.columns
                .iter()
                .find(|column| normalize(&column.name) == normalize(name) && is_suitable(column))
        };
        names.iter().find_map(find).map(|column| &*column.name)
    }

    /// Whether a column can hold each entity's 1, 2, 3. One that numbers the whole table cannot, because consumers would
    /// take the other entities' numbers for gaps.
    fn can_be_sequence(&self, column: &Column) -> bool {
        let details = &column.details;
        let is_integer = matches!(&*details.base, "int2" | "int4" | "int8") && !details.is_array;
        let is_serial = details.default.as_ref().is_some_and(|default| default.starts_with("nextval("));
        is_integer && !is_serial && self.primary_key != [&*column.name]
    }
}

pub fn normalize(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// A key of `[[outbox]]` that names a column, and the column that was guessed for it.
pub struct Guess<'a> {
    pub key: &'static str,
    pub column: Option<&'a str>,
    pub is_required: bool,
}

/// Guesses the column for each key but `sequence`, in the order in which the keys are written. A key's default column wins.
pub fn guess_columns(table: &OutboxTable) -> [Guess<'_>; 5] {
    let required = |key, default: &str, others: &[&str]| Guess {
        key,
        column: table.find(&[default]).or_else(|| table.find(others)),
        is_required: true,
    };
    let optional = |key, default: Option<OptionalColumn>, others: &[&str]| Guess {
        key,
        column: default.and_then(|column| table.find(&[&column.name.text])).or_else(|| table.find(others)),
        is_required: false,
    };
    let defaults = default_outbox();
    let default_key = defaults.key.map(|key| key.column.text).unwrap_or_default();
    [
        required("id", &defaults.id.text, &["event_id", "uuid", "message_id"]),
        required("key", &default_key, &["key", "entity_id", "message_key", "partition_key"]),
        required(
            "payload",
            &defaults.payload.column.text,
            &["body", "data", "value", "event_data", "message", "content"],
        ),
        optional("type", defaults.event_type, &["event_type", "message_type"]),
        optional(
            "metadata",
            defaults.metadata,
            &["meta", "headers", "tracingspancontext", "context", "baggage"],
        ),
    ]
}

pub enum SequenceGuess<'a> {
    Column(&'a str),
    /// The key's default column exists, and must not be used.
    Off,
    Unset,
}

pub fn guess_sequence(table: &OutboxTable) -> SequenceGuess<'_> {
    let default = default_outbox().sequence.map(|column| column.name.text).unwrap_or_default();
    let names = [&*default, "sequence_number", "aggregate_version", "version"];
    match table.find_where(&names, |column| table.can_be_sequence(column)) {
        Some(column) => SequenceGuess::Column(column),
        None if table.find(&[&default]).is_some() => SequenceGuess::Off,
        None => SequenceGuess::Unset,
    }
}

pub fn has_payload(table: &OutboxTable) -> bool {
    guess_columns(table).iter().any(|guess| guess.key == "payload" && guess.column.is_some())
}

/// Returns a topic template: a column that holds the whole topic, or else the default form.
pub fn guess_topic(table: &OutboxTable) -> String {
    if let Some(column) = table.find(&["topic", "destination"]) {
        return format!("{{{column}}}");
    }
    match table.find(&[&default_topic_column(), "entity_type"]) {
        Some(column) => default_outbox_topic(column),
        None => FIXED_TOPIC.to_owned(),
    }
}

/// Returns a column that gives the order of existing rows. This is needed if the primary key is a UUID.
pub fn guess_backfill_order(table: &OutboxTable) -> Option<&str> {
    if !table.has_uuid_key {
        return None;
    }
    table.find(&["created_at", "created", "timestamp", "occurred_at"])
}
