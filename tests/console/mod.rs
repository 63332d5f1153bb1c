//! The console in a real Chromium, against a running worker. Screenshots are saved in `target/screenshots`.

mod dead_letters;
mod searching;
mod states;

use serde_json::json;

use crate::rig::*;

/// HTML that the tests put into events. The console must show it as text.
const MARKUP: &str = "<img src=x onerror=alert(1)><b id=planted>";

fn open_console(bridge: &Bridge) -> Browser {
    Browser::open(&format!("http://{}/console", bridge.listen))
}

/// Opens one tab of the rig's connector.
fn open_tab(rig: &Rig, bridge: &Bridge, view: &str) -> Browser {
    Browser::open(&format!("http://{}/console#connector={}&view={view}", bridge.listen, rig.name))
}

/// Asserts that no element of [`MARKUP`] is in the page, and that the browser has reported no problem.
#[track_caller]
fn assert_markup_was_escaped(browser: &Browser) {
    assert_eq!(browser.evaluate("document.querySelectorAll('#planted, img[src=x]').length"), 0);
    browser.assert_clean();
}

#[test]
fn a_fault_shows_with_its_fix_and_clears_and_the_keyboard_pauses_and_resumes() {
    let rig = Rig::new();
    let (bridge, _) = rig.start_worker(&[&rig.connector_path()]);
    let browser = open_console(&bridge);
    browser.wait_for_text(&["All is well", &rig.name, "Flowing"]);
    browser.tab_to(&rig.name);
    browser.press(Browser::ENTER);
    browser.wait_for_text(&["Partition skew"]);
    wait_for("a rate on the chart, and a hot key", || {
        // Three events in ten have the same key.
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid) SELECT CASE WHEN n > 3 THEN md5(random()::text) ELSE '{MARKUP}' END FROM generate_series(1, 10) n"));
        let text = browser.text();
        text.contains(MARKUP)
            && text.contains("30%")
            && browser.evaluate("document.querySelector('svg').ariaLabel.endsWith('peak 0')") == false
    });
    browser.wait_for_text(&[&rig.topic("account"), "Retained WAL", "Lag"]);
    browser.take_screenshots("status");

    browser.tab_to("Pause");
    browser.press(Browser::ENTER);
    browser.wait_for_text(&["Paused", "Postgres keeps its WAL"]);
    assert_eq!(rig.slot_column("active"), "false");
    assert_eq!(browser.focused_text(), json!("Resume"));

    // The connector resumes with a column missing, and fails.
    rig.pg.execute("ALTER TABLE outbox RENAME payload TO body");
    browser.press(Browser::ENTER);
    browser.wait_for_text(&[
        "Failed",
        "has no column \"payload\"",
        "Fix: ",
        "Set payload in its [[outbox]] section",
    ]);
    browser.click("Connectors");
    browser.wait_for_text(&["1 connector needs attention", "has no column"]);
    browser.take_screenshots("fault");

    rig.pg.execute("ALTER TABLE outbox RENAME body TO payload");
    browser.click(&rig.name);
    browser.click("Restart");
    browser.wait_for_text(&["Flowing", "Asked it to restart"]);
    browser.wait_until_text_is_gone("has no column");
    rig.wait_for_exactly_once();
    assert_markup_was_escaped(&browser);
    drop(bridge);
    browser.wait_for_text(&["The worker does not answer"]);
}

#[test]
fn a_standby_worker_or_one_without_kafka_does_not_say_that_all_is_well() {
    let rig = Rig::new();
    let _bridge = rig.start();
    let standby_worker = rig.spawn();
    let browser = open_console(&standby_worker);
    browser.wait_for_text(&["Standing by for 1 connector", "Another worker holds the slot"]);

    // This worker cannot read the shared connectors, because no broker listens at its address.
    let listen = format!("127.0.0.1:{}", free_port());
    let absent_broker = format!("127.0.0.1:{}", free_port());
    let mut isolated_worker =
        Bridge::spawn(outfall().args(["run", "--listen", &listen, "--brokers", &absent_broker]));
    isolated_worker.listen = listen;
    wait_for("the listener", || isolated_worker.get("/console").is_some());
    browser.go(&format!("http://{}/console", isolated_worker.listen));
    browser.wait_for_text(&["Some connectors may be missing", "Kafka"]);
    browser.wait_until_text_is_gone("No connectors yet");
}

#[test]
fn the_tail_shows_markup_as_text_and_follows_its_filter() {
    let rig = Rig::new();
    let bridge = rig.start();
    let emit = |key: &str, payload: &str, metadata: &str| {
        rig.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload, metadata) VALUES ('{key}', '{payload}', '{metadata}')"
        ))
    };
    // The page must shorten a long value, keep every digit of a number, and escape markup and
    // the character that reverses the direction of text.
    emit("long", &json!("é".repeat(50_000)).to_string(), "{}");
    emit("a&b=c", r#"{"sum": 9007199254740993.10}"#, "{}");
    emit(
        MARKUP,
        &json!({ "note": format!("{MARKUP}\u{202e}") }).to_string(),
        &json!({ "routing-key": "k7", MARKUP: MARKUP }).to_string(),
    );
    let browser = open_console(&bridge);
    browser.click(&rig.name);
    browser.wait_for_text(&["Pausing needs a worker with --brokers"]);
    browser.click("Live tail");
    browser.wait_for_text(&[
        "9007199254740993.10",
        "é … 97.7 KiB in all",
        "routing-key=k7",
        &format!("{MARKUP}\\u{{202e}}"),
    ]);
    assert_eq!(browser.text().matches(MARKUP).count(), 4);
    browser.take_screenshots("tail");

    browser.fill("routing_key", &format!("k7{}", Browser::ENTER));
    browser.wait_for_text(&["The newest 1 of 1 record", MARKUP]);
    browser.fill("routing_key", &format!("k8{}", Browser::ENTER));
    browser.wait_for_text(&["No recent record matches"]);
    browser.fill("routing_key", "");
    browser.fill("key", &format!("a&b=c{}", Browser::ENTER));
    browser.wait_for_text(&["The newest 1 of 1 record", "9007199254740993.10"]);
    emit("other", "\"passed over\"", "{}");
    emit("a&b=c", "\"just now\"", "{}");
    browser.wait_for_text(&["The newest 2 of 2 records", "just now"]);
    assert_markup_was_escaped(&browser);
    drop(browser);

    // Each filter starts a tail of its own, and the worker limits their number.
    let tail_status =
        |key: usize| bridge.get(&format!("/console/api/tail?connector={}&key={key}", rig.name)).unwrap().0;
    assert!((0..9).map(tail_status).any(|status| status == 429));
    wait_for("tails that nobody watches to end", || tail_status(9) == 200);
}

#[test]
fn the_tail_reports_a_kafka_outage_and_continues_after_it() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    let tail = || {
        let (_, body) = bridge.get(&format!("/console/api/tail?connector={}", rig.name)).unwrap();
        serde_json::from_str::<serde_json::Value>(&body).unwrap()
    };
    rig.insert(1);
    wait_for("the first record", || tail()["matched"] == 1);
    proxy.set(NetworkCondition::Refuse);
    proxy.reset();
    wait_for("the outage to show", || tail()["problem"].to_string().contains("Kafka"));
    rig.insert(1);
    proxy.set(NetworkCondition::Normal);
    wait_for("the second record", || {
        let reply = tail();
        reply["matched"] == 2 && reply["problem"].is_null()
    });
}

#[test]
fn an_operation_beyond_the_concurrency_limit_is_refused_at_once() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let bridge = rig.start();
    let mut blocker = rig.pg.client();
    let list = || bridge.get(&format!("/console/api/dead-letters?connector={}", rig.name)).unwrap();
    // The lock keeps 16 requests waiting, so the 17th exceeds the limit.
    blocker.batch_execute("BEGIN; LOCK outfall.dead_letters").unwrap();
    std::thread::scope(|scope| {
        let calls = Vec::from_iter((0..17).map(|_| scope.spawn(list)));
        wait_for("a refusal", || calls.iter().any(|call| call.is_finished()));
        blocker.batch_execute("COMMIT").unwrap();
        let replies = calls.into_iter().map(|call| call.join().unwrap());
        let refused = Vec::from_iter(replies.filter(|(status, _)| *status != 200));
        assert!(matches!(&refused[..], [(429, body)] if body.contains("16 operations")), "{refused:?}");
    });
    assert_eq!(list().0, 200);
}

#[test]
fn sandboxes_and_contracts_are_shown_only_with_the_token() {
    let mut rig = Rig::new();
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/contracts");
    rig.file.extra_sections = format!(
        "[registry]\nurl = '{}'\n[[contract]]\ntopic = '{}'\nschema = '{samples}/withdrawn.avsc'\nreaders = '{samples}/readers'",
        Registry::shared().url(),
        rig.topic("account")
    );
    rig.variables.push(("OUTFALL_API_TOKEN", format!("{SECRET_MARKER}0123456789")));
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-12", "k7,<b>k8");
    let bridge = rig.spawn_with(&[("OUTFALL_ROUTES_URL", &map.url())]);
    bridge.wait_for_state("streaming");
    for path in ["/console", "/console/app.js", "/console/api/overview", "/console/api/sandboxes"] {
        assert_eq!(bridge.get(path).unwrap().0, 401, "{path}");
    }

    // A browser sends the token as the password of basic authentication.
    let browser = Browser::open(&format!("http://me:{SECRET_MARKER}0123456789@{}/console/", bridge.listen));
    browser.click(&rig.name);
    browser.click("Contracts");
    browser.wait_for_text(&[
        &format!("Subject {}-value · version 1", rig.topic("account")),
        "ledger",
        "accounting",
        "/sum/amount",
    ]);
    browser.take_screenshots("contracts");
    browser.click("Sandboxes");
    browser.wait_for_text(&["pr-12", "open", "k7", "<b>k8", &map.topic]);
    browser.take_screenshots("sandboxes");
    map.sandbox("release pr-12").succeeds();
    browser.wait_for_text(&["No key is claimed"]);
    map.kill();
    browser.wait_for_text(&["does not answer", "Check the URL"]);
    browser.assert_clean();
}
