//! For services that publish to Kafka themselves.

use rdkafka::message::{Header, Headers, OwnedHeaders, ToBytes};
use rdkafka::producer::future_producer::OwnedDeliveryResult;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use crate::baggage;
use crate::headers::{BAGGAGE, Members, ROUTING_KEY};

/// A producer that [`stamp`]s each record.
#[derive(Clone)]
pub struct StampingProducer(pub FutureProducer);

impl StampingProducer {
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

/// Adds the routing key of the active baggage, unless the headers have one of their own.
pub fn stamp(headers: OwnedHeaders) -> OwnedHeaders {
    let own = Members::read(headers.iter().map(|header| (header.key.as_bytes(), header.value)));
    let (None, Some(key)) = (own.routing_key(), baggage::routing_key()) else { return headers };
    let value = baggage::with_active(|active| {
        Members(active.0.clone().into_iter().chain(own.0.clone()).collect()).to_header()
    });
    let kept = headers.iter().filter(|header| !header.key.eq_ignore_ascii_case(BAGGAGE));
    kept.fold(OwnedHeaders::new(), OwnedHeaders::insert)
        .insert(Header { key: ROUTING_KEY, value: Some(&key) })
        .insert(Header { key: BAGGAGE, value: value.as_ref() })
}
