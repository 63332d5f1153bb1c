//! Listing, retrying and discarding dead letters in the console.

use serde_json::Value;

use super::{MARKUP, assert_markup_was_escaped, open_console, open_tab};
use crate::rig::*;

/// A running connector whose key `a` has one bad event and `held` valid ones behind it. The key `b` then has a bad one.
fn with_held_events(held: usize) -> (Rig, Bridge) {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'\ndefault_timestamp = 'commit'".into();
    let bridge = rig.start();
    rig.pg.execute(&format!(
        "INSERT INTO outbox (aggregateid, metadata) VALUES ('a', '[1]'); \
         INSERT INTO outbox (aggregateid) SELECT 'a' FROM generate_series(1, {held}); \
         INSERT INTO outbox (aggregateid, metadata) VALUES ('b', '[1]')"
    ));
    wait_for("the dead letters", || bridge.metric("outfall_dead_letters", "") == Some(held as f64 + 2.0));
    (rig, bridge)
}

#[test]
fn a_dead_letter_is_corrected_and_retried_or_discarded_after_a_confirmation() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    let bridge = rig.start();
    // Events 1 and 3 are bad, because their metadata is an array. Event 2 is held behind event 1.
    for (key, metadata) in [(MARKUP, "[1]"), (MARKUP, "{}"), ("bob", "[2]")] {
        rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload, metadata) VALUES ('{key}', '\"</textarea>{MARKUP}\"', '{metadata}')"));
    }
    let browser = open_console(&bridge);
    browser.wait_for_text(&["Waiting as dead letters: 3 events"]);
    browser.click("Look at them");
    browser.wait_for_text(&[MARKUP, "holds a JSON array", "behind an earlier event"]);
    browser.take_screenshots("dead-letters");

    // A retry without a correction fails again.
    browser.click("Retry");
    browser.wait_for_text(&[&format!("Retry the event 1 of {MARKUP}?"), &format!("Connector {}", rig.name)]);
    browser.click("Retry");
    browser.wait_for_text(&["The event is still bad", "holds a JSON array"]);

    // An invalid correction is refused, and stays in the dialog to be edited.
    browser.click("Inspect");
    browser.fill("metadata", "{broken");
    browser.take_screenshots("dead-letter");
    assert_markup_was_escaped(&browser);
    browser.click("Retry");
    browser.wait_for_text(&["the new value of \"metadata\" is not JSON"]);
    assert_eq!(browser.evaluate("document.querySelector('dialog[open] [name=metadata]').value"), "{broken");

    // A valid correction publishes event 1, and releases event 2.
    browser.fill("metadata", r#"{"routing-key": "k7"}"#);
    browser.click("Retry");
    browser.wait_for_text(&["Published 2 events"]);
    browser.wait_until_text_is_gone(MARKUP);
    let records = rig.wait_for_records(2);
    let published: Vec<_> =
        records.iter().map(|record| (record.header("id").unwrap(), record.header("routing-key"))).collect();
    assert_eq!(published, [("1".into(), Some("k7".into())), ("2".into(), None)]);

    // This correction of event 3 is valid JSON, but still an array.
    browser.click("Inspect");
    browser.fill("metadata", "[3]");
    browser.click("Retry");
    browser.wait_for_text(&["The event is still bad"]);
    browser.emulate(360, "dark");
    browser.click("Retry");
    let error = "document.querySelector('dialog[open] .bad.callout')?.getBoundingClientRect()";
    wait_for("the error to be in view on a phone", || {
        browser.evaluate(&format!("{error}?.top >= 0 && {error}?.bottom <= innerHeight")) == true
    });
    browser.take_screenshots("failed-correction");
    browser.click("Cancel");
    browser.wait_for_text(&["corrected"]);

    // Escape cancels a discard, and a confirmation carries it out.
    let discarded = || rig.pg.number("SELECT count(discarded_at) FROM outfall.dead_letters");
    browser.click("Discard");
    browser.wait_for_text(&["Discard the event", "Discarded events are never published"]);
    browser.press(Browser::ESCAPE);
    browser.wait_for_text(&["Discard all"]);
    assert_eq!(discarded(), 0);
    browser.click("Discard all bad");
    browser.wait_for_text(&["Discard every bad event?"]);
    browser.click("Discard");
    browser.wait_for_text(&["Discarded 1 event", "No event waits"]);
    assert_eq!(discarded(), 1);
    assert_eq!(rig.records().len(), 2);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.audit"), 5);
    assert_markup_was_escaped(&browser);
}

#[test]
fn a_busy_key_hides_no_bad_event_and_discarding_all_publishes_the_held_ones() {
    let (rig, bridge) = with_held_events(60);
    let browser = open_tab(&rig, &bridge, "dead-letters");
    let bad_rows = || browser.evaluate("document.querySelectorAll('td .badge.bad').length");
    let rows = || browser.evaluate("document.querySelectorAll('tbody tr').length");
    browser.wait_for_text(&["2 bad and 60 held"]);
    assert!(rows() == 50 && bad_rows() == 1);
    browser.click("Next page");
    wait_for("the second page", || rows() == 12);
    browser.click("Show only the bad");
    wait_for("the bad events alone", || rows() == 2 && bad_rows() == 2);
    browser.take_screenshots("bad-only");

    browser.click("Discard all, held too");
    browser.wait_for_text(&["Discard 2 bad events", "Discard 60 held events"]);
    assert!(!browser.text().contains("Publish "));
    browser.click("Cancel");
    browser.click("Discard all bad");
    browser.wait_for_text(&["Discard 2 bad events", "Publish 60 held events"]);
    browser.fill("reason", "test data");
    browser.take_screenshots("discard-all");
    browser.click("Discard");
    browser.wait_for_text(&["Discarded 2 events. Published 60 held events."]);
    assert_eq!(rig.records().len(), 60);
    let audit: Value = serde_json::from_str(&rig.pg.text("SELECT record FROM outfall.audit")).unwrap();
    assert_eq!(
        [&audit["actor"]["via"], &audit["actor"]["address"], &audit["reason"]],
        ["http", "127.0.0.1", "test data"]
    );
}

#[test]
fn discarding_an_event_that_was_just_published_says_so_and_the_tail_shows_it_first() {
    let (rig, bridge) = with_held_events(0);
    rig.pg.execute("INSERT INTO outbox (aggregateid) SELECT 'later' FROM generate_series(1, 150)");
    let browser = open_tab(&rig, &bridge, "dead-letters");
    browser.click("Discard");
    browser.wait_for_text(&["Discard 1 bad event"]);
    let retry = ["dead-letters", "retry", &rig.connector_path(), "--id", "1", "--set", "metadata={}"];
    Bridge::spawn(outfall().args(retry)).finish().succeeds();
    browser.click("Discard");
    browser.wait_for_text(&["the event has already been published"]);

    browser.click("Live tail");
    browser.wait_for_text(&["of 151 records"]);
    assert_eq!(browser.evaluate("document.querySelector('.record h2 code').innerText"), "a");
}
