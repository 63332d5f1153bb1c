//! Runs the shared cases in `clients/vectors/`, which every kit must pass.

use outfall_kit::headers::BaggageMembers;
use outfall_kit::snapshot::{Owner, Routes, Snapshot};
use serde_json::{Value, json};

fn vectors(name: &str) -> Value {
    let path = format!("{}/../vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn cases(name: &str) -> Vec<Value> {
    let cases = vectors(name)["cases"].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

#[test]
fn headers_give_the_key_and_the_baggage() {
    let bytes =
        |value: &Value| value.as_str().map(Vec::from).or_else(|| hex::decode(value["hex"].as_str()?).ok());
    for case in cases("headers") {
        let headers: Vec<_> = case["headers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pair| (bytes(&pair[0]).unwrap(), bytes(&pair[1])))
            .collect();
        let members = BaggageMembers::read(headers.iter().map(|(name, value)| (&name[..], value.as_deref())));
        assert_eq!(members.routing_key(), case["key"].as_str(), "{}", case["name"]);
        assert!(case.get("baggage").is_none_or(|baggage| *baggage == json!(members.0)), "{}", case["name"]);
    }
}

#[test]
fn baggage_is_written_with_the_key_first() {
    for case in cases("stamps") {
        let pairs = case["baggage"].as_object().unwrap().iter();
        let members =
            BaggageMembers(pairs.map(|(name, value)| (&**name, value.as_str().unwrap().into())).collect());
        assert_eq!(members.to_header().as_deref(), case["header"].as_str(), "{}", case["name"]);
    }
}

#[test]
fn each_boundary_has_one_owner() {
    let snapshot: Snapshot = serde_json::from_value(vectors("decisions")["snapshot"].clone()).unwrap();
    let routes = Routes::from(snapshot);
    for case in cases("decisions") {
        let partition = case["partition"].as_i64().unwrap() as i32;
        let offset = case["offset"].as_str().unwrap().parse().unwrap();
        let owner =
            match routes.owner(case["topic"].as_str().unwrap(), partition, offset, case["key"].as_str()) {
                Owner::Baseline => Some("baseline"),
                Owner::Sandbox(claim) => Some(&*claim.sandbox),
                Owner::NotYetKnown => None,
            };
        assert_eq!(owner, case["owner"].as_str(), "{}", case["name"]);
    }
}

#[test]
fn only_a_whole_snapshot_of_the_right_service_is_used() {
    for case in cases("replies") {
        let parsed = Snapshot::parse(case["body"].as_str().unwrap().as_bytes(), "billing", "orders");
        assert_eq!(json!(parsed.is_some()), case["is_usable"], "{}", case["name"]);
    }
}

#[cfg(feature = "kafka")]
#[test]
fn a_record_is_stamped_unless_it_has_a_key_of_its_own() {
    use rdkafka::message::{Header, Headers, OwnedHeaders};
    let stamp = |baggage: &str| {
        let stamped =
            outfall_kit::stamp(OwnedHeaders::new().insert(Header { key: "baggage", value: Some(baggage) }));
        stamped
            .iter()
            .map(|header| format!("{}: {}", header.key, str::from_utf8(header.value.unwrap()).unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(stamp("own=1"), ["baggage: own=1"]);
    let members = BaggageMembers::read([(&b"baggage"[..], Some(&b"sd-routing-key=k7"[..]))]);
    let _active = outfall_kit::baggage::context_of(&members).attach();
    assert_eq!(stamp("own=1"), ["routing-key: k7", "baggage: routing-key=k7,own=1,sd-routing-key=k7"]);
    assert_eq!(stamp("routing-key=mine"), ["baggage: routing-key=mine"]);
}
