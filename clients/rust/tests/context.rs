//! How a record's routing key and trace reach a handler and the records that it sends. No SDK is installed here.
#![cfg(feature = "kafka")]

use outfall_kit::{Event, baggage, stamp, testing};
use rdkafka::message::{Header, Headers, OwnedHeaders};

const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Stamps a record that has the headers `own`, in a handler of `event`.
async fn stamp_while_handling(event: &Event, own: &[(&str, &str)]) -> Vec<String> {
    let mut headers = OwnedHeaders::new();
    for &(key, value) in own {
        headers = headers.insert(Header { key, value: Some(value) });
    }
    let stamped = testing::run(event, async |_| stamp(headers)).await;
    let to_line = |header: Header<'_, &[u8]>| {
        format!("{}: {}", header.key, String::from_utf8_lossy(header.value.unwrap_or_default()))
    };
    stamped.iter().map(to_line).collect()
}

#[tokio::test]
async fn a_trace_passes_through_unchanged_unless_the_new_record_has_its_own() {
    let event = Event::new("ana", "{}").with_header("traceparent", PARENT).with_header("tracestate", "a=1");
    let expected = [&format!("traceparent: {PARENT}"), "tracestate: a=1"];
    assert_eq!(stamp_while_handling(&event, &[]).await, expected);
    assert_eq!(stamp_while_handling(&event, &[("traceparent", ""), ("TraceState", "old=1")]).await, expected);
    assert_eq!(stamp_while_handling(&event, &[("traceparent", "own")]).await, ["traceparent: own"]);
}

#[tokio::test]
async fn a_malformed_traceparent_does_not_cost_the_routing_key() {
    let event = Event::new("ana", "{}").with_header("traceparent", b"\xff").with_routing_key("k7");
    let stamped = stamp_while_handling(&event, &[("Baggage", "a=1"), ("x", "y"), ("baggage", "b=2")]).await;
    assert_eq!(stamped, ["x: y", "routing-key: k7", "baggage: routing-key=k7,a=1,b=2"]);
    assert_eq!(baggage::routing_key(), None);
}

#[test]
fn an_event_has_an_id_a_type_and_a_sequence_only_if_its_headers_are_valid() {
    let event = Event::new("ana", "{}").with_id("e1").with_type("Paid").with_sequence(7);
    assert_eq!((event.id(), event.event_type(), event.sequence()), (Some("e1"), Some("Paid"), Some(7)));
    for malformed in ["", "-1", "+1", "1e3", " 1", "1000000000000000000"] {
        assert_eq!(event.clone().with_header("sequence", malformed).sequence(), None, "{malformed}");
    }
    let event = event.with_header("id", b"\xff").with_type("");
    assert_eq!((event.id(), event.event_type()), (None, None));
}
