//! A request's routing key and trace reach every event that it causes, through each kit.

use std::path::Path;

use serde_json::{Value, json};

use super::for_each_kit;
use crate::rig::*;

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const REQUEST_SPAN_ID: &str = "00f067aa0ba902b7";

for_each_kit!(
    the_key_and_the_trace_travel_two_hops,
    without_an_sdk_the_trace_passes_through_unchanged,
    an_event_that_a_handler_emits_in_its_transaction_has_the_key_and_the_trace
);

mod in_a_processor {
    use super::*;
    for_each_kit!([rust Rust, python Python, python_async PythonAsync, java Java]:
        plain_sql_in_a_handler_is_tagged_even_for_an_event_that_was_parked
    );
}

fn traceparent(span_id: &str) -> String {
    format!("00-{TRACE_ID}-{span_id}-01")
}

/// A connector for `outfall.outbox`, whose database can also be a consumer's.
fn outbox_rig() -> Rig {
    let mut rig = Rig::for_consumers();
    rig.file.table = "outfall.outbox".into();
    rig
}

/// Emits an order as a traced request with the routing key `k7` would.
fn place_order(rig: &Rig) -> String {
    let traceparent = traceparent(REQUEST_SPAN_ID);
    rig.pg.text(&format!(
        "SELECT outfall.emit('order', 'o', 'Placed', '{{}}') FROM outfall.set_baggage('routing-key=k7,tenant=acme') b,
            outfall.set_trace('{traceparent}', 'vendor=1') t"
    ))
}

/// Waits until a driver has written `count` consumer spans, and returns them.
fn wait_for_spans(file: &Path, count: usize) -> Vec<Value> {
    let mut spans = Vec::new();
    wait_for("the consumer's spans", || {
        let text = std::fs::read_to_string(file).unwrap_or_default();
        let all = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        spans = all.filter(|span| span["kind"] == "CONSUMER").collect();
        spans.len() >= count
    });
    spans
}

/// Waits for the topic's first record, and returns the headers that carry its context.
fn context_of_first_record(rig: &Rig, topic: &str) -> [String; 3] {
    wait_for("a record", || !rig.kafka.visible_records(topic).is_empty());
    let record = &rig.kafka.visible_records(topic)[0];
    ["baggage", "traceparent", "tracestate"].map(|name| record.header(name).unwrap_or_default())
}

fn context_with_parent(span_id: &str) -> [String; 3] {
    ["routing-key=k7,tenant=acme".into(), traceparent(span_id), "vendor=1".into()]
}

/// Billing handles an order and emits an invoice, which mailing handles. Both are built on `kit`.
fn the_key_and_the_trace_travel_two_hops(kit: Kit) {
    let rig = outbox_rig();
    let [orders, invoices, direct] = ["order", "invoice", "direct"].map(|kind| rig.topic(kind));
    rig.kafka.create_topics(&[orders.clone(), invoices.clone(), direct.clone()], 1);
    let _bridge = rig.start();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let [billing_spans, mailing_spans] = ["billing", "mailing"].map(|name| rig.folder.join(name));
    let database = rig.pg.url();
    let billing_variables = [
        ("DRIVER_SPANS", billing_spans.to_str().unwrap()),
        ("DRIVER_DATABASE", &database),
        ("DRIVER_FORWARD", &direct),
    ];
    let _billing = map.consume_as(kit, [&rig.name, &orders, ""], &billing_variables);
    let mailing_variables = [("DRIVER_SPANS", mailing_spans.to_str().unwrap())];
    let mailing = map.consume_as(kit, [&format!("{}-mailing", rig.name), &invoices, ""], &mailing_variables);
    let order_id = place_order(&rig);

    mailing.wait_for_keys(&["k7"]);
    let first = &wait_for_spans(&billing_spans, 1)[0];
    let second = &wait_for_spans(&mailing_spans, 1)[0];
    assert_eq!([&first["trace_id"], &second["trace_id"]], [TRACE_ID; 2]);
    assert_eq!(first["parent_id"], REQUEST_SPAN_ID);
    assert_eq!(second["parent_id"], first["span_id"]);
    assert_eq!(first["name"], format!("process {orders}"));
    assert_eq!(
        first["attributes"],
        json!({
            "messaging.system": "kafka",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": orders,
            "messaging.destination.partition.id": "0",
            "messaging.kafka.offset": 0,
            "messaging.consumer.group.name": rig.name,
            "messaging.message.id": order_id,
        })
    );
    for topic in [&invoices, &direct] {
        assert_eq!(
            context_of_first_record(&rig, topic),
            context_with_parent(first["span_id"].as_str().unwrap())
        );
    }
}

fn without_an_sdk_the_trace_passes_through_unchanged(kit: Kit) {
    let rig = outbox_rig();
    let [orders, invoices] = ["order", "invoice"].map(|kind| rig.topic(kind));
    rig.kafka.create_topics(&[orders.clone(), invoices.clone()], 1);
    let _bridge = rig.start();
    let mut billing = kit.command();
    billing.args([&rig.file.brokers, &rig.name, &orders]).arg(rig.folder.join("handled"));
    let _billing = Bridge::spawn(billing.env("DRIVER_DATABASE", rig.pg.url()));
    place_order(&rig);
    assert_eq!(context_of_first_record(&rig, &invoices), context_with_parent(REQUEST_SPAN_ID));
}

/// The `key` and the context of each event in the outbox, in order.
fn emitted_contexts(rig: &Rig) -> Vec<String> {
    rig.pg.column(
        "SELECT concat_ws(' ', aggregateid, metadata ->> 'baggage', metadata ->> 'traceparent')
         FROM outfall.outbox ORDER BY created_at",
    )
}

/// The consumer uses the inbox in its own transaction, or in a `@Transactional` listener.
fn an_event_that_a_handler_emits_in_its_transaction_has_the_key_and_the_trace(kit: Kit) {
    let rig = Rig::for_consumers();
    let mut bank = Bank::new(&rig, "account", 1, json!({ "inbox": true }));
    bank.setup["is_alone"] = json!(true);
    bank.setup["emits"] = json!(true);
    let traceparent = traceparent(REQUEST_SPAN_ID);
    bank.send(Some("ann"), "{}", 0, &[("id", "a"), ("routing-key", "k7"), ("traceparent", &traceparent)]);
    bank.send(Some("ann"), "{}", 0, &[("id", "b")]);
    let _driver = bank.start(kit);
    bank.wait_for_journal("ann", "a b");
    assert_eq!(emitted_contexts(&rig), [format!("ann routing-key=k7 {traceparent}"), "ann".into()]);
}

fn plain_sql_in_a_handler_is_tagged_even_for_an_event_that_was_parked(kit: Kit) {
    let rig = Rig::for_consumers();
    let mut bank = Bank::new(&rig, "account", 1, json!({ "inbox": true, "guard": true }));
    bank.setup["emits"] = json!(true);
    // Number 2 comes first, so it is parked until the untagged and untraced number 1 has been handled.
    let early = [
        ("id", "b"),
        ("sequence", "2"),
        ("routing-key", "k7"),
        ("traceparent", &traceparent(REQUEST_SPAN_ID)),
    ];
    bank.send(Some("ann"), "{}", 0, &early);
    bank.send(Some("ann"), "{}", 0, &[("id", "a"), ("sequence", "1")]);
    let file = rig.folder.join("spans");
    let _driver = bank.start_with(kit, &[("DRIVER_SPANS", file.to_str().unwrap())]);
    bank.wait_for_journal("ann", "a b");

    let spans = wait_for_spans(&file, 2);
    assert_eq!(spans[0]["parent_id"], Value::Null);
    assert_eq!([&spans[1]["trace_id"], &spans[1]["parent_id"]], [TRACE_ID, REQUEST_SPAN_ID]);
    let contexts = emitted_contexts(&rig);
    let [trace_id, span_id] = ["trace_id", "span_id"].map(|part| spans[0][part].as_str().unwrap());
    assert!(contexts[0].starts_with(&format!("ann 00-{trace_id}-{span_id}-")), "{contexts:?}");
    assert_eq!(
        contexts[1],
        format!("ann routing-key=k7 {}", traceparent(spans[1]["span_id"].as_str().unwrap()))
    );
}
