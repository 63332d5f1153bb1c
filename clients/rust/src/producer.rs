//! Passes the routing key and the trace on to records that a service sends to Kafka itself.

use rdkafka::message::{Header, OwnedHeaders, ToBytes};
use rdkafka::producer::future_producer::OwnedDeliveryResult;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use crate::baggage;
use crate::headers::{BAGGAGE, BaggageMembers, ROUTING_KEY};
use crate::raw_headers::{raw_owned_headers, remove_headers};
use crate::trace::{TRACEPARENT, TRACESTATE, TraceHeaders};

/// A producer that calls [`stamp`] on the headers of each record.
#[derive(Clone)]
pub struct StampingProducer(pub FutureProducer);

impl StampingProducer {
    /// Adds the current routing key and trace to the record, and sends it with [`FutureProducer::send`].
    pub async fn send<K, P>(
        &self,
        mut record: FutureRecord<'_, K, P>,
        queue_timeout: impl Into<Timeout>,
    ) -> OwnedDeliveryResult
    where
        K: ToBytes + ?Sized,
        P: ToBytes + ?Sized,
    {
        record.headers = Some(stamp(record.headers.unwrap_or_default()));
        self.0.send(record, queue_timeout).await
    }
}

/// Adds the current routing key, baggage and trace to a record's headers.
///
/// If there is a current routing key and the headers have none, they gain a `routing-key` header, and one `baggage`
/// header that merges the current baggage with their own. If there is a current span and they have no `traceparent`,
/// they gain its `traceparent` and `tracestate`. All other headers are kept, even if their names are not UTF-8.
pub fn stamp(headers: OwnedHeaders) -> OwnedHeaders {
    add_trace(add_routing_key(headers))
}

fn add_routing_key(mut headers: OwnedHeaders) -> OwnedHeaders {
    let Some(routing_key) = baggage::routing_key() else {
        return headers;
    };
    let own = BaggageMembers::read(raw_owned_headers(&headers));
    if own.routing_key().is_some() {
        return headers;
    }
    let merged_baggage = baggage::with_current(|current| {
        let mut merged = current.0.clone();
        merged.extend(own.0.clone());
        BaggageMembers(merged).to_header()
    });
    remove_headers(&mut headers, BAGGAGE);
    headers
        .insert(Header { key: ROUTING_KEY, value: Some(&routing_key) })
        .insert(Header { key: BAGGAGE, value: merged_baggage.as_ref() })
}

fn add_trace(mut headers: OwnedHeaders) -> OwnedHeaders {
    let Some(trace) = TraceHeaders::current() else {
        return headers;
    };
    let has_own_trace = raw_owned_headers(&headers).any(|(name, value)| {
        name.eq_ignore_ascii_case(TRACEPARENT.as_bytes()) && value.is_some_and(|value| !value.is_empty())
    });
    if has_own_trace {
        return headers;
    }
    // An empty `traceparent` would hide the new one from some readers, and an old `tracestate` belongs to another trace.
    remove_headers(&mut headers, TRACEPARENT);
    remove_headers(&mut headers, TRACESTATE);
    headers = headers.insert(Header { key: TRACEPARENT, value: Some(&trace.traceparent) });
    if !trace.tracestate.is_empty() {
        headers = headers.insert(Header { key: TRACESTATE, value: Some(&trace.tracestate) });
    }
    headers
}
