//! The cases that every kit must pass.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde_json::{Value, from_value, json};

use super::Options;
use super::letters::{cause_of, headers_for};
use super::window::Window;
use crate::Event;

fn vectors(name: &str) -> Value {
    let path = format!("{}/../vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn the_window_keeps_order_and_commits_only_what_is_done() {
    let start = Instant::now();
    let time = |value: &Value| start + Duration::from_secs(value.as_u64().unwrap());
    let place = |value: &Value| ("t".to_owned(), value.as_i64().unwrap() as i32);
    for case in vectors("window")["cases"].as_array().unwrap() {
        let (mut window, mut taken) = (Window::new(4, 100), HashMap::new());
        for step in case["steps"].as_array().unwrap() {
            let check = |found: Value, at: usize| assert_eq!(found, step[at], "{}: {step}", case["name"]);
            match step[0].as_str().unwrap() {
                "add" => {
                    let lane = step[4].as_str().map(|key| ("t".into(), key.into()));
                    window.add(
                        place(&step[2]),
                        step[3].as_i64(),
                        lane,
                        step[5].as_u64().unwrap() as usize,
                        &step[1],
                    );
                }
                "skip" => window.skip(place(&step[1]), step[2].as_i64().unwrap()),
                "take" => {
                    let job = window.take(time(&step[1]));
                    check(json!(job.as_ref().map(|job| job.task)), 2);
                    taken.extend(job.map(|job| (job.task, job)));
                }
                "finish" => window.finish(taken.remove(&step[1]).unwrap()),
                "delay" => window.delay(taken.remove(&step[1]).unwrap(), time(&step[2])),
                "revoke" => window.revoke(&[place(&step[1])]),
                "forget" => window.forget_revoked(),
                "offsets" => {
                    check(json!(BTreeMap::from_iter(window.offsets().iter().map(|(at, end)| (at.1, end)))), 1)
                }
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
        let (topic, headers_given) = ("orders".into(), headers(&case["headers"]));
        let event = Event {
            topic,
            partition: 2,
            offset: 17,
            timestamp_ms: 1000,
            headers: headers_given,
            ..Event::default()
        };
        let cause = cause_of(case["error"].as_str().unwrap());
        assert_eq!(
            headers_for(&event, "billing", case["sandbox"].as_str(), 5, &cause),
            headers(&case["expected"])
        );
    }
    assert_eq!(cause_of(&"é".repeat(5000)), "é".repeat(1000));
}

#[test]
fn pauses_double_up_to_their_limit() {
    for (failures, pause) in from_value::<Vec<(u32, u64)>>(vectors("letters")["pauses"].clone()).unwrap() {
        assert_eq!(Options::default().pause_after(failures), Duration::from_millis(pause));
    }
}
