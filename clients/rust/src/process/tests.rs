//! Runs the shared cases in `clients/vectors/` that need the processor's private types.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde_json::{Value, from_value, json};

use super::dead_letters::{dead_letter_headers, sanitize_cause};
use super::options::Options;
use super::window::Window;
use crate::event::Event;

fn vectors(name: &str) -> Value {
    let path = format!("{}/../vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn the_window_keeps_order_and_commits_only_what_is_done() {
    let start = Instant::now();
    let time = |value: &Value| start + Duration::from_secs(value.as_u64().unwrap());
    let partition_id = |value: &Value| ("t".to_owned(), value.as_i64().unwrap() as i32);
    for case in vectors("window")["cases"].as_array().unwrap() {
        let mut window = Window::new(4, 100);
        let mut taken = HashMap::new();
        for step in case["steps"].as_array().unwrap() {
            let check =
                |found: Value, index: usize| assert_eq!(found, step[index], "{}: {step}", case["name"]);
            match step[0].as_str().unwrap() {
                "add" => {
                    let lane = step[4].as_str().map(|key| ("t".into(), key.into()));
                    window.add(
                        partition_id(&step[2]),
                        step[3].as_i64(),
                        lane,
                        step[5].as_u64().unwrap() as usize,
                        &step[1],
                    );
                }
                "skip" => window.skip(partition_id(&step[1]), step[2].as_i64().unwrap()),
                "take" => {
                    let job = window.take(time(&step[1]));
                    check(json!(job.as_ref().map(|job| job.task)), 2);
                    taken.extend(job.map(|job| (job.task, job)));
                }
                "finish" => window.finish(taken.remove(&step[1]).unwrap()),
                "delay" => window.delay(taken.remove(&step[1]).unwrap(), time(&step[2])),
                "revoke" => window.revoke(&[partition_id(&step[1])]),
                "forget" => window.forget_revoked(),
                "offsets" => check(
                    json!(BTreeMap::from_iter(
                        window.offsets().iter().map(|((_, partition), offset)| (*partition, offset))
                    )),
                    1,
                ),
                "room" => check(json!(window.has_room()), 1),
                "running" => check(json!(window.is_revoked_job_running()), 1),
                unknown => panic!("{unknown}"),
            }
        }
    }
}

#[test]
fn a_dead_letter_has_its_headers_its_origin_and_the_error() {
    let headers = |value: &Value| {
        let pairs: Vec<(String, Option<String>)> = from_value(value.clone()).unwrap();
        Vec::from_iter(pairs.into_iter().map(|(name, value)| (name, value.map(String::into_bytes))))
    };
    for case in vectors("letters")["cases"].as_array().unwrap() {
        let event = Event {
            topic: "orders".into(),
            partition: 2,
            offset: 17,
            timestamp_ms: 1000,
            headers: headers(&case["headers"]),
            ..Event::default()
        };
        let cause = sanitize_cause(case["error"].as_str().unwrap());
        assert_eq!(
            dead_letter_headers(&event, "billing", case["sandbox"].as_str(), 5, &cause),
            headers(&case["expected"])
        );
    }
    assert_eq!(sanitize_cause(&"é".repeat(5000)), "é".repeat(1000));
}

#[test]
fn pauses_double_up_to_their_limit() {
    for (failures, pause) in from_value::<Vec<(u32, u64)>>(vectors("letters")["pauses"].clone()).unwrap() {
        assert_eq!(Options::default().pause_after(failures), Duration::from_millis(pause));
    }
}
