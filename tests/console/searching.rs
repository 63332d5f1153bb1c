//! Finding events in the console, and comparing tables with their topics.

use super::open_tab;
use crate::rig::*;

#[test]
fn the_tail_finds_a_key_among_many_partitions_and_says_how_far_it_looked() {
    let rig = Rig::new();
    rig.kafka.create_topics(&Vec::from_iter((0..10).map(|index| rig.topic(&format!("t{index}")))), 6);
    let bridge = rig.start();
    let emit = |key: &str, count: usize| {
        rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, aggregateid) SELECT 't0', {key} FROM generate_series(1, {count}) n"));
    };
    rig.pg.execute("INSERT INTO outbox (aggregatetype) SELECT 't' || n FROM generate_series(0, 9) n");
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, aggregateid, metadata) \
         VALUES ('t0', 'needle', jsonb_build_object('long', repeat('x', 7000) || 'END'))",
    );
    emit("n", 2500);
    wait_for("the events", || bridge.published() == 2511);
    let browser = open_tab(&rig, &bridge, "tail");
    browser.fill("key", &format!("needle{}", Browser::ENTER));
    browser.wait_for_text(&["The newest 1 of 1 record", "Looked at every record", "xEND"]);
    assert_eq!(browser.evaluate("document.activeElement.name"), "key");

    // The first event for this key is out of reach, until the user asks to look further.
    emit("'needle'", 21_000);
    wait_for("the events", || bridge.published() == 23_511);
    browser.fill("key", "");
    browser.fill("routing_key", &format!("none{}", Browser::ENTER));
    browser.wait_for_text(&[
        "No recent record matches",
        "Looked at the newest 20,000 offsets, which go back to",
    ]);
    browser.take_screenshots("tail-reach");
    browser.click("Look further back");
    browser.wait_for_text(&["Looked at every record"]);

    browser.click("Find an event");
    browser.fill("id", &format!("11{}", Browser::ENTER));
    browser.wait_for_text(&["The event is published.", "public.outbox has its row", "at offset"]);
    browser.take_screenshots("trace");
    browser.assert_clean();
}

#[test]
fn a_stale_table_is_shown_fails_its_verification_and_is_resynced() {
    let mut rig = Rig::new();
    rig.pg.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, state text); INSERT INTO orders VALUES (8, 'new')",
    );
    rig.file.table.clear();
    rig.file.extra_sections =
        "[[table]]\ntable = 'public.orders'\nbackfill = true\non_migration = 'ignore'".into();
    let bridge = rig.start();
    wait_for("the snapshot", || bridge.published() == 1);
    rig.pg.execute("ALTER TABLE orders ADD code int DEFAULT 7; INSERT INTO orders VALUES (9)");
    bridge.wait_for_log("the columns of public.orders have changed: \"code\" is new");
    let browser = open_tab(&rig, &bridge, "tables");
    browser.click("Verify now");
    browser.wait_for_text(&["The topic of public.orders is stale", "public.orders: did not pass"]);
    browser.take_screenshots("verify");

    browser.click("Resync");
    browser.wait_for_text(&["Resync public.orders?"]);
    browser.click("Resync");
    browser.wait_for_text(&["No table is known to be stale"]);
    browser.click("Verify now");
    browser.wait_for_text(&["public.orders: passed"]);
    assert_eq!(rig.pg.text("SELECT audit::json #>> '{actor,via}' FROM outfall.resyncs"), "http");
    browser.assert_clean();
}

#[test]
fn new_readers_are_shown_and_a_registry_that_hangs_is_named() {
    let mut rig = Rig::new();
    let proxy = Proxy::plain(Registry::shared().port);
    rig.write_file(
        "event.avsc",
        r#"{"type": "record", "name": "Event", "fields": [{"name": "n", "type": "long"}]}"#,
    );
    std::fs::create_dir(rig.folder.join("readers")).unwrap();
    rig.write_file("readers/ledger.toml", "service = 'ledger'\nreads = ['/n']");
    rig.file.extra_sections = format!(
        "[registry]\nurl = '{}'\n[[contract]]\ntopic = '{}'\nschema = 'event.avsc'\nreaders = 'readers'",
        Registry::url_at(proxy.port()),
        rig.topic("account")
    );
    let bridge = rig.start();
    rig.pg.execute(r#"INSERT INTO outbox (payload) VALUES ('{"n": 1}')"#);
    wait_for("the event", || bridge.published() == 1);
    rig.write_file("readers/late.toml", "service = 'latecomer'\nreads = ['/n']");
    proxy.set(NetworkCondition::BlackHole);
    let browser = open_tab(&rig, &bridge, "contracts");
    browser.wait_for_text(&["The schema registry does not answer", "ledger", "latecomer"]);

    proxy.set(NetworkCondition::Refuse);
    proxy.reset();
    browser.click("Live tail");
    browser.wait_for_text(&[
        "Some values are shown as bytes, because",
        "registry",
        "The newest 1 of 1 record",
    ]);
}
