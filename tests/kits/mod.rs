//! How each kit's gate routes records, on a real broker and with a real route map.
//!
//! In these tests, `-` stands for a record without a routing key.

mod context;
mod own_tests;

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rdkafka::bindings::{rd_kafka_header_add, rd_kafka_headers_t};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::rig::*;

/// Turns functions that take a [`Kit`] into tests, with one module for each kit.
/// For example, `for_each_kit!(works)` defines `rust::works`, `python::works` and so on.
macro_rules! for_each_kit {
    ($($test:ident),*) => {
        for_each_kit!([rust Rust, python Python, java Java, spring Spring, go Go, typescript TypeScript]: $($test),*);
    };
    ([$module:ident $kit:ident $(, $modules:ident $kits:ident)*]: $($test:ident),*) => {
        mod $module {
            $(#[test] fn $test() { super::$test(crate::rig::Kit::$kit) })*
        }
        for_each_kit!([$($modules $kits),*]: $($test),*);
    };
    ([]: $($test:ident),*) => {};
}
pub(crate) use for_each_kit;

for_each_kit!(
    a_key_travels_two_hops_and_untagged_traffic_reaches_only_baselines,
    only_tagged_records_wait_for_the_route_map_and_skipped_ones_are_committed,
    without_a_route_map_a_baseline_handles_everything_and_a_sandbox_does_not_start
);

#[test]
fn the_java_kit_skips_another_versions_record_even_if_it_cannot_be_deserialized() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-1", "k7");
    let bank = Bank::on(&rig, &rig.name, &map.topic, serde_json::json!({}));
    // The deserializer accepts only values of two bytes.
    // Offset 1 is the sandbox's, and offset 3 is the baseline's.
    for (value, key) in [("ok", "-"), ("changed", "k7"), ("ok", "free"), ("broken", "free")] {
        bank.send(None, value, 0, &[("routing-key", key)]);
    }
    let deserializer = ("DRIVER_DESERIALIZER", "org.apache.kafka.common.serialization.ShortDeserializer");
    let Driver { process, output } = map.consume(Kit::Java, "", &[deserializer]);
    process.finish().exits(1).says(&["RecordDeserializationException", "offset 3"]);
    assert_eq!(Driver::read(&output), [(0, 0, "-".into()), (0, 2, "free".into())]);
}

#[test]
fn a_header_name_that_is_not_utf8_is_read_or_named() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    // The safe API accepts only UTF-8 names, so the header is added through librdkafka itself.
    let headers = rdkafka::message::OwnedHeaders::new();
    let list: *const rd_kafka_headers_t = std::ptr::from_ref(headers.as_borrowed()).cast();
    // SAFETY: borrowed headers are librdkafka's list itself, and the name and the value have
    // the given lengths.
    unsafe { rd_kafka_header_add(list.cast_mut(), b"\xff".as_ptr().cast(), 1, b"v".as_ptr().cast(), 1) };
    {
        let event = outfall_kit::Event {
            headers: vec![("routing-key".into(), Some("k7".into()))],
            ..Default::default()
        };
        let _current = outfall_kit::baggage::context_of(&event.members()).attach();
        let stamped = outfall_kit::stamp(headers.clone());
        let header_at = |index| rdkafka::message::Headers::get(&stamped, index);
        assert_eq!(rdkafka::message::Headers::count(&stamped), 3);
        assert_eq!((header_at(1).key, header_at(1).value), ("routing-key", Some(&b"k7"[..])));
        assert_eq!((header_at(2).key, header_at(2).value), ("baggage", Some(&b"routing-key=k7"[..])));
    }
    let producer: BaseProducer = rig.kafka.config().create().unwrap();
    let record = BaseRecord::<str, _>::to(&map.topic).payload("{}").headers(outfall_kit::stamp(headers));
    producer.send(record).map_err(|(error, _)| error).unwrap();
    producer.flush(Duration::from_secs(30)).unwrap();
    let [rust, java, python] = [Kit::Rust, Kit::Java, Kit::Python]
        .map(|kit| map.consume_as(kit, [&format!("{}-{kit:?}", rig.name), &map.topic, ""], &[]));
    rust.wait_for_keys(&["-"]);
    java.wait_for_keys(&["-"]);
    python.process.finish().exits(1).says(&["[0] @0 has a header whose name is not UTF-8"]);
}

/// A request to the shop emits an order. The billing service, which is built on `kit`, handles the order.
/// It emits an invoice through the outbox, and also produces a record straight to Kafka.
/// The mailing service handles the invoice. The request's routing key must reach all of them.
fn a_key_travels_two_hops_and_untagged_traffic_reaches_only_baselines(kit: Kit) {
    let mut rig = Rig::new();
    rig.variables.push(("OUTFALL_API_TOKEN", format!("{SECRET_MARKER}-of-the-map")));
    rig.pg.execute(&Bridge::spawn(outfall().arg("sql")).finish().stdout);
    rig.file.table = "outfall.outbox".into();
    let [orders, invoices, direct] = ["order", "invoice", "direct"].map(|kind| rig.topic(kind));
    rig.kafka.create_topics(&[orders.clone(), invoices.clone(), direct.clone()], 1);
    let _bridge = rig.start();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let port = free_port();
    let database = rig.pg.url();
    let _shop = Bridge::spawn(python("shop.py").args([&port.to_string(), &database]));
    map.sandbox(&format!("create pr-1 --topic {orders} --key k7")).succeeds();
    // DRIVER_FAIL_AT makes the handler fail once on the first order.
    let billing_variables =
        [("DRIVER_DATABASE", &*database), ("DRIVER_FORWARD", &direct), ("DRIVER_FAIL_AT", "0")];
    let [billing_baseline, billing_sandbox] =
        ["", "pr-1"].map(|sandbox| map.consume_as(kit, [&rig.name, &orders, sandbox], &billing_variables));
    let mailing = map.consume_as(Kit::Rust, [&format!("{}-mailing", rig.name), &invoices, ""], &[]);
    wait_for("the shop to open", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    let keys = ["k7", "-", "nobodys", "k7"];
    for (number, key) in keys.iter().enumerate() {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let member = if *key == "-" { String::new() } else { format!(",routing-key={key}") };
        write!(socket, "POST / HTTP/1.0\r\nbaggage: tenant=acme{member}\r\n").unwrap();
        assert_eq!(Bridge::exchange(socket, "\r\n").unwrap().0, 201);
        mailing.wait_for_keys(&keys[..=number]);
    }
    billing_sandbox.wait_for_keys(&["k7", "k7"]);
    billing_baseline.wait_for_keys(&["-", "nobodys"]);
    assert_eq!(rig.kafka.records(&invoices)[0].header("baggage").unwrap(), "routing-key=k7,tenant=acme");
    map.sandbox("release pr-1").succeeds();
    assert_eq!(map.sandbox_groups(), [""; 0]);
    wait_for("each to be forwarded", || rig.kafka.records(&direct).len() == 4);
    let forwarded = rig.kafka.records(&direct);
    let mut stamped: Vec<_> =
        forwarded.iter().map(|record| record.header("baggage").unwrap_or_default()).collect();
    stamped.sort();
    assert_eq!(
        stamped,
        ["", "routing-key=k7,tenant=acme", "routing-key=k7,tenant=acme", "routing-key=nobodys,tenant=acme"]
    );
}

fn only_tagged_records_wait_for_the_route_map_and_skipped_ones_are_committed(kit: Kit) {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 2, 1, &[]);
    map.create("pr-1", "claimed");
    map.kill();
    let baseline = map.consume(kit, "", &[]);
    let mut expected = Vec::new();
    // In the first round the route map is down, and refuses connections.
    // In the second round it is frozen, so it accepts connections but never answers.
    for is_frozen in [false, true] {
        // The tagged record blocks partition 0, while partition 1 continues.
        map.publish(0, Some("free"));
        map.publish(0, None);
        for _ in 0..3 {
            map.publish(1, None);
            expected.push("-");
            baseline.wait_for_keys(&expected);
        }
        if is_frozen {
            map.signal(libc::SIGCONT);
        } else {
            map.start_replicas();
        }
        expected.extend(["free", "-"]);
        baseline.wait_for_keys(&expected);
        if !is_frozen {
            map.signal(libc::SIGSTOP);
        }
    }
    let last = map.publish(0, Some("claimed"));
    wait_for("the skipped record to be committed", || {
        rig.kafka.committed_offset(&rig.name, &map.topic, 0) == Some(last + 1)
    });
    baseline.wait_for_keys(&expected);
}

fn without_a_route_map_a_baseline_handles_everything_and_a_sandbox_does_not_start(kit: Kit) {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let timeout = Duration::from_secs(30);
    let id = map.create("pr-1", "k7");

    // The consumer must never see this aborted record.
    let aborter: BaseProducer = rig.kafka.config().set("transactional.id", &rig.name).create().unwrap();
    aborter.init_transactions(timeout).unwrap();
    aborter.begin_transaction().unwrap();
    aborter.send(BaseRecord::<str, _>::to(&map.topic).payload("{}")).unwrap();
    aborter.flush(timeout).unwrap();
    aborter.abort_transaction(timeout).unwrap();

    map.publish(0, Some("k7"));
    // A blank URL means that there is no route map, so the baseline handles even a claimed key.
    map.consume(kit, "", &[("OUTFALL_ROUTES_URL", " ")]).wait_for_keys(&["k7"]);

    // A sandbox starts neither without a route map, nor after its release.
    map.sandbox("release pr-1 --drain 0s").exits(1);
    for (sandbox, variables, words) in [
        (
            "",
            &[("OUTFALL_ROUTES_URL", ""), ("SIGNADOT_SANDBOX_NAME", "pr-1")][..],
            "OUTFALL_ROUTES_URL is not set",
        ),
        (&id, &[], "it is released"),
    ] {
        map.consume(kit, sandbox, variables).process.finish().exits(1).says(&[words]);
    }
}
