//! Passes the routing key on to records that a service sends to Kafka itself.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::message::{Header, Headers, OwnedHeaders, ToBytes};
use rdkafka::producer::future_producer::OwnedDeliveryResult;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use crate::baggage;
use crate::headers::{BAGGAGE, BaggageMembers, ROUTING_KEY};

/// A producer that calls [`stamp`] on the headers of each record.
#[derive(Clone)]
pub struct StampingProducer(pub FutureProducer);

impl StampingProducer {
    /// Adds the current routing key to the record, and sends it with [`FutureProducer::send`].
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

/// Adds the current routing key and baggage to a record's headers.
///
/// The headers are returned unchanged if there is no current routing key, or if they already have one.
/// Otherwise they gain a `routing-key` header, and one `baggage` header that merges the current baggage with
/// their own.
///
/// rdkafka panics when it reads a header name that is not UTF-8, which headers copied from a consumed record
/// can have. This function catches that panic and keeps the header, but the panic hook still runs. If a panic
/// aborts your program, copy headers from an [`Event`](crate::Event), whose names are always UTF-8.
pub fn stamp(headers: OwnedHeaders) -> OwnedHeaders {
    let Some(routing_key) = baggage::routing_key() else {
        return headers;
    };
    let readable = readable_headers(&headers);
    let own = BaggageMembers::read(readable.iter().map(|header| (header.key.as_bytes(), header.value)));
    if own.routing_key().is_some() {
        return headers;
    }
    let merged_baggage = baggage::with_current(|current| {
        let mut merged = current.0.clone();
        merged.extend(own.0.clone());
        BaggageMembers(merged).to_header()
    });

    // rdkafka cannot remove a header, so dropping the old baggage means copying all the others. If one of them
    // cannot be read, the old baggage stays. That is harmless, because the merged header repeats its members.
    let kept = if readable.len() == headers.count() { copy_without_baggage(&readable) } else { headers };
    kept.insert(Header { key: ROUTING_KEY, value: Some(&routing_key) })
        .insert(Header { key: BAGGAGE, value: merged_baggage.as_ref() })
}

/// Returns the headers whose names are UTF-8.
fn readable_headers(headers: &OwnedHeaders) -> Vec<Header<'_, &[u8]>> {
    let read = |index| catch_unwind(AssertUnwindSafe(|| headers.get(index))).ok();
    (0..headers.count()).filter_map(read).collect()
}

fn copy_without_baggage(headers: &[Header<'_, &[u8]>]) -> OwnedHeaders {
    let mut copy = OwnedHeaders::new();
    for header in headers {
        if !header.key.eq_ignore_ascii_case(BAGGAGE) {
            copy = copy.insert(Header { key: header.key, value: header.value });
        }
    }
    copy
}
