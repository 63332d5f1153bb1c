//! Sets a transaction's context, which the database adds to the events that the transaction writes.
//!
//! The context is the current baggage and trace. `sql/002_context.sql` describes how the database keeps it.

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Transaction};

use crate::baggage;
use crate::trace::TraceHeaders;

/// Attaches the current baggage and trace to the outbox events that this transaction writes from here on.
///
/// Call it before you write events with your own SQL. [`emit`](crate::emit) does not need it, and a
/// `Processor` does it for its own transactions.
pub async fn set_baggage(transaction: &Transaction<'_>) -> Result<(), Error> {
    let baggage = baggage::header().unwrap_or_default();
    let trace = TraceHeaders::current().unwrap_or_default();
    let sql = "SELECT outfall.set_baggage($1), \
        set_config('outfall.traceparent', $2, true), set_config('outfall.tracestate', $3, true)";
    transaction
        .query_typed(sql, &[text(&baggage), text(&trace.traceparent), text(&trace.tracestate)])
        .await?;
    Ok(())
}

/// Like [`set_baggage`], for a transaction that a handler is about to get. Its database may have none of Outfall's
/// functions, so the baggage is set only if the function for that exists.
pub(crate) async fn set_context_for_handler(transaction: &Transaction<'_>) -> Result<(), Error> {
    let baggage = baggage::header();
    let trace = TraceHeaders::current();
    if baggage.is_none() && trace.is_none() {
        return Ok(());
    }
    let trace = trace.unwrap_or_default();
    let sql = "SELECT set_config('outfall.traceparent', $1, true), set_config('outfall.tracestate', $2, true), \
        EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace \
        WHERE n.nspname = 'outfall' AND p.proname = 'set_baggage' AND has_schema_privilege(n.oid, 'USAGE'))";
    let row = transaction.query_typed_one(sql, &[text(&trace.traceparent), text(&trace.tracestate)]).await?;
    let has_function: bool = row.try_get(2)?;
    if has_function && let Some(baggage) = &baggage {
        transaction.query_typed("SELECT outfall.set_baggage($1)", &[text(baggage)]).await?;
    }
    Ok(())
}

/// Makes an argument of the type `text` for `query_typed`.
pub(crate) fn text(value: &(dyn ToSql + Sync)) -> (&(dyn ToSql + Sync), Type) {
    (value, Type::TEXT)
}
