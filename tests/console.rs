//! The console in real Chromium, against a running worker. The pictures go to `target/screenshots`.

use serde_json::json;

use crate::rig::*;

const MARKUP: &str = "<img src=x onerror=alert(1)><b id=planted>";

fn console(bridge: &Bridge) -> Browser {
    Browser::open(&format!("http://{}/console", bridge.listen))
}

#[track_caller]
fn assert_all_is_text(browser: &Browser) {
    assert_eq!(browser.evaluate("document.querySelectorAll('#planted, img[src=x]').length"), 0);
    browser.assert_clean();
}

#[test]
fn a_fault_shows_with_its_fix_and_clears_and_the_keyboard_pauses_and_resumes() {
    let rig = Rig::new();
    let (bridge, _) = rig.worker(&[&rig.path()]);
    let browser = console(&bridge);
    browser.shows(&["All is well", &rig.name, "Flowing"]);
    browser.tab_to(&rig.name);
    browser.press(Browser::ENTER);
    browser.shows(&["Partition skew"]);
    wait_for("a rate on the chart, and a hot key", || {
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid) SELECT CASE WHEN n > 3 THEN md5(random()::text) ELSE '{MARKUP}' END FROM generate_series(1, 10) n"));
        let text = browser.text();
        text.contains(MARKUP)
            && text.contains("30%")
            && browser.evaluate("document.querySelector('svg').ariaLabel.endsWith('peak 0')") == false
    });
    browser.shows(&[&rig.topic("account"), "Retained WAL", "Lag"]);
    browser.shoot("status");

    browser.tab_to("Pause");
    browser.press(Browser::ENTER);
    browser.shows(&["Paused", "Postgres keeps its WAL"]);
    assert_eq!((rig.slot_figure("active"), browser.focus()), ("false".into(), json!("Resume")));
    rig.pg.execute("ALTER TABLE outbox RENAME payload TO body");
    browser.press(Browser::ENTER);
    browser.shows(&["Failed", "has no column \"payload\"", "Fix: ", "Set payload in its [[outbox]] section"]);
    browser.click("Connectors");
    browser.shows(&["1 connector needs attention", "has no column"]);
    browser.shoot("fault");
    rig.pg.execute("ALTER TABLE outbox RENAME body TO payload");
    browser.click(&rig.name);
    browser.click("Restart");
    browser.shows(&["Flowing", "Asked it to restart"]);
    browser.loses("has no column");
    rig.wait_for_exactly_once();
    assert_all_is_text(&browser);
    drop(bridge);
    browser.shows(&["The worker does not answer"]);
}

#[test]
fn a_worker_that_cannot_know_does_not_say_that_all_is_well() {
    let rig = Rig::new();
    let (_bridge, standby) = (rig.start(), rig.spawn());
    let browser = console(&standby);
    browser.shows(&["Standing by for 1 connector", "Another worker holds the slot"]);
    let [listen, nobody] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let mut cut_off = Bridge::spawn(outfall().args(["run", "--listen", &listen, "--brokers", &nobody]));
    cut_off.listen = listen;
    wait_for("the listener", || cut_off.get("/console").is_some());
    browser.go(&format!("http://{}/console", cut_off.listen));
    browser.shows(&["Some connectors may be missing", "Kafka"]);
    browser.loses("No connectors yet");
}

#[test]
fn the_tail_shows_markup_as_text_and_follows_its_filter() {
    let rig = Rig::new();
    let (bridge, emit) = (rig.start(), |key: &str, payload: &str, metadata: &str| {
        rig.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload, metadata) VALUES ('{key}', '{payload}', '{metadata}')"
        ))
    });
    emit("long", &json!("é".repeat(50_000)).to_string(), "{}");
    emit("a&b=c", r#"{"sum": 9007199254740993.10}"#, "{}");
    emit(
        MARKUP,
        &json!({ "note": format!("{MARKUP}\u{202e}") }).to_string(),
        &json!({ "routing-key": "k7", MARKUP: MARKUP }).to_string(),
    );
    let browser = console(&bridge);
    browser.click(&rig.name);
    browser.shows(&["Pausing needs a worker with --brokers"]);
    browser.click("Live tail");
    browser.shows(&[
        "9007199254740993.10",
        "é … 97.7 KiB in all",
        "routing-key=k7",
        &format!("{MARKUP}\\u{{202e}}"),
    ]);
    assert_eq!(browser.text().matches(MARKUP).count(), 4);
    browser.shoot("tail");
    browser.fill("routing_key", &format!("k7{}", Browser::ENTER));
    browser.shows(&["The newest 1 of 1 record", MARKUP]);
    browser.fill("routing_key", &format!("k8{}", Browser::ENTER));
    browser.shows(&["No recent record matches"]);
    browser.fill("routing_key", "");
    browser.fill("key", &format!("a&b=c{}", Browser::ENTER));
    browser.shows(&["The newest 1 of 1 record", "9007199254740993.10"]);
    emit("other", "\"passed over\"", "{}");
    emit("a&b=c", "\"just now\"", "{}");
    browser.shows(&["The newest 2 of 2 records", "just now"]);
    assert_all_is_text(&browser);
    drop(browser);
    let tail =
        |key: usize| bridge.get(&format!("/console/api/tail?connector={}&key={key}", rig.name)).unwrap().0;
    assert!((0..9).map(tail).any(|status| status == 429));
    wait_for("tails that nobody watches to end", || tail(9) == 200);
}

#[test]
fn the_tail_says_that_kafka_is_away_and_goes_on_when_it_is_back() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    let tail = || {
        let (_, body) = bridge.get(&format!("/console/api/tail?connector={}", rig.name)).unwrap();
        serde_json::from_str::<serde_json::Value>(&body).unwrap()
    };
    rig.insert(1);
    wait_for("the first record", || tail()["matched"] == 1);
    proxy.set(Weather::Refuse);
    proxy.reset();
    wait_for("the outage to show", || tail()["problem"].to_string().contains("Kafka"));
    rig.insert(1);
    proxy.set(Weather::Clear);
    wait_for("the second record", || {
        let reply = tail();
        reply["matched"] == 2 && reply["problem"].is_null()
    });
}

#[test]
fn an_operation_too_many_is_refused_at_once() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let (bridge, mut blocker) = (rig.start(), rig.pg.client());
    let list = || bridge.get(&format!("/console/api/dead-letters?connector={}", rig.name)).unwrap();
    blocker.batch_execute("BEGIN; LOCK outfall.dead_letters").unwrap();
    std::thread::scope(|scope| {
        let calls = Vec::from_iter((0..17).map(|_| scope.spawn(list)));
        wait_for("a refusal", || calls.iter().any(|call| call.is_finished()));
        blocker.batch_execute("COMMIT").unwrap();
        let replies = calls.into_iter().map(|call| call.join().unwrap());
        let refused = Vec::from_iter(replies.filter(|(status, _)| *status != 200));
        assert!(matches!(&refused[..], [(429, why)] if why.contains("16 operations")), "{refused:?}");
    });
    assert_eq!(list().0, 200);
}

#[test]
fn a_dead_letter_is_corrected_and_retried_or_discarded_once_that_is_confirmed() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let bridge = rig.start();
    for (key, metadata) in [(MARKUP, "[1]"), (MARKUP, "{}"), ("bob", "[2]")] {
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload, metadata) VALUES ('{key}', '\"</textarea>{MARKUP}\"', '{metadata}')"));
    }
    let browser = console(&bridge);
    browser.shows(&["Waiting as dead letters: 3 events"]);
    browser.click("Look at them");
    browser.shows(&[MARKUP, "holds a JSON array", "behind an earlier event"]);
    browser.shoot("dead-letters");
    browser.click("Retry");
    browser.shows(&[&format!("Retry the event 1 of {MARKUP}?"), &format!("Connector {}", rig.name)]);
    browser.click("Retry");
    browser.shows(&["Tried 1 event. Still waiting: 1"]);
    browser.click("Inspect");
    browser.fill("metadata", "{broken");
    browser.shoot("dead-letter");
    assert_all_is_text(&browser);
    browser.click("Retry");
    browser.shows(&["the new value of \"metadata\" is not JSON"]);
    assert_eq!(browser.evaluate("document.querySelector('dialog[open] [name=metadata]').value"), "{broken");
    browser.fill("metadata", r#"{"routing-key": "k7"}"#);
    browser.click("Retry");
    browser.shows(&["Published 1 event"]);
    browser.loses(MARKUP);
    let published = Vec::from_iter(
        rig.wait_for_records(2).iter().map(|it| (it.header("id").unwrap(), it.header("routing-key"))),
    );
    assert_eq!(published, [("1".into(), Some("k7".into())), ("2".into(), None)]);

    browser.click("Inspect");
    browser.fill("metadata", "[3]");
    browser.click("Retry");
    browser.shows(&["Still waiting: 1", "corrected"]);

    let discarded = || rig.pg.number("SELECT count(discarded_at) FROM outfall.dead_letters");
    browser.click("Discard");
    browser.shows(&["Discard the event", "They are never published"]);
    browser.press(Browser::ESCAPE);
    browser.shows(&["Discard all"]);
    assert_eq!(discarded(), 0);
    browser.click("Discard all");
    browser.shows(&["Discard every dead letter?"]);
    browser.click("Discard");
    browser.shows(&["Discarded 1 event", "No event waits"]);
    assert_eq!(
        (discarded(), rig.records().len(), rig.pg.number("SELECT count(*) FROM outfall.audit")),
        (1, 2, 4)
    );
    assert_all_is_text(&browser);
}

#[test]
fn sandboxes_and_contracts_show_to_whoever_has_the_token() {
    let (mut rig, samples) = (Rig::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/contracts"));
    rig.file.tail = format!(
        "[registry]\nurl = '{}'\n[[contract]]\ntopic = '{}'\nschema = '{samples}/withdrawn.avsc'\nreaders = '{samples}/readers'",
        Registry::shared().url(),
        rig.topic("account")
    );
    rig.variables.push(("OUTFALL_API_TOKEN", format!("{MARKER}0123456789")));
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-12", "k7,<b>k8");
    let bridge = rig.spawn_with(&[("OUTFALL_ROUTES_URL", &map.url())]);
    bridge.wait_for_state("streaming");
    for path in ["/console", "/console/app.js", "/console/api/overview", "/console/api/sandboxes"] {
        assert_eq!(bridge.get(path).unwrap().0, 401, "{path}");
    }
    let browser = Browser::open(&format!("http://me:{MARKER}0123456789@{}/console/", bridge.listen));
    browser.click(&rig.name);
    browser.click("Contracts");
    browser.shows(&[
        &format!("Subject {}-value · version 1", rig.topic("account")),
        "ledger",
        "accounting",
        "/sum/amount",
    ]);
    browser.shoot("contracts");
    browser.click("Sandboxes");
    browser.shows(&["pr-12", "open", "k7", "<b>k8", &map.topic]);
    browser.shoot("sandboxes");
    map.sandbox("release pr-12").succeeds();
    browser.shows(&["No key is claimed"]);
    map.kill();
    browser.shows(&["does not answer", "Check the URL"]);
    browser.assert_clean();
}
