//! Between a record's headers and OpenTelemetry's active baggage.

use opentelemetry::Context;
use opentelemetry::baggage::{Baggage, BaggageExt};

use crate::headers::{Members, ROUTING_KEY};

/// The current context, with these members as its baggage.
pub fn context_of(members: &Members<'_>) -> Context {
    // Baggage has limits, and the key must not be what falls outside them.
    let (mut baggage, key) = (Baggage::new(), members.routing_key().map(|key| (ROUTING_KEY, key)));
    for (name, value) in key.into_iter().chain(members.0.iter().map(|(name, value)| (*name, &**value))) {
        baggage.insert(name.to_owned(), value.to_owned());
    }
    Context::current_with_baggage(baggage)
}

pub(crate) fn with_active<R>(read: impl FnOnce(&Members<'_>) -> R) -> R {
    Context::map_current(|context| {
        read(&Members(
            context
                .baggage()
                .iter()
                .map(|(name, (value, _))| (name.as_str(), value.as_str().into()))
                .collect(),
        ))
    })
}

/// The routing key in the active baggage.
pub fn routing_key() -> Option<String> {
    with_active(|members| members.routing_key().map(str::to_owned))
}

/// The active baggage as a W3C header, which is also what `outfall.set_baggage()` takes.
pub fn header() -> Option<String> {
    with_active(|members| members.to_header())
}

/// Has the outbox rows of this transaction carry the active baggage.
#[cfg(feature = "postgres")]
pub async fn set_baggage(transaction: &tokio_postgres::Transaction<'_>) -> Result<(), tokio_postgres::Error> {
    let baggage = header();
    transaction
        .query_typed("SELECT outfall.set_baggage($1)", &[(&baggage, tokio_postgres::types::Type::TEXT)])
        .await
        .map(drop)
}
