//! Reads and sets the current OpenTelemetry baggage, which carries the routing key while a handler runs.

use opentelemetry::Context;
use opentelemetry::baggage::{Baggage, BaggageExt};

use crate::headers::{BaggageMembers, ROUTING_KEY};
#[cfg(feature = "postgres")]
pub use crate::transaction::set_baggage;

/// Returns a copy of the current context whose baggage is `members`. Attach it while you handle the record.
pub fn context_of(members: &BaggageMembers<'_>) -> Context {
    let mut baggage = Baggage::new();
    // OpenTelemetry drops the members that exceed its limits, so the routing key goes in first.
    if let Some(key) = members.routing_key() {
        baggage.insert(ROUTING_KEY, key.to_owned());
    }
    for (name, value) in &members.0 {
        baggage.insert(name.to_string(), value.to_string());
    }
    Context::current_with_baggage(baggage)
}

/// Calls `read` with the members of the current baggage.
pub(crate) fn with_current<R>(read: impl FnOnce(&BaggageMembers<'_>) -> R) -> R {
    Context::map_current(|context| {
        let entries = context.baggage().iter();
        let members = entries.map(|(name, (value, _))| (name.as_str(), value.as_str().into())).collect();
        read(&BaggageMembers(members))
    })
}

/// Returns the routing key in the current baggage. In a handler, that is the record's routing key.
pub fn routing_key() -> Option<String> {
    with_current(|members| members.routing_key().map(str::to_owned))
}

/// Returns the current baggage as a W3C `baggage` header, or `None` if it is empty. The SQL function
/// `outfall.set_baggage()` takes the same format.
pub fn header() -> Option<String> {
    with_current(|members| members.to_header())
}
