//! The checkpoint of a connector with many tables is stored in parts, and a commit writes only what has changed.

use super::*;

/// The exclusion names `ssn`, so after [`RENAME`] only the stored description keeps that column out of the topic.
const SECTIONS: &str = "[[table]]\ntables = 'public[.]t[0-9]+'\nbackfill = false\nexcept_columns = ['ssn']";
const RENAME: &str = "ALTER TABLE t1 RENAME ssn TO tax";
const SECRET: &str = "078-05-1120";

fn with_tables(count: usize, mode: &str) -> Rig {
    let create = |number| format!("CREATE TABLE t{number} (id int PRIMARY KEY, ssn text);");
    let mut rig = capturing(&String::from_iter((1..=count).map(create)), SECTIONS);
    rig.file.kafka = mode.into();
    rig
}

fn insert(rig: &Rig, id: usize) {
    rig.pg.execute(&format!("INSERT INTO t1 VALUES ({id}, '{SECRET}')"));
}

/// Asserts that the topic of `t1` has the ids from 1 to `count`, and no excluded value.
#[track_caller]
fn assert_published(rig: &Rig, count: usize) {
    let mut lines = outline(rig, "t1");
    if !rig.file.kafka.is_empty() {
        lines.dedup();
    }
    assert_eq!(lines, Vec::from_iter((1..=count).map(|id| format!("c{id}"))));
    assert!(changes(rig, "t1").iter().all(|record| !record.text().contains(SECRET)));
}

/// Returns the stored keys that start with `prefix`, without those that have been deleted.
fn stored_keys(rig: &Rig, prefix: &str) -> Vec<String> {
    let mut keys = if rig.file.kafka == CHECKPOINTS_IN_POSTGRES {
        rig.pg.column("SELECT key FROM outfall.checkpoints")
    } else {
        let records = rig.kafka.records(&rig.checkpoint_topic());
        let latest = BTreeMap::from_iter(records.into_iter().map(|record| (record.key, record.value)));
        let live = latest.into_iter().filter(|(_, value)| value.is_some());
        live.map(|(key, _)| String::from_utf8(key.unwrap()).unwrap()).collect()
    };
    keys.retain(|key| key.starts_with(prefix));
    keys
}

#[track_caller]
fn assert_one_head_and_one_chain(rig: &Rig) {
    let keys = stored_keys(rig, "checkpoint");
    assert_eq!(keys.iter().filter(|key| !key.contains(".part-")).count(), 1, "{keys:?}");
    let mut chains =
        Vec::from_iter(keys.iter().filter_map(|key| key.split_once(".part-")?.1.split('-').next()));
    chains.dedup();
    assert_eq!(chains.len(), 1, "{keys:?}");
}

#[test]
fn a_commit_writes_a_few_hundred_bytes_with_hundreds_of_tables_through_kills() {
    let rig = with_tables(300, "");
    let mut rows = 0;
    rig.catch_up();
    for step in ["before-commit", "after-commit"] {
        rows += 1;
        insert(&rig, rows);
        rig.crash_at(step);
        let bridge = rig.start();
        let mut commit = || {
            rows += 1;
            insert(&rig, rows);
            let topic = rig.topic("public.t1");
            let has_row = || rig.kafka.partition_count(&topic) > 0 && rig.kafka.records(&topic).len() == rows;
            wait_for("the row", has_row);
        };
        commit();
        let earlier = rig.kafka.records(&rig.checkpoint_topic()).len();
        (0..4).for_each(|_| commit());
        let records = rig.kafka.records(&rig.checkpoint_topic());
        let sizes = Vec::from_iter(records[earlier..].iter().map(|record| record.text().len()));
        assert!(sizes.len() >= 4 && sizes.iter().all(|size| *size < 900), "{sizes:?}");
        drop(bridge);
    }
    rig.pg.execute(RENAME);
    insert(&rig, rows + 1);
    rig.catch_up();
    assert_published(&rig, rows + 1);
    assert_one_head_and_one_chain(&rig);
}

#[test]
fn descriptions_survive_saves_that_are_cut_short_without_a_transaction() {
    for (mode, steps) in [
        (AT_LEAST_ONCE, &["after-events", "before-deleting-keys", "before-deleting-keys:2"][..]),
        (CHECKPOINTS_IN_POSTGRES, &["before-commit", "after-commit"]),
    ] {
        let rig = with_tables(10, mode);
        rig.catch_up();
        rig.pg.execute(RENAME);
        for (index, step) in steps.iter().enumerate() {
            insert(&rig, index + 1);
            rig.crash_at(step);
        }
        insert(&rig, steps.len() + 1);
        rig.catch_up();
        assert_published(&rig, steps.len() + 1);
        assert_one_head_and_one_chain(&rig);
        rig.command("drop", &["--yes"]).succeeds();
        assert_eq!(stored_keys(&rig, "checkpoint"), [""; 0]);
    }
}

#[test]
fn a_description_larger_than_a_kafka_message_is_stored() {
    let mut rig = with_tables(1, "");
    let columns = Vec::from_iter((0..1500).map(|number| format!("ADD c{number} int")));
    rig.pg.execute(&format!("ALTER TABLE t1 {}", columns.join(", ")));
    let config = [("cleanup.policy", "compact"), ("max.message.bytes", "50000")];
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &config);
    rig.file.kafka = "properties.'message.max.bytes' = 50000\nproperties.'compression.type' = 'none'".into();
    rig.catch_up();
    rig.pg.execute(RENAME);
    insert(&rig, 1);
    rig.catch_up();
    assert_published(&rig, 1);
    assert!(stored_keys(&rig, "checkpoint.part-").len() > 2);
}

#[test]
fn a_lost_part_stops_the_connector_before_it_publishes() {
    let rig = with_tables(10, "");
    insert(&rig, 0);
    rig.catch_up();
    let records = rig.kafka.records(&rig.checkpoint_topic());
    let is_written_part =
        |record: &&Record| record.value.is_some() && record.key != Some("checkpoint".into());
    let last_part = records.iter().rfind(is_written_part).unwrap();
    rig.kafka.set_topic_config(&rig.checkpoint_topic(), "cleanup.policy", "delete");
    rig.kafka.delete_records(&rig.checkpoint_topic(), 0, last_part.offset + 1);
    rig.kafka.set_topic_config(&rig.checkpoint_topic(), "cleanup.policy", "compact");
    insert(&rig, 1);
    rig.stops_with("unreadable-checkpoint", &["checkpoint.part-", "is missing"]);

    rig.kafka.delete_topic(&rig.checkpoint_topic());
    rig.recover("--adopt-slot");
    rig.catch_up();
    assert_published(&rig, 1);
}

#[test]
fn deleted_offsets_keep_one_copy_of_the_descriptions_for_the_next_start() {
    let rig = with_tables(10, "");
    let config = rig.debezium_config(serde_json::json!({
        "transforms": null, "~type": null, "~route.topic.replacement": null,
        "key.converter": JSON_CONVERTER, "key.converter.schemas.enable": false,
        "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": false,
        "table.include.list": "public.t[0-9]+", "column.exclude.list": "public.t1.ssn", "snapshot.mode": "no_data",
    }));
    let (_worker, api) = rig.start_worker(&[]);
    api.call_ok("PUT", &format!("/connectors/{}/config", rig.name), &config);
    let erased_keys = [(); 2].map(|()| {
        api.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
        wait_for("a checkpoint", || !stored_keys(&rig, "checkpoint").is_empty());
        api.apply_action(&rig.name, "stop");
        api.wait_for_state(&rig.name, "STOPPED");
        api.call_ok("DELETE", &format!("/connectors/{}/offsets", rig.name), &Value::Null);
        assert_eq!(stored_keys(&rig, "checkpoint"), [""; 0]);
        let keys = stored_keys(&rig, "audit-erased.part-");
        rig.pg.execute(
            "DO $$ BEGIN ALTER TABLE t1 RENAME ssn TO tax; EXCEPTION WHEN undefined_column THEN END $$",
        );
        api.apply_action(&rig.name, "resume");
        keys
    });
    assert!(
        matches!(&erased_keys, [first, second] if first.len() == 1 && second.len() == 1 && first != second)
    );
    api.wait_for_stream(&rig.name, &rig.pg, &rig.slot());
    insert(&rig, 1);
    let topic = rig.topic("public.t1");
    wait_for("the row", || rig.kafka.partition_count(&topic) > 0 && !rig.kafka.records(&topic).is_empty());
    assert_published(&rig, 1);
}

#[test]
fn a_long_run_replaces_its_chain_and_readers_find_it_far_from_the_end() {
    let rig = with_tables(10, "");
    let bridge = rig.start();
    let mut client = rig.pg.client();
    let mut first_parts = Vec::new();
    for id in 1..=160 {
        client.batch_execute(&format!("INSERT INTO t1 VALUES ({id}, '{SECRET}')")).unwrap();
        wait_for("a commit", || bridge.published() == id);
        if id == 60 {
            first_parts = stored_keys(&rig, "checkpoint.part-");
            rig.command("status", &[]).succeeds();
        }
    }
    drop(bridge);
    assert_one_head_and_one_chain(&rig);
    assert!(!stored_keys(&rig, "checkpoint.part-").contains(&first_parts[0]));
    rig.pg.execute(RENAME);
    insert(&rig, 161);
    rig.catch_up();
    assert_published(&rig, 161);
}
