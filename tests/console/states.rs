//! The console says what is so when a connector is blocked, paused or cut off.

use serde_json::Value;

use super::{open_console, open_tab};
use crate::rig::*;

#[test]
fn a_connector_that_waits_for_an_open_transaction_needs_attention() {
    let rig = Rig::new();
    let mut open = rig.pg.client();
    open.batch_execute("BEGIN; INSERT INTO ledger VALUES (1)").unwrap();
    let pid: i32 = open.query_one("SELECT pg_backend_pid()", &[]).unwrap().get(0);
    let bridge = rig.spawn();
    wait_for("the listener", || bridge.get("/console").is_some());
    let browser = open_console(&bridge);
    browser.wait_for_text(&[
        "1 connector needs attention",
        "Blocked",
        &format!("pg_terminate_backend({pid})"),
    ]);
    browser.take_screenshots("blocked");
    open.batch_execute("ROLLBACK").unwrap();
    browser.wait_for_text(&["All is well"]);
}

#[test]
fn a_slot_that_is_lost_during_a_pause_is_shown_with_a_fix_that_works() {
    let mut rig = Rig::new();
    rig.catch_up();
    // The connector has no brokers of its own, so a command needs the worker's.
    let text = std::fs::read_to_string(rig.connector_path()).unwrap();
    rig.folder = rig.folder.join("inherited");
    std::fs::create_dir(&rig.folder).unwrap();
    let path = rig.write_file(&format!("{}.toml", rig.name), text.replace("brokers =", "# brokers ="));
    let (bridge, api) = rig.start_worker(&[&path]);
    bridge.wait_for_state("streaming");
    api.call_ok("PUT", &format!("/connectors/{}/pause", rig.name), &Value::Null);
    bridge.wait_for_state("paused");
    wait_for("the lag to grow", || bridge.metric("outfall_lag_seconds", "") > Some(1.0));
    rig.insert(3);
    rig.drop_slot();
    let browser = open_tab(&rig, &bridge, "status");
    browser.wait_for_text(&["slot-lost", "lost while the connector was paused"]);
    assert!(!browser.text().contains("Postgres keeps its WAL"));
    browser.take_screenshots("lost-in-pause");

    let command = browser.evaluate("document.querySelector('.callout.bad code').innerText");
    Bridge::spawn(outfall().args(command.as_str().unwrap().split(' ').skip(1)).arg("--yes"))
        .finish()
        .succeeds();
    browser.click("Resume");
    browser.wait_for_text(&["Flowing"]);
    rig.wait_for_exactly_once();
}

#[test]
fn no_kafka_error_stays_on_screen_after_an_outage() {
    let mut rig = Rig::new();
    let proxy = rig.proxy_kafka();
    let (bridge, _) = rig.start_worker(&[&rig.connector_path()]);
    bridge.wait_for_state("streaming");
    let browser = open_tab(&rig, &bridge, "tail");
    browser.wait_for_text(&["No recent record matches"]);
    proxy.set(NetworkCondition::Refuse);
    proxy.reset();
    let errors = || browser.evaluate("document.querySelectorAll('.callout').length");
    wait_for("the outage to show", || errors() != 0);
    proxy.set(NetworkCondition::Normal);
    wait_for("every error to go", || errors() == 0);
    browser.click("Connectors");
    browser.wait_for_text(&["All is well"]);
    assert_eq!(errors(), 0);
}
