//! No event is skipped when a connector file is edited or renamed, or during a rolling deploy.

use serde_json::{Value, json};

use crate::rig::*;

/// Creates the table `second`. Returns the rig, and a section that would add that table to its file.
fn with_second_outbox() -> (Rig, String) {
    let rig = Rig::new();
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL)");
    let section = format!("[[outbox]]\ntable = 'second'\ntopic = '{}'", rig.topic("second"));
    (rig, section)
}

/// Runs `outfall sources VERB` for the table.
fn sources(rig: &Rig, verb: &str, table: &str) -> Finished {
    Bridge::spawn(rig.outfall().args(["sources", verb, &rig.connector_path(), "--table", table, "--yes"]))
        .finish()
}

#[test]
fn a_worker_with_an_older_file_leaves_the_slot_to_the_others() {
    let (mut rig, second) = with_second_outbox();
    rig.file.extra_sections = second.clone();
    let newer = rig.start();
    rig.file.extra_sections.clear();
    let older = rig.spawn();
    older.wait_for_log("source-missing");
    assert_eq!(older.get("/health/ready").unwrap().0, 503);
    drop(newer);
    drop(older);

    // Only the WAL has this event, so a run with the older file would lose it for good.
    rig.pg.execute("INSERT INTO second DEFAULT VALUES; DELETE FROM second");
    rig.wait_for_free_slot();
    rig.stops_with("source-missing", &["public.second", "outfall sources remove"]);
    rig.command("check", &[]).exits(1).says(&["this file lacks it"]);
    rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["this file lacks it"]);
    rig.file.extra_sections = second;
    rig.catch_up();
    assert_eq!(rig.kafka.records(&rig.topic("second")).len(), 1);
}

#[test]
fn removing_a_source_needs_a_confirmation_that_an_older_file_cannot_undo() {
    let (mut rig, second) = with_second_outbox();
    rig.file.extra_sections = second.clone();
    rig.catch_up();
    sources(&rig, "remove", "secnd").exits(1).says(&["public.second"]);
    // `keep` takes the confirmation back. The table may be spelled in any way that SQL accepts.
    rig.remove_source(" Second");
    sources(&rig, "keep", "public.second").succeeds();
    rig.file.extra_sections.clear();
    rig.stops_with("source-missing", &[]);

    // The confirmation survives a run with the older file.
    rig.remove_source("public.second");
    rig.file.extra_sections = second.clone();
    rig.catch_up();
    rig.file.extra_sections.clear();
    rig.insert(5);
    rig.catch_up();

    // The connector has run without the table, so the older file would have a gap.
    rig.file.extra_sections = second;
    rig.stops_with("publication-lost", &["out of the connector file"]);
    rig.file.extra_sections.clear();
    rig.insert(5);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_dropped_table_and_an_update_through_the_api_need_no_confirmation() {
    let (mut rig, second) = with_second_outbox();
    rig.file.extra_sections = second;
    rig.catch_up();
    rig.pg.execute("DROP TABLE second");
    rig.file.extra_sections.clear();
    rig.catch_up();

    let (rig, _) = with_second_outbox();
    let (_worker, api) = rig.start_worker(&[]);
    let path = format!("/connectors/{}/config", rig.name);
    for tables in ["public.outbox,public.second", "public.outbox"] {
        api.call_ok("PUT", &path, &rig.debezium_config(json!({ "table.include.list": tables })));
        api.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    }
    wait_for("the second table to leave", || {
        let records = rig.kafka.visible_records(&rig.checkpoint_topic());
        records.iter().any(|record| record.value.is_some() && record.text().contains(r#""left":true"#))
    });
}

/// Copies the rig's connector file to `STEM.toml` with `first_line` added, and runs a command on the copy.
/// `words` are the command and its flags.
fn spawn_copy(rig: &Rig, stem: &str, first_line: &str, words: &[&str]) -> Bridge {
    let text = format!("{first_line}\n{}", std::fs::read_to_string(rig.connector_path()).unwrap());
    let path = rig.write_file(&format!("{stem}.toml"), text);
    Bridge::spawn(rig.outfall().arg(words[0]).arg(path).args(&words[1..]))
}

const CATCH_UP: [&str; 4] = ["run", "--until-caught-up", "--listen", "off"];

#[test]
fn a_renamed_file_stops_and_names_the_slot_that_it_would_orphan() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = false".into();
    let stem = format!("{}_renamed", rig.name);
    let bridge = rig.start();
    spawn_copy(&rig, &stem, "", &CATCH_UP).finish().exits(1).says(&["name-clash", &rig.slot()]);
    drop(bridge);
    rig.wait_for_free_slot();
    rig.insert_and_delete(100);
    spawn_copy(&rig, &stem, "", &["recover", "--from-table", "--yes"]).finish().exits(1).says(&[&rig.slot()]);
    spawn_copy(&rig, &stem, "", &["check"]).finish().exits(1).says(&[&rig.slot()]);
    spawn_copy(&rig, &stem, "", &CATCH_UP).finish().exits(1).says(&[&rig.slot(), "set `name`"]);

    // With the old name, the file continues the old connector. With an explicit new name, it is a second one.
    spawn_copy(&rig, &stem, &format!("name = '{}'", rig.name), &CATCH_UP).finish().succeeds();
    rig.assert_exactly_once();
    spawn_copy(&rig, &stem, &format!("name = '{stem}'"), &CATCH_UP).finish().succeeds();
    assert_eq!(rig.slot_count(), 2);
}

#[test]
fn a_second_connector_whose_name_gives_the_same_slot_stops_and_says_so() {
    for (first, second) in [("x-a", "x_a"), ("注文", "在庫")] {
        let rig = Rig::new();
        let first = format!("name = '{}{first}'", rig.name);
        let second = format!("name = '{}{second}'", rig.name);
        let holder = spawn_copy(&rig, "first", &first, &["run", "--listen", "off"]);
        holder.wait_for_log("streaming from");
        spawn_copy(&rig, "second", &second, &CATCH_UP).finish().exits(1).says(&["name-clash", "`name`"]);
        drop(holder);
        rig.insert(5);
        wait_for("a free slot", || {
            rig.pg.number("SELECT count(*) FROM pg_replication_slots WHERE active") == 0
        });
        for words in [&CATCH_UP[..], &["recover", "--adopt-slot", "--yes"], &["drop", "--yes"]] {
            spawn_copy(&rig, "second", &second, words).finish().exits(1).says(&["name-clash"]);
        }
        spawn_copy(&rig, "first", &first, &CATCH_UP).finish().succeeds();
        rig.assert_exactly_once();
    }
}

#[test]
fn a_file_whose_name_or_slot_has_changed_is_told_to_change_it_back() {
    let mut rig = Rig::new();
    rig.file.postgres = "slot = 'first'".into();
    rig.catch_up();
    rig.insert_and_delete(5);
    let stem = format!("{}_renamed", rig.name);
    let old_name = format!("name = \"{}\"", rig.name);
    for words in [&CATCH_UP[..], &["recover", "--from-table", "--yes"]] {
        spawn_copy(&rig, &stem, "", words).finish().exits(1).says(&["name-clash", &old_name]);
    }
    rig.file.postgres = "slot = 'second'".into();
    rig.stops_with("other-database", &["`postgres.slot` back to \"first\""]);
    rig.command("recover", &["--from-table", "--yes"]).exits(1).says(&["pg_drop_replication_slot('first')"]);
    rig.file.postgres = "slot = 'first'".into();
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_repair_remembers_that_a_source_was_removed() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL); INSERT INTO second DEFAULT VALUES");
    let second = format!("[[outbox]]\ntable = 'second'\nbackfill = true\ntopic = '{}'", rig.topic("account"));
    rig.file.extra_sections = second.clone();
    rig.catch_up();
    rig.remove_source("second");
    rig.file.extra_sections.clear();
    rig.catch_up();
    rig.drop_slot();
    rig.recover("--from-table");
    rig.file.extra_sections = second.clone();
    rig.stops_with("publication-lost", &["public.second was out of the connector file"]);
    rig.file.extra_sections.clear();
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);

    // The same holds after the checkpoint itself is lost.
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.recover("--adopt-slot").says(&["also has public.second"]);
    rig.file.extra_sections = second;
    rig.stops_with("publication-lost", &["public.second was out of the connector file"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_repair_leaves_a_source_that_is_new_in_the_file_to_the_next_start() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL); INSERT INTO second DEFAULT VALUES");
    rig.file.extra_sections =
        format!("[[outbox]]\ntable = 'second'\nbackfill = true\ntopic = '{}'", rig.topic("account"));
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn deleting_offsets_leaves_another_databases_checkpoint_alone() {
    let mut elsewhere = Postgres::other_cluster(None);
    elsewhere.start();
    let production = Rig::new();
    let mut staging = Rig::on(elsewhere, Kafka::shared());
    let bridge = production.start();
    // With the same name and the same brokers, the two connectors share one checkpoint topic.
    staging.name = production.name.clone();
    let (_worker, api) = staging.start_worker(&[]);
    api.call_ok(
        "POST",
        "/connectors",
        &json!({ "name": staging.name, "config": staging.debezium_config(json!({})) }),
    );
    api.apply_action(&staging.name, "stop");
    api.wait_for_state(&staging.name, "STOPPED");
    let (status, body) = api.call("DELETE", &format!("/connectors/{}/offsets", staging.name), &Value::Null);
    assert!(status >= 400 && body.to_string().contains("belongs to database"), "{status} {body}");

    // The production connector was not fenced, and can restart from its checkpoint.
    production.insert(5);
    production.wait_for_exactly_once();
    assert!(!bridge.terminate().output().contains("WARN"));
    production.catch_up();
}

#[test]
fn an_adopted_slot_keeps_the_generation_the_dead_letters_and_the_pinned_partition_counts() {
    let mut rig = Rig::new();
    rig.file.outbox = "on_error = 'dead-letter'".into();
    rig.catch_up();
    // The recovery starts a new generation, which is the first part of each position.
    rig.drop_slot();
    rig.recover("--accept-gap");
    rig.pg.execute("INSERT INTO outbox (aggregateid, metadata) VALUES ('bad', '[1]')");
    rig.insert(50);
    rig.catch_up();
    rig.kafka.grow_topic(&rig.topic("account"), 7);
    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.file.postgres = "adopt_slot = true".into();
    rig.insert(50);
    rig.catch_up();
    // Positions still increase, and keys keep their partitions. The missing row is the dead letter.
    assert_eq!(rig.findings(), Findings { missing: 1, ..Findings::default() });
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.dead_letters"), 1);
}
