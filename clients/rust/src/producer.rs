//! For services that publish to Kafka themselves.

use rdkafka::message::{Header, OwnedHeaders, ToBytes};
use rdkafka::producer::future_producer::OwnedDeliveryResult;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::util::Timeout;

use crate::baggage;
use crate::headers::{BAGGAGE, Members, ROUTING_KEY};
use crate::subscription::read;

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
    // SAFETY: rdkafka's borrowed headers are librdkafka's list itself, which lives as long as `headers`.
    let all = || unsafe { read(std::ptr::from_ref(headers.as_borrowed()).cast()) };
    let own = Members::read(all());
    let (None, Some(key)) = (own.routing_key(), baggage::routing_key()) else { return headers };
    let value = baggage::with_active(|active| {
        Members(active.0.clone().into_iter().chain(own.0.clone()).collect()).to_header()
    });
    all()
        .filter(|(name, _)| !name.eq_ignore_ascii_case(BAGGAGE.as_bytes()))
        .fold(OwnedHeaders::new(), |kept, (name, value)| {
            kept.insert(Header { key: &String::from_utf8_lossy(name), value })
        })
        .insert(Header { key: ROUTING_KEY, value: Some(&key) })
        .insert(Header { key: BAGGAGE, value: value.as_ref() })
}
