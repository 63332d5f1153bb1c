//! The parts of the Rust kit that the tests of all kits do not reach.

use std::path::Path;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{self, Query};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use outfall_kit::{BoxError, Event, OutboxEvent, emit, testing};
use rdkafka::bindings::{rd_kafka_header_add, rd_kafka_header_remove, rd_kafka_headers_t};
use rdkafka::consumer::Consumer;
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio_postgres::{Client, NoTls};

use crate::rig::*;

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const SPAN_ID: &str = "b7ad6b7169203331";
const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
const SANDBOX_ID: &str = "pr-1-abc";

async fn connect(rig: &Rig) -> Client {
    let (client, connection) = tokio_postgres::connect(&rig.pg.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

fn tagged_event() -> Event {
    Event::new("ana", "{}")
        .with_routing_key("k7")
        .with_header("traceparent", PARENT)
        .with_header("tracestate", "a=1")
}

/// The outbox's rows as JSON, in the order in which they were written.
fn outbox_rows(rig: &Rig) -> Vec<Value> {
    let rows = rig.pg.column("SELECT to_jsonb(o)::text FROM outfall.outbox o ORDER BY created_at");
    rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[track_caller]
fn wait_for_spans(path: &Path, count: usize) -> Vec<Value> {
    let read = || std::fs::read_to_string(path).unwrap_or_default();
    wait_for(&format!("{count} spans"), || read().matches('\n').count() >= count);
    read().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn stamp_keeps_a_header_whose_name_is_not_utf8_and_still_replaces_the_baggage() {
    // rdkafka's safe API accepts only UTF-8 names, so the header is added and found through librdkafka itself.
    let list_of = |headers: &OwnedHeaders| -> *mut rd_kafka_headers_t {
        std::ptr::from_ref(headers.as_borrowed()).cast_mut().cast()
    };
    let name = c"\xff";
    let headers = OwnedHeaders::new().insert(Header { key: "baggage", value: Some("own=1") });
    // SAFETY: the list is live, and the name and the value have the given lengths.
    unsafe { rd_kafka_header_add(list_of(&headers), name.as_ptr(), 1, c"v".as_ptr().cast(), 1) };
    let stamped = testing::run(&tagged_event(), async |_| outfall_kit::stamp(headers)).await;
    // SAFETY: the list is live, and the name ends in NUL.
    let removal = unsafe { rd_kafka_header_remove(list_of(&stamped), name.as_ptr()) };
    assert_eq!(removal, RD_KAFKA_RESP_ERR_NO_ERROR);
    let names: Vec<&str> = stamped.iter().map(|header| header.key).collect();
    assert_eq!(names, ["routing-key", "baggage", "traceparent", "tracestate"]);
}

#[test]
fn emit_writes_the_current_context_and_the_events_own_metadata_wins() {
    let rig = Rig::for_consumers();
    let id = Runtime::new().unwrap().block_on(async {
        let mut client = connect(&rig).await;
        let transaction = client.transaction().await.unwrap();
        let paid = OutboxEvent::new("account", "ana", "Paid", json!({ "cents": 5 }));
        let metadata = json!({ "baggage": "routing-key=own" });
        let tombstone = OutboxEvent { payload: Value::Null, metadata, numbered: false, ..paid.clone() };
        let id =
            testing::run(&tagged_event(), async |_| emit(&transaction, paid.clone()).await).await.unwrap();
        testing::run(&tagged_event(), async |_| emit(&transaction, tombstone).await).await.unwrap();
        emit(&transaction, paid.clone()).await.unwrap();
        transaction.commit().await.unwrap();
        let rolled_back = client.transaction().await.unwrap();
        emit(&rolled_back, paid).await.unwrap();
        id
    });
    let [tagged, tombstone, plain] = &outbox_rows(&rig)[..] else { panic!("three events were committed") };
    assert_eq!(tagged["id"], id);
    assert_eq!(tagged["payload"], json!({ "cents": 5 }));
    assert_eq!(
        tagged["metadata"],
        json!({ "baggage": "routing-key=k7", "traceparent": PARENT, "tracestate": "a=1" })
    );
    assert_eq!(tombstone["metadata"]["baggage"], "routing-key=own");
    assert_eq!(tombstone["metadata"]["traceparent"], PARENT);
    assert_eq!(
        rig.pg.number("SELECT count(*) FROM outfall.outbox WHERE payload IS NULL AND sequence IS NULL"),
        1
    );
    assert_eq!(plain["metadata"], Value::Null);
    assert_eq!(plain["sequence"], 2);
}

#[test]
fn plain_sql_gets_the_context_from_set_baggage_or_from_a_handlers_transaction() {
    let rig = Rig::for_consumers();
    let insert = "INSERT INTO outfall.outbox (aggregatetype) VALUES ('account')";
    Runtime::new().unwrap().block_on(async {
        let mut client = connect(&rig).await;
        let transaction = client.transaction().await.unwrap();
        testing::run(&tagged_event(), async |_| outfall_kit::set_baggage(&transaction).await).await.unwrap();
        transaction.batch_execute(insert).await.unwrap();
        transaction.commit().await.unwrap();

        let transaction = client.transaction().await.unwrap();
        let event = tagged_event();
        let handled =
            testing::run_in(&event, &transaction, async |_, given| given.batch_execute(insert).await);
        handled.await.unwrap();
        transaction.commit().await.unwrap();
        client.batch_execute(insert).await.unwrap();
    });
    let context = json!({ "baggage": "routing-key=k7", "traceparent": PARENT, "tracestate": "a=1" });
    let metadata: Vec<Value> = outbox_rows(&rig).iter().map(|row| row["metadata"].clone()).collect();
    assert_eq!(metadata, [context.clone(), context, Value::Null]);
}

#[test]
fn without_outfalls_sql_a_handler_runs_and_emit_names_the_fix() {
    let rig = Rig::new();
    let error = Runtime::new().unwrap().block_on(async {
        let mut client = connect(&rig).await;
        let transaction = client.transaction().await.unwrap();
        let outcome = testing::run_in(&tagged_event(), &transaction, async |_, given| {
            let event = OutboxEvent::new("account", "ana", "Paid", json!("private"));
            emit(given, event).await.map_err(BoxError::from)
        })
        .await;
        outcome.unwrap_err().to_string()
    });
    assert!(error.starts_with("cannot emit") && error.contains("`outfall sql`"), "{error}");
}

#[test]
fn each_attempt_has_a_span_in_the_records_trace_also_after_the_event_was_parked() {
    let rig = Rig::for_consumers();
    let mut bank =
        Bank::new(&rig, "spans", 1, json!({ "guard": true, "attempts": 2, "dead_letter_topic": 1 }));
    bank.setup["emits"] = json!(true);
    rig.pg.execute("INSERT INTO poisons VALUES ('poisoned')");
    let tagged = [("id", "early"), ("sequence", "2"), ("routing-key", "k7"), ("traceparent", PARENT)];
    bank.send(Some("ana"), "{}", 0, &tagged);
    bank.send(Some("ana"), "{}", 0, &[("id", "first"), ("sequence", "1"), ("traceparent", "malformed")]);
    let path = rig.folder.join("spans");
    let driver = bank.start_with(Kit::Rust, &[("DRIVER_SPANS", path.to_str().unwrap())]);
    bank.wait_for_journal("ana", "first early");
    bank.send(Some("bob"), r#"{"private": 1}"#, 0, &[("id", "poisoned"), ("traceparent", PARENT)]);
    driver
        .process
        .wait_for_log(&format!("is a dead letter. See `outfall inbox list --service {}`.", bank.service));

    let spans = wait_for_spans(&path, 4);
    let [first, early, failures @ ..] = &spans[..] else { unreachable!() };
    assert_eq!(first["parent_id"], Value::Null);
    let expected = json!({
        "name": format!("process {}", bank.topic), "kind": "CONSUMER", "is_error": false,
        "trace_id": TRACE_ID, "parent_id": SPAN_ID, "span_id": early["span_id"],
        "attributes": {
            "messaging.system": "kafka", "messaging.operation.name": "process", "messaging.operation.type": "process",
            "messaging.destination.name": bank.topic, "messaging.destination.partition.id": "0",
            "messaging.kafka.offset": 0, "messaging.consumer.group.name": bank.service, "messaging.message.id": "early",
        },
    });
    assert_eq!(*early, expected);
    let traceparent = PARENT.replace(SPAN_ID, early["span_id"].as_str().unwrap());
    assert_eq!(
        outbox_rows(&rig)[1]["metadata"],
        json!({ "baggage": "routing-key=k7", "traceparent": traceparent })
    );
    assert_eq!(failures.len(), 2);
    for failure in failures {
        assert_eq!(failure["is_error"], true);
        assert_eq!(failure["attributes"]["error.type"], "_OTHER");
        assert!(!failure.to_string().contains("private"));
    }
}

#[test]
fn a_gated_consumer_announces_its_gate_and_has_spans_only_for_its_own_records() {
    let rig = Rig::for_consumers();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-1", "k7");
    let bank = Bank::on(&rig, &rig.name, &map.topic, json!({}));
    for key in ["k7", "free"] {
        bank.send(None, "{}", 0, &[("routing-key", key), ("traceparent", PARENT)]);
    }
    let path = rig.folder.join("spans");
    let url = rig.pg.url();
    let variables =
        [("DRIVER_SPANS", path.to_str().unwrap()), ("DRIVER_FAIL_AT", "1"), ("DRIVER_DATABASE", &url)];
    let _baseline = map.consume(Kit::Rust, "", &variables);
    let spans = wait_for_spans(&path, 2);
    for (span, is_error) in spans.iter().zip([true, false]) {
        assert_eq!(span["attributes"]["messaging.kafka.offset"], 1);
        assert_eq!(span["parent_id"], SPAN_ID);
        assert_eq!(span["is_error"], is_error);
    }
    let traceparent = PARENT.replace(SPAN_ID, spans[1]["span_id"].as_str().unwrap());
    assert_eq!(
        outbox_rows(&rig)[0]["metadata"],
        json!({ "baggage": "routing-key=free", "traceparent": traceparent })
    );

    let observer = rig.kafka.consumer("read_committed");
    let groups = observer.fetch_group_list(Some(&rig.name), Duration::from_secs(30)).unwrap();
    assert_eq!(groups.groups()[0].members()[0].client_id(), format!("rdkafka-outfall-gate[{}]", rig.name));
}

/// A route map whose one sandbox owns every record with the key `k7`. It answers with the statuses that a test sets.
struct FaultyRouteMap {
    url: String,
    /// The status for a gate that resolves its sandbox.
    resolve_status: Arc<AtomicU16>,
    report_status: Arc<AtomicU16>,
    reports: Arc<Mutex<Vec<Value>>>,
    runtime: Runtime,
}

impl FaultyRouteMap {
    fn start(bank: &Bank<'_>) -> FaultyRouteMap {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let map = FaultyRouteMap {
            url: format!("http://{}", listener.local_addr().unwrap()),
            resolve_status: Arc::new(200.into()),
            report_status: Arc::new(200.into()),
            reports: Arc::default(),
            runtime,
        };
        let status_of = |status: &AtomicU16| StatusCode::from_u16(status.load(SeqCst)).unwrap();

        let claim = json!({ "key": "k7", "sandbox": SANDBOX_ID, "start": { &bank.topic: {} }, "end": null });
        let sealed = json!({ &bank.topic: { "0": "100" } });
        let snapshot = json!({ "service": bank.service, "store": "s", "sealed": sealed, "claims": [claim] });
        let group = format!("{}.{SANDBOX_ID}", bank.service);
        let resolve_status = map.resolve_status.clone();
        let resolve = move |Query(query): Query<Value>| async move {
            let message = format!("{} has a member without a gate", query["baseline_group"]);
            let reply = json!({ "sandbox": SANDBOX_ID, "group": group, "state": "open", "message": message });
            (status_of(&resolve_status), Json(reply))
        };
        let report_status = map.report_status.clone();
        let reports = map.reports.clone();
        let report = move |path: extract::Path<(String, String)>, Json(report): Json<Value>| async move {
            assert_eq!(path.1, SANDBOX_ID);
            reports.lock().unwrap().push(report);
            status_of(&report_status)
        };
        let routes = Router::new()
            .route("/snapshot", get(move || async move { Json(snapshot) }))
            .route("/sandboxes/{name}", get(resolve))
            .route("/sandboxes/{name}/parked", post(report));
        let router = Router::new().nest("/v1/services/{service}", routes);
        map.runtime.spawn(async move { axum::serve(listener, router).await });
        map
    }

    fn start_sandbox(&self, bank: &Bank<'_>) -> Driver {
        bank.start_with(Kit::Rust, &[("OUTFALL_ROUTES_URL", &self.url), ("OUTFALL_SANDBOX", "pr-1")])
    }

    fn reported_counts(&self) -> Vec<i64> {
        self.reports.lock().unwrap().iter().map(|report| report["count"].as_i64().unwrap()).collect()
    }
}

#[test]
fn a_sandbox_whose_baseline_has_no_gate_fails_with_the_route_maps_message() {
    let rig = Rig::for_consumers();
    let bank = Bank::new(&rig, "ungated", 1, json!({}));
    let map = FaultyRouteMap::start(&bank);
    map.resolve_status.store(409, SeqCst);
    let refused = map.start_sandbox(&bank).process.finish().exits(1);
    refused.says(&[&format!("{:?} has a member without a gate", bank.service)]).never_says("sandbox list");
}

#[test]
fn a_dead_letters_offset_is_committed_only_after_the_route_map_has_its_report() {
    let rig = Rig::for_consumers();
    let bank = Bank::new(&rig, "reports", 1, json!({ "attempts": 1, "dead_letter_topic": 1 }));
    let map = FaultyRouteMap::start(&bank);
    let committed = || rig.kafka.committed_offset(&format!("{}.{SANDBOX_ID}", bank.service), &bank.topic, 0);
    rig.pg.execute("INSERT INTO poisons VALUES ('poisoned')");
    map.report_status.store(503, SeqCst);
    for id in ["good", "poisoned"] {
        bank.send(Some("ana"), "{}", 0, &[("id", id), ("routing-key", "k7")]);
    }
    let sandbox = map.start_sandbox(&bank);
    wait_for("the report to be retried", || map.reported_counts().len() >= 4 && committed().is_some());
    assert_eq!(committed(), Some(1));
    map.report_status.store(200, SeqCst);
    wait_for("the dead letter's offset", || committed() == Some(2));
    assert!(map.reported_counts().iter().all(|count| *count == 1));
    assert_eq!(rig.kafka.records(&bank.dead_letter_topic).len(), 1);
    sandbox.process.wait_for_log(&format!("--service {} --sandbox {SANDBOX_ID}`", bank.service));

    // A retry that succeeds is reported too. While that report fails, the handler does not run again.
    map.report_status.store(503, SeqCst);
    rig.pg.execute("DELETE FROM poisons");
    bank.inbox(&format!("retry --all --sandbox {SANDBOX_ID}")).succeeds();
    wait_for("an empty report to be retried", || map.reported_counts().ends_with(&[0, 0]));
    assert_eq!(bank.journal("ana"), "good poisoned");
}
