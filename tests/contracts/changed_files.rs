//! A running connector takes up changed schemas and declarations, and rows from before a change are still published.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{avro, contracts, declare_reader, emit, long_field, long_field_with_default, with_contract};
use crate::rig::*;

/// A schema with the required field `n`, and with these optional fields.
fn schema_with(optional: &[&str]) -> String {
    let optional = optional.iter().map(|name| long_field_with_default(name, 0));
    avro(std::iter::once(long_field("n")).chain(optional).collect())
}

/// A connector that keeps dead letters, so that a wrongly refused event would not be tried again.
fn with_dead_letters(settings: &str) -> Rig {
    let mut rig = with_contract(settings);
    rig.file.outbox = "on_error = 'dead-letter'".into();
    rig.write_file("event.avsc", schema_with(&[]));
    rig
}

/// Waits for `count` records, and returns the numbers in each. Avro writes a small number n as the single byte 2n.
fn numbers(rig: &Rig, count: usize) -> Vec<Vec<u8>> {
    let halved = |record: Record| record.value.unwrap()[5..].iter().map(|byte| byte / 2).collect();
    rig.wait_for_records(count).into_iter().map(halved).collect()
}

fn dead_letter_count(rig: &Rig) -> i64 {
    rig.pg.number("SELECT count(*) FROM outfall.dead_letters")
}

fn wait_until_outdated(bridge: &Bridge, is_outdated: bool) {
    let wanted = Some(f64::from(u8::from(is_outdated)));
    wait_for("the metric to change", || bridge.metric("outfall_contract_outdated", "") == wanted);
}

#[test]
fn an_event_can_use_a_new_field_as_soon_as_the_file_is_saved() {
    let rig = with_dead_letters("compatibility = 'FULL_TRANSITIVE'");
    let bridge = rig.start();
    let fields = ["a", "b", "c"];
    for (index, field) in fields.iter().enumerate() {
        rig.write_file("event.avsc", schema_with(&fields[..=index]));
        emit(&rig, "account", &format!(r#"{{"n": 1, "{field}": 2}}"#));
        rig.wait_for_records(index + 1);
    }
    assert_eq!(numbers(&rig, 3), [&[1, 2][..], &[1, 0, 2], &[1, 0, 0, 2]]);
    assert_eq!(dead_letter_count(&rig), 0);
    bridge.terminate().succeeds().never_says("retrying").never_says("ERROR");
}

#[test]
fn a_swapped_config_map_is_taken_up_without_any_event() {
    let mut rig = with_dead_letters("");
    rig.file.extra_sections = rig.file.extra_sections.replace("event.avsc", "mount/event.avsc");
    let mount = rig.folder.join("mount");
    // Kubernetes writes a new folder, points the link `..data` at it, and deletes the old folder.
    let deploy = |version: &str, optional: &[&str]| {
        std::fs::create_dir_all(mount.join(version)).unwrap();
        std::fs::write(mount.join(version).join("event.avsc"), schema_with(optional)).unwrap();
        symlink(version, mount.join("..data_tmp")).unwrap();
        std::fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    deploy("..1", &[]);
    symlink("..data/event.avsc", mount.join("event.avsc")).unwrap();
    let bridge = rig.start();
    deploy("..2", &["a"]);
    bridge.wait_for_log("is in force");
    assert_eq!(Registry::shared().version_count(&format!("{}-value", rig.topic("account"))), 2);
    emit(&rig, "account", r#"{"n": 1}"#);
    assert_eq!(numbers(&rig, 1), [[1, 0]]);
}

#[test]
fn a_broken_or_refused_file_is_reported_and_stops_no_event_that_fits() {
    let rig = with_dead_letters("compatibility = 'FULL'\nreaders = 'readers'");
    declare_reader(&rig, "billing", "reads = ['/n']");
    let bridge = rig.start();
    let good = schema_with(&[]);
    let incompatible = avro(json!([long_field("n"), long_field("a")]));
    let cases = [
        (&good[..20], "reads = ['/n']", "it is not JSON"),
        (&incompatible, "reads = ['/n']", "not FULL with version 1"),
        (&good, "reads = ['/other']", "\"billing\" reads \"/other\""),
        (&schema_with(&["a"]), "reads = [", "is not TOML"),
    ];
    for (index, (schema, reads, reason)) in cases.into_iter().enumerate() {
        declare_reader(&rig, "billing", reads);
        rig.write_file("event.avsc", schema);
        bridge.wait_for_log(reason);
        wait_until_outdated(&bridge, true);
        rig.command("status", &["--listen", &bridge.listen])
            .says(&["a changed contract is not in force", reason]);
        // A new run of the same process goes on with the earlier contract too.
        rig.pg.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
        emit(&rig, "account", r#"{"n": 1}"#);
        assert_eq!(numbers(&rig, index + 1)[index], [1]);
    }
    emit(&rig, "account", r#"{"n": 2, "a": 3}"#);
    bridge.wait_for_log("`outfall status` says why");

    // A retry of the dead letter gets the corrected contract.
    declare_reader(&rig, "billing", "reads = ['/n', '/a']");
    let retry = ["dead-letters", "retry", &rig.connector_path(), "--id", "5"];
    Bridge::spawn(rig.outfall().args(retry)).finish().succeeds();
    assert_eq!(numbers(&rig, 5)[4], [2, 3]);
    wait_until_outdated(&bridge, false);
}

#[test]
fn an_event_waits_for_a_schema_that_is_registered_later() {
    let mut rig = with_dead_letters("");
    rig.file.extra_sections =
        rig.file.extra_sections.replace("[[contract]]", "register = false\n[[contract]]");
    contracts(&rig, "register").succeeds();
    let bridge = rig.start();
    rig.write_file("event.avsc", schema_with(&["a"]));
    wait_until_outdated(&bridge, true);
    emit(&rig, "account", r#"{"n": 1}"#);
    emit(&rig, "account", r#"{"n": 2, "a": 3}"#);
    bridge.wait_for_log("an event needs the changed contract");
    assert_eq!(numbers(&rig, 1), [[1]]);
    contracts(&rig, "register").succeeds();
    assert_eq!(numbers(&rig, 2), [&[1][..], &[2, 3]]);
    assert_eq!(dead_letter_count(&rig), 0);
}

#[test]
fn while_the_registry_is_down_only_an_event_that_needs_the_change_waits() {
    let mut rig = with_dead_letters("");
    let proxy = Proxy::plain(Registry::shared().port);
    rig.file.extra_sections =
        rig.file.extra_sections.replace(&Registry::shared().url(), &Registry::url_at(proxy.port()));
    let bridge = rig.start();
    proxy.retarget(free_port());
    proxy.reset();
    rig.write_file("event.avsc", schema_with(&["a"]));
    let rows = r#"('bad', '{"n": "one"}'), ('k', '{"n": 1}')"#;
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) VALUES {rows}"));
    assert_eq!(numbers(&rig, 1), [[1]]);
    emit(&rig, "account", r#"{"n": 2, "a": 3}"#);
    bridge.wait_for_log("an event needs the changed contract");
    proxy.retarget(Registry::shared().port);
    assert_eq!(numbers(&rig, 2), [&[1][..], &[2, 3]]);
    assert_eq!(rig.pg.column("SELECT encode(id, 'escape') FROM outfall.dead_letters"), ["1"]);
}

#[test]
fn a_new_event_type_needs_no_restart_but_a_change_between_plain_and_encoded_does() {
    let mut rig = with_dead_letters("type = 'Moved'");
    let first_sections = rig.file.extra_sections.clone();
    let bridge = rig.start();
    let contract = |kind: &str| {
        format!("\n[[contract]]\ntopic = '{}'\ntype = 'Paid'\nschema = 'paid.avsc'", rig.topic(kind))
    };
    rig.write_file("paid.avsc", avro(json!([long_field("cents")])).replace("Event", "Paid"));
    let added = contract("account") + &contract("plain");
    rig.file.extra_sections += &added;
    rig.connector_path();
    let paid = |kind: &str| {
        format!(
            r#"INSERT INTO outbox (aggregatetype, type, payload) VALUES ('{kind}', 'Paid', '{{"cents": 4}}')"#
        )
    };
    rig.pg.execute(&paid("account"));
    assert_eq!(numbers(&rig, 1), [[4]]);
    bridge.wait_for_log("is new, and covers events that had none");

    rig.file.extra_sections = first_sections;
    rig.connector_path();
    bridge.wait_for_log("was removed from the file");
    rig.pg.execute(&paid("plain"));
    rig.pg.execute(&paid("account"));
    assert_eq!(numbers(&rig, 2), [[4], [4]]);
    assert_eq!(rig.kafka.records(&rig.topic("plain"))[0].text(), r#"{"cents": 4}"#);
}

#[test]
fn a_row_from_before_a_change_keeps_its_version_unless_a_reader_would_miss_its_value() {
    let rig = with_dead_letters("compatibility = 'FULL_TRANSITIVE'");
    rig.write_file("event.avsc", schema_with(&["old"]));
    rig.catch_up();
    // While the connector is down, `old` is renamed to `new`.
    let rows = r#"('a', '{"n": 1, "old": 2}'), ('b', '{"n": 3, "old": 4, "new": 4}')"#;
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) VALUES {rows}"));
    rig.write_file("event.avsc", schema_with(&["old", "new"]));
    contracts(&rig, "register").succeeds();
    rig.write_file("event.avsc", schema_with(&["new"]));
    contracts(&rig, "check").exits(1).says(&["fails 2 of 2 recent rows"]);
    contracts(&rig, "register").succeeds();
    contracts(&rig, "check")
        .succeeds()
        .says(&["an earlier version was needed for 1 of 2 recent rows", "would refuse 1 of 2"]);
    // Those rows do not count against the next change either.
    rig.write_file(
        "event.avsc",
        schema_with(&["new"]).replace("{\"fields\"", "{\"doc\":\"More\",\"fields\""),
    );
    contracts(&rig, "check").succeeds().says(&["not registered"]);

    let _bridge = rig.start();
    assert_eq!(numbers(&rig, 1), [[3, 4, 4]]);
    rig.command("replay", &["--where", "id = 2", "--yes"]).succeeds();
    assert_eq!(numbers(&rig, 2)[1], [3, 4, 4]);
    // A producer cannot go on writing the removed field.
    emit(&rig, "account", r#"{"n": 5, "old": 6, "new": 6}"#);
    let dead_letters = "SELECT encode(id, 'escape') FROM outfall.dead_letters ORDER BY 1";
    wait_for("two dead letters", || rig.pg.column(dead_letters) == ["1", "3"]);
}

#[test]
fn a_backlog_is_published_after_one_field_is_removed_and_another_added() {
    let rig = with_dead_letters("compatibility = 'FULL_TRANSITIVE'");
    rig.write_file("event.avsc", schema_with(&["note"]));
    rig.catch_up();
    emit(&rig, "account", r#"{"n": 1, "note": 2}"#);
    rig.write_file("event.avsc", schema_with(&[]));
    contracts(&rig, "register").succeeds();
    rig.write_file("event.avsc", schema_with(&["coupon"]));
    contracts(&rig, "check").succeeds().says(&["an earlier version was needed"]).never_says("would refuse");
    rig.catch_up();
    assert_eq!(dead_letter_count(&rig), 0);
    assert_eq!(numbers(&rig, 1), [[1, 2]]);
}

#[test]
fn a_changed_default_is_refused_before_it_reaches_a_committed_row() {
    let rig = with_dead_letters("");
    let with_default = |default| avro(json!([long_field_with_default("a", default)]));
    rig.write_file("event.avsc", with_default(1));
    rig.catch_up();
    emit(&rig, "account", "{}");
    rig.write_file("old.avsc", with_default(1));
    rig.write_file("event.avsc", with_default(2));
    let files = ["old.avsc", "event.avsc"].map(|name| rig.folder.join(name));
    let diff = Bridge::spawn(rig.outfall().args(["contracts", "diff"]).args(files)).finish();
    diff.exits(1).says(&["changes its default"]);
    contracts(&rig, "check").exits(1).says(&["changes its default"]).never_says("any order");
    rig.command("run", &["--until-caught-up"]).exits(1).says(&["changes its default"]);
    rig.write_file("event.avsc", with_default(1));
    rig.catch_up();
    assert_eq!(numbers(&rig, 1), [[1]]);
}

#[test]
fn another_format_subject_or_message_needs_a_restart() {
    let mut rig = with_dead_letters("");
    let proto = "syntax = \"proto3\"; message A { int64 n = 1; } message B { int64 fee = 1; }";
    rig.write_file("event.proto", proto);
    let first_sections = rig.file.extra_sections.replace("event.avsc", "event.proto");
    rig.file.extra_sections = first_sections.clone();
    let bridge = rig.start();
    emit(&rig, "account", r#"{"n": 1}"#);
    let first_value = rig.wait_for_records(1).remove(0).value;
    let for_one_type =
        format!("[[contract]]\ntopic = '{}'\ntype = 'Paid'\nschema = 'event.avsc'", rig.topic("account"));
    let cases = [
        (first_sections.replace("event.proto", "event.avsc"), "changes its format"),
        (format!("{first_sections}subject = 'topic-record'"), "changes its subject"),
        (format!("{first_sections}message = 'B'"), "changes its message"),
        (format!("{first_sections}{for_one_type}"), "changes its events' format"),
    ];
    for (index, (sections, reason)) in cases.into_iter().enumerate() {
        rig.file.extra_sections = sections;
        rig.connector_path();
        bridge.wait_for_log(reason);
        rig.pg.execute(
            r#"INSERT INTO outbox (aggregatetype, type, payload) VALUES ('account', 'Paid', '{"n": 1}')"#,
        );
        assert_eq!(rig.wait_for_records(index + 2)[index + 1].value, first_value, "{reason}");
    }
}

#[test]
fn a_connector_that_a_half_saved_schema_has_stopped_resumes_when_the_file_is_whole() {
    let rig = with_contract("");
    rig.write_file("event.avsc", schema_with(&[]));
    let bridge = rig.start();
    rig.write_file("event.avsc", &schema_with(&["a"])[..20]);
    emit(&rig, "account", r#"{"n": 1, "a": 2}"#);
    bridge.wait_for_log("failed: ");
    let corrected_at = Instant::now();
    rig.write_file("event.avsc", schema_with(&["a"]));
    assert_eq!(numbers(&rig, 1), [[1, 2]]);
    // The regular retry comes after 30 seconds.
    assert!(corrected_at.elapsed() < Duration::from_secs(20));
}
