//! Writes an event to the outbox, with the current baggage and trace.

use std::fmt;

use serde_json::Value;
use tokio_postgres::Transaction;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::baggage;
use crate::trace::TraceHeaders;
use crate::transaction::text;

/// An event for [`emit`]. The fields are the arguments of the SQL function `outfall.emit()`.
///
/// To change a default, write `OutboxEvent { numbered: false, ..OutboxEvent::new(...) }`.
#[derive(Clone)]
pub struct OutboxEvent<'a> {
    /// The kind of entity, such as `account`. By default, it selects the topic.
    pub aggregate_type: &'a str,
    /// The entity's id, which becomes the Kafka key. Only an event that is not `numbered` can have none.
    pub aggregate_id: Option<&'a str>,
    /// What happened, such as `MoneyDeposited`. It becomes the `type` header.
    pub event_type: &'a str,
    /// The record's value. `Value::Null` gives a tombstone, which is a record without a value.
    pub payload: Value,
    /// The event's own metadata, or `Value::Null` for none. Its members win over the current baggage and trace.
    pub metadata: Value,
    /// Whether the event gets its entity's next sequence number.
    pub numbered: bool,
}

/// The reason why [`emit`] failed. The transaction must be rolled back.
///
/// The message has no part of the event. Postgres's own error can quote it, and is the
/// [`source`](std::error::Error::source).
pub struct EmitError(pub tokio_postgres::Error);

impl<'a> OutboxEvent<'a> {
    /// Creates a numbered event without metadata of its own.
    pub fn new(
        aggregate_type: &'a str,
        aggregate_id: &'a str,
        event_type: &'a str,
        payload: Value,
    ) -> OutboxEvent<'a> {
        OutboxEvent {
            aggregate_type,
            aggregate_id: Some(aggregate_id),
            event_type,
            payload,
            metadata: Value::Null,
            numbered: true,
        }
    }
}

/// Writes the event to `outfall.outbox` with the current baggage and trace, and returns the event's id.
///
/// This takes a transaction and not a client, so that the event commits together with the change that it describes.
pub async fn emit(transaction: &Transaction<'_>, event: OutboxEvent<'_>) -> Result<String, EmitError> {
    let payload = json_or_sql_null(&event.payload);
    let metadata = json_or_sql_null(&event.metadata);
    let baggage = baggage::header();
    let trace = TraceHeaders::current().unwrap_or_default();
    let sql =
        "SELECT outfall.emit($1, $2, $3, $4::jsonb, outfall.merge_context($5::jsonb, $6, $7, $8), $9)::text";
    let arguments = [
        text(&event.aggregate_type),
        text(&event.aggregate_id),
        text(&event.event_type),
        text(&payload),
        text(&metadata),
        text(&baggage),
        text(&trace.traceparent),
        text(&trace.tracestate),
        (&event.numbered, Type::BOOL),
    ];
    let row = transaction.query_typed_one(sql, &arguments).await.map_err(EmitError)?;
    row.try_get(0).map_err(EmitError)
}

fn json_or_sql_null(value: &Value) -> Option<String> {
    if value.is_null() { None } else { Some(value.to_string()) }
}

impl fmt::Display for EmitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(error) = self.0.as_db_error() else {
            return write!(f, "cannot emit the event: {}", self.0);
        };
        // The error's first line is safe to show. Its detail can quote a row.
        write!(f, "cannot emit the event: {}.", error.message())?;
        match *error.code() {
            SqlState::INVALID_SCHEMA_NAME | SqlState::UNDEFINED_FUNCTION | SqlState::UNDEFINED_TABLE => {
                f.write_str(" Apply the output of `outfall sql` to this database.")
            }
            SqlState::INSUFFICIENT_PRIVILEGE => {
                f.write_str(" Apply what `outfall policy --consumer GROUP --emits --format postgres` prints.")
            }
            _ => error.hint().map_or(Ok(()), |hint| write!(f, " {hint}")),
        }
    }
}

/// Prints the message, because a `main` that fails prints its error with `Debug`.
impl fmt::Debug for EmitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for EmitError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}
