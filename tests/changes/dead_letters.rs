//! Rows of ordinary tables that become dead letters: what is held, what releases it, and what is stored.

use super::*;

const SECTION: &str = "[[table]]\ntable = 'orders'\nbackfill = true\non_error = 'dead-letter'";
/// A line for `rig.file.kafka`.
const CLIENT_LIMIT: &str = "properties = { 'message.max.bytes' = '100000' }";
/// SQL for a text that is larger than [`CLIENT_LIMIT`].
const HUGE: &str = "repeat('secret4111', 15000)";
/// SQL for a text that only the topic of [`with_small_topic`] refuses, even compressed.
const LARGE: &str = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 2000) n)";
const NONE: [&str; 0] = [];

/// Returns a rig that has published the rows 1 to 3 of `orders`.
fn three_orders(section: &str) -> Rig {
    let mut rig =
        capturing(&format!("{ORDERS}; INSERT INTO orders SELECT generate_series(1, 3), 'old'"), section);
    rig.file.kafka = CLIENT_LIMIT.into();
    rig.catch_up();
    rig
}

fn with_small_topic(sql: &str) -> Rig {
    let rig = capturing(&format!("{ORDERS}; {sql}"), SECTION);
    rig.kafka.create_topic(&rig.topic("public.orders"), 1, &[("max.message.bytes", "20000")]);
    rig
}

fn letters(rig: &Rig, action: &str, flags: &[&str]) -> Finished {
    Bridge::spawn(rig.outfall().args(["dead-letters", action, &rig.connector_path()]).args(flags)).finish()
}

/// Returns one field of each waiting dead letter.
fn waiting(rig: &Rig, field: &str) -> Vec<String> {
    let listed = letters(rig, "list", &["--json"]).succeeds().json();
    listed.as_array().unwrap().iter().map(|letter| letter[field].as_str().unwrap().to_owned()).collect()
}

/// Runs `sql` and the connector. Returns the outline of the records that this has added to `orders`.
fn added_by(rig: &Rig, sql: &str) -> Vec<String> {
    let before = outline(rig, "orders").len();
    rig.pg.execute(sql);
    rig.catch_up();
    outline(rig, "orders").split_off(before)
}

#[test]
fn a_bad_row_holds_only_its_key_until_a_retry_reads_it_afresh() {
    let rig = three_orders(SECTION);
    let sql = format!(
        "UPDATE orders SET note = {HUGE} WHERE id < 3; UPDATE orders SET state = 'new'; INSERT INTO orders VALUES (4)"
    );
    assert_eq!(added_by(&rig, &sql), ["u3", "c4"]);
    assert_eq!(waiting(&rig, "id"), ["1", "2"]);
    assert_eq!(
        letters(&rig, "show", &["--id", "1", "--json"]).json()[0]["row"],
        serde_json::json!({"id": "1"})
    );
    assert!(rig.pg.number("SELECT max(length(l::text)) FROM outfall.dead_letters l") < 1000);
    letters(&rig, "retry", &["--id", "1", "--set", "id=2"]).says(&["Correct the row in the table"]);
    rig.command("verify", &["--table", "orders"]).exits(1).says(&["held"]).never_says("stale");

    let bridge = rig.start();
    wait_for("the metric", || bridge.metric("outfall_dead_letters", "") == Some(2.0));
    rig.pg.execute(&format!(
        "UPDATE orders SET note = CASE id WHEN 1 THEN 'short' ELSE {HUGE} || {HUGE} END WHERE id < 3"
    ));
    let old_cause = waiting(&rig, "cause").pop().unwrap();
    letters(&rig, "retry", &["--all"]).exits(1).says(&["Still waiting: 1"]);
    assert_eq!(waiting(&rig, "id"), ["2"]);
    assert_ne!(waiting(&rig, "cause"), [old_cause]);
    rig.pg.execute("UPDATE orders SET note = NULL WHERE id = 2");
    letters(&rig, "retry", &["--id", "2"]).succeeds().says(&["Published 1 event"]);
    assert_eq!(outline(&rig, "orders")[5..], ["r1", "r2"]);
    assert_eq!(bridge.metric("outfall_dead_letters", ""), Some(0.0));
    bridge.terminate().never_says(MARKER);
    assert_eq!(added_by(&rig, "UPDATE orders SET state = 'last' WHERE id = 1"), ["u1"]);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_delete_releases_a_key_and_each_half_of_a_key_change_has_its_own_fate() {
    let rig = three_orders(SECTION);
    assert_eq!(added_by(&rig, &format!("UPDATE orders SET note = {HUGE} WHERE id < 3")), NONE);
    assert_eq!(
        added_by(&rig, "DELETE FROM orders WHERE id = 1; INSERT INTO orders VALUES (1)"),
        ["d1", "-1", "c1"]
    );
    // The large value is not in the WAL, and the topic has it under no key.
    assert_eq!(added_by(&rig, "UPDATE orders SET id = 20 WHERE id = 2"), ["d2", "-2"]);
    assert_eq!(
        added_by(&rig, &format!("UPDATE orders SET id = 30, note = {HUGE} WHERE id = 3")),
        ["d3", "-3"]
    );
    assert_eq!(waiting(&rig, "id"), ["20", "30"]);

    assert_eq!(
        added_by(&rig, "TRUNCATE orders; INSERT INTO orders VALUES (5); UPDATE orders SET id = 20"),
        ["t", "c5", "d5", "-5"]
    );
    letters(&rig, "retry", &["--all"]).succeeds();
    assert_eq!(added_by(&rig, "SELECT"), ["d30", "-30", "r20"]);
    assert_eq!(waiting(&rig, "id"), NONE);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_kill_at_any_step_neither_loses_nor_repeats_a_row() {
    let rig = three_orders(SECTION);
    let steps = ["after-dead-letters", "after-events", "after-commit"];
    for (step, id) in steps.iter().zip(1..) {
        rig.pg.execute(&format!(
            "UPDATE orders SET note = {HUGE} WHERE id = {id}; INSERT INTO orders VALUES ({id} + 10); \
             UPDATE orders SET note = 'fixed' WHERE id = {id}"
        ));
        rig.crash_at(step);
        // The first of these requests is for a dead letter that the checkpoint does not cover.
        if id == 1 {
            letters(&rig, "retry", &["--id", "1"]).succeeds();
        }
        rig.catch_up();
    }
    assert_eq!(waiting(&rig, "id"), ["2", "3"]);
    letters(&rig, "retry", &["--all"]).succeeds();
    for step in ["after-marks", "after-events", "after-commit"] {
        rig.crash_at(step);
    }
    rig.catch_up();
    assert_eq!(outline(&rig, "orders")[3..], ["c11", "r1", "c12", "c13", "r2", "r3"]);
    assert_eq!(waiting(&rig, "id"), NONE);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn rows_that_the_topic_refuses_wait_until_its_limit_is_raised() {
    let rig = with_small_topic(&format!(
        "INSERT INTO orders SELECT id, 'old', CASE WHEN id IN (2, 150) THEN {LARGE} END FROM generate_series(1, 200) id"
    ));
    rig.crash_at("after-refusal");
    rig.crash_at("after-dead-letters");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders").len(), 198);
    assert_eq!(
        added_by(&rig, &format!("INSERT INTO orders VALUES (201, 'new', {LARGE}), (202, 'new', '')")),
        ["c202"]
    );
    assert_eq!(waiting(&rig, "id"), ["2", "150", "201"]);

    let _bridge = rig.start();
    letters(&rig, "retry", &["--all"]).exits(1).says(&["Still waiting: 3"]);
    rig.kafka.set_topic_config(&rig.topic("public.orders"), "max.message.bytes", "1000000");
    wait_for("the topic to accept the rows", || {
        letters(&rig, "retry", &["--all"]);
        waiting(&rig, "id").is_empty()
    });
    assert_eq!(assert_folds_to_table(&rig, "orders").len(), 202);
}

#[test]
fn a_retry_keeps_up_with_a_busy_row() {
    let rig = three_orders(SECTION);
    rig.pg.execute(&format!("UPDATE orders SET note = {HUGE} WHERE id < 3"));
    assert_eq!(
        added_by(&rig, &format!("UPDATE orders SET note = CASE id WHEN 1 THEN {LARGE} END WHERE id < 3")),
        NONE
    );
    let bridge = rig.start();
    let mut client = rig.pg.client();
    std::thread::scope(|scope| {
        // The updates of row 1 lack its large value, and those of row 2 have the whole row.
        let retry = scope.spawn(|| letters(&rig, "retry", &["--all"]).succeeds());
        while !retry.is_finished() {
            client.batch_execute("UPDATE orders SET state = random() WHERE id < 3").unwrap();
        }
    });
    bridge.terminate();
    rig.catch_up();
    assert_eq!(waiting(&rig, "id"), NONE);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_retry_deletes_a_row_that_has_left_the_filter_while_it_was_held() {
    let sql =
        format!("{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL; INSERT INTO orders VALUES (1, 'open')");
    let mut rig = capturing(&sql, &format!("{SECTION}\nwhere = \"state = 'open'\""));
    rig.file.kafka = CLIENT_LIMIT.into();
    rig.catch_up();
    let sql =
        format!("UPDATE orders SET note = {HUGE}; UPDATE orders SET state = 'closed'; DELETE FROM orders");
    assert_eq!(added_by(&rig, &sql), NONE);
    letters(&rig, "retry", &["--all"]).succeeds();
    assert_eq!(added_by(&rig, "INSERT INTO orders VALUES (1, 'closed')"), ["d1", "-1"]);
    assert_eq!(waiting(&rig, "id"), NONE);
}

#[test]
fn a_resync_releases_the_good_rows_and_a_discard_releases_any() {
    let rig = three_orders(SECTION);
    rig.pg.execute(&format!("UPDATE orders SET note = {HUGE} WHERE id < 3"));
    assert_eq!(added_by(&rig, "UPDATE orders SET note = 'fixed' WHERE id = 1"), NONE);
    rig.command("resync", &["--table", "orders", "--yes"]).succeeds();
    assert_eq!(added_by(&rig, "SELECT"), ["r1", "r3"]);
    assert_eq!(waiting(&rig, "id"), ["2"]);
    letters(&rig, "discard", &["--all", "--yes"]).succeeds().says(&["differs from the table"]);
    assert_eq!(added_by(&rig, "UPDATE orders SET note = 'fixed' WHERE id = 2"), ["u2"]);
    assert_folds_to_table(&rig, "orders");
}

#[test]
fn a_key_stays_held_through_a_rename_and_a_dropped_table_keeps_its_dead_letter() {
    let rig = three_orders("[[table]]\ntables = 'public[.]ord.*'\nbackfill = true\non_error = 'dead-letter'");
    assert_eq!(added_by(&rig, &format!("UPDATE orders SET note = {HUGE} WHERE id < 3")), NONE);
    rig.pg.execute("ALTER TABLE orders RENAME id TO number; UPDATE orders SET state = 'new'");
    rig.catch_up();
    assert!(!outline(&rig, "orders").contains(&"u1".into()));
    rig.pg.execute("UPDATE orders SET note = 'fixed' WHERE number = 1");
    letters(&rig, "retry", &["--id", "1"]).succeeds();
    rig.catch_up();
    assert_eq!(waiting(&rig, "id"), ["2"]);

    rig.pg.execute("CREATE TABLE ordinals (id int PRIMARY KEY); DROP TABLE orders");
    rig.catch_up();
    letters(&rig, "retry", &["--id", "2"]).succeeds();
    rig.catch_up();
    assert!(waiting(&rig, "cause")[0].contains("Discard"));
}

#[test]
fn a_stop_offers_the_setting_and_the_limit_counts_keys() {
    let mut rig = three_orders("[[table]]\ntable = 'orders'\nbackfill = true");
    rig.pg.execute(&format!("UPDATE orders SET note = {HUGE} WHERE id < 3; UPDATE orders SET state = 'new'"));
    rig.stops_with("bad-event", &["on_error", "holds back only this row"]);
    rig.file.extra_sections = format!("{SECTION}\n[dead_letters]\nlimit = 1");
    rig.stops_with("dead-letter-limit", &[]);
    rig.file.extra_sections = format!("{SECTION}\n[dead_letters]\nlimit = 2");
    assert_eq!(added_by(&rig, "SELECT"), ["u3"]);
}

#[test]
fn a_table_whose_key_cannot_be_stored_or_found_again_is_refused() {
    let sql = "CREATE TABLE cards (number text PRIMARY KEY, note text); CREATE TABLE log (note text); \
        ALTER TABLE log REPLICA IDENTITY FULL";
    let mut rig = capturing(sql, "");
    rig.file.kafka = CLIENT_LIMIT.into();
    let protected = "except_columns = ['number']\nexcluded_key = 'keep'";
    for (keys, reason) in [
        ("table = 'log'".to_owned(), "has no key"),
        ("table = 'cards'\nkey = ['note']".to_owned(), "another key than its rows"),
        (format!("table = 'cards'\n{protected}"), "excluded or masked column"),
    ] {
        rig.file.extra_sections = format!("[[table]]\n{keys}\non_error = 'dead-letter'");
        rig.stops_with("table", &[reason]);
    }
    rig.file.extra_sections =
        format!("[[table]]\ntables = 'public[.]cards'\n{protected}\non_error = 'dead-letter'");
    rig.catch_up();
    rig.pg.execute(&format!("INSERT INTO cards VALUES ('{MARKER}', {HUGE})"));
    rig.stops_with("bad-event", &["cannot keep it as a dead letter"]).never_says(MARKER);
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.dead_letters"), 0);
}
