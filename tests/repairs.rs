//! Repairs with `outfall recover`. A repair changes only the sources that have a gap, keeps the events that the slot
//! still holds, and reports only what it did.
//!
//! In SQL templates, `SLOT` stands for the slot's name, which is also the publication's name.

use std::time::Duration;

use crate::rig::*;

const ORDERS: &str = "[[table]]\ntable = 'orders'\nbackfill = true";

/// Returns a connector that has run once, with an outbox and the ordinary table `orders`.
fn with_orders() -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE orders (id int PRIMARY KEY, note text)");
    rig.file.extra_sections = ORDERS.into();
    rig.catch_up();
    rig
}

#[test]
fn recovering_a_table_that_was_out_of_the_file_keeps_the_outboxes_waiting_events() {
    let mut rig = with_orders();
    rig.file.extra_sections.clear();
    rig.remove_source("orders");
    rig.pg.execute("INSERT INTO orders VALUES (1)");
    rig.catch_up();
    rig.insert_and_delete(100);
    rig.file.extra_sections = ORDERS.into();
    rig.stops_with("publication-lost", &["--from-table"]);
    let plan = rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
    plan.says(&["stays", "Take a new snapshot of public.orders"]).never_says("public.outbox");
    assert_eq!(rig.kafka.records(&rig.topic("public.orders")).len(), 1);
}

#[test]
fn rows_that_only_the_slot_has_are_published_whatever_the_repair_does_to_the_slot() {
    // Each of these changes hides one row from the slot. Only `--from-table` can publish that row.
    let removed_and_added = "ALTER PUBLICATION SLOT DROP TABLE outbox; INSERT INTO outbox DEFAULT VALUES; ALTER PUBLICATION SLOT ADD TABLE outbox";
    let dropped = "DROP PUBLICATION SLOT; INSERT INTO outbox DEFAULT VALUES";
    for (change, recover_flag, missing) in [
        ("", "--from-table", 0),
        (removed_and_added, "--from-table", 0),
        (removed_and_added, "--accept-gap", 1),
        (dropped, "--from-table", 0),
        (dropped, "--accept-gap", 1),
    ] {
        let rig = Rig::new();
        rig.catch_up();
        rig.insert_and_delete(100);
        rig.insert(10);
        rig.pg.execute(&change.replace("SLOT", &rig.slot()));
        let plan = rig.recover(recover_flag);
        rig.insert(10);
        rig.catch_up();
        assert_eq!(rig.findings(), Findings { missing, ..Findings::default() }, "{change} {}", plan.output());
    }
}

#[test]
fn a_repair_merges_the_rows_of_the_slot_and_of_the_gap_in_commit_order() {
    for columns in ["note text", "sequence bigserial"] {
        let rig = Rig::new();
        rig.pg.execute(&format!("ALTER TABLE outbox ADD {columns}"));
        let alter = |change: &str| rig.pg.execute(&format!("ALTER PUBLICATION {} {change}", rig.slot()));
        rig.catch_up();
        // Some rows are in both the slot and the table, some only in the slot, and some only in the table.
        for _ in 0..2 {
            rig.insert(10);
            rig.insert_and_delete(10);
            alter("DROP TABLE outbox");
            rig.insert(10);
            alter("ADD TABLE outbox");
        }
        rig.insert(10);
        // The record must have the payload that was inserted, which only the slot still has.
        rig.pg.execute("UPDATE outbox SET payload = '\"scrubbed\"' WHERE id = 1");
        rig.recover("--from-table");
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

#[test]
fn a_second_repair_keeps_the_rows_that_the_first_has_rescued() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(10);
    rig.insert_and_delete(10);
    rig.pg.execute(&format!("DROP PUBLICATION {}", rig.slot()));
    rig.insert(10);
    rig.recover("--from-table");
    rig.insert_and_delete(10);
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_change_of_publication_loses_no_row_that_the_slot_can_give() {
    for (change, cause) in [("", "is read with"), ("ALTER PUBLICATION SLOT RENAME TO other", "was renamed")] {
        let mut rig = Rig::new();
        rig.catch_up();
        rig.insert_and_delete(10);
        rig.pg.execute("CREATE TABLE noise AS SELECT 1");
        rig.pg.execute(&change.replace("SLOT", &rig.slot()));
        rig.insert_and_delete(10);
        rig.file.postgres = "publication = 'other'".into();
        rig.stops_with("publication-lost", &[cause]);
        rig.recover("--from-table");
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

#[test]
fn a_published_row_with_a_uuid_is_not_repeated_after_its_payload_has_changed() {
    let rig = Rig::new();
    rig.pg.execute(
        "DROP TABLE outbox;
         CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text DEFAULT 'account', aggregateid text, payload json)",
    );
    rig.catch_up();
    rig.insert(5);
    rig.catch_up();
    rig.pg.execute("UPDATE outbox SET payload = '{}'");
    rig.drop_slot();
    rig.insert(1);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 6);
}

#[test]
fn a_gap_that_may_be_harmless_does_not_hide_one_that_is_not() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    // A recreated topic has certainly lost events. A change of the publication's owner is only a suspected gap.
    rig.kafka.delete_topic(&rig.topic("account"));
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.pg.execute(&format!("CREATE ROLE admin SUPERUSER; ALTER PUBLICATION {} OWNER TO admin", rig.slot()));
    rig.stops_with("topic-replaced", &[]);
    rig.recover("--accept-gap").says(&["deleted and created again", "was altered"]);
}

#[test]
fn without_a_checkpoint_the_slots_rows_are_published_unless_the_topics_have_them() {
    let rig = Rig::new();
    rig.catch_up();
    rig.wait_for_free_slot();
    let slot = rig.slot();
    // Putting this copy back later rewinds the slot. It then holds 30 rows that Kafka has, and 20 that Kafka lacks.
    rig.pg.execute(&format!("SELECT pg_copy_logical_replication_slot('{slot}', 'behind')"));
    rig.insert_and_delete(30);
    rig.catch_up();
    rig.drop_slot();
    rig.pg.execute(&format!("SELECT pg_copy_logical_replication_slot('behind', '{slot}')"));
    rig.insert_and_delete(20);
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    let plan = rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
    plan.says(&["Rescue", "20 rows"]);
}

#[test]
fn losing_both_the_slot_and_the_checkpoint_is_not_mistaken_for_a_first_start() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    rig.insert(20);
    rig.catch_up();
    rig.drop_slot();
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.insert(5);
    rig.stops_with("slot-lost", &["has run before"]);
    rig.recover("--from-table");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn recover_refuses_to_make_a_dead_letter_of_a_table_change() {
    let mut rig = with_orders();
    rig.file.kafka = "properties.'message.max.bytes' = 2000".into();
    rig.pg.execute("INSERT INTO orders VALUES (1, repeat('x', 5000))");
    let log = rig.stops_with("bad-event", &[]).output();
    const POSITION_LENGTH: usize = 55;
    let position = &log.split_once("at position ").unwrap().1[..POSITION_LENGTH];
    rig.command("recover", &["--dead-letter", position, "--yes"])
        .exits(1)
        .says(&["no unpublished event at that position that can become a dead letter"])
        .never_says("Done");
}

#[test]
fn a_publication_that_was_altered_and_restored_between_two_checks_is_a_suspected_gap() {
    let rig = Rig::new();
    let alter = |change: &str| rig.pg.execute(&format!("ALTER PUBLICATION {} {change}", rig.slot()));
    rig.catch_up();
    rig.insert(5);
    alter("SET (publish = 'truncate')");
    rig.insert(10);
    alter("SET (publish = 'insert')");
    rig.insert(5);
    rig.stops_with("publication-changed", &["--accept-gap", "--from-table"]);
    rig.recover("--from-table");
    let bridge = rig.start();
    rig.wait_for_exactly_once();

    // A running connector also stops on a harmless change. Accepting that gap keeps the slot and its events.
    rig.pg.execute("CREATE ROLE admin SUPERUSER");
    alter("OWNER TO admin");
    bridge.wait_for_log("publication-changed");
    drop(bridge);
    rig.insert_and_delete(5);
    rig.recover("--accept-gap").says(&["stays"]);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_low_connection_limit_is_reported_by_check_and_by_a_running_connector() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE ROLE app LOGIN REPLICATION CONNECTION LIMIT 2; ALTER DATABASE postgres OWNER TO app; ALTER TABLE outbox OWNER TO app");
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    rig.file.outbox = "backfill = true".into();
    rig.command("check", &[]).exits(1).says(&["3 connections", "CONNECTION LIMIT"]);
    rig.pg.execute("ALTER ROLE app CONNECTION LIMIT -1");
    let bridge = rig.start();
    // The open connections stay, but the periodic check of the publication cannot open a new one.
    rig.pg.execute("ALTER ROLE app CONNECTION LIMIT 0");
    wait_within(Duration::from_secs(60), "the warning", || {
        bridge.log().contains("cannot check the publication")
    });
    assert_eq!(bridge.metric("outfall_watch_failing", ""), Some(1.0));
    rig.pg.execute("ALTER ROLE app CONNECTION LIMIT -1");
    wait_for("the watch to work again", || bridge.metric("outfall_watch_failing", "") == Some(0.0));
}
